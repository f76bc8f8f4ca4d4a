"""Writing files and sets of shards, on a disk or to a URL, so that they appear only when whole.

A `Destination` is a folder to write in, local (`atomic`) or remote (`upload`), and makes an `Output` for
each file. A `RecordFile` fills one, and a `ShardSet` several, which `publish` puts in the place of an older
set, under one of the `locks`. `targets` checks what a command would replace.
"""

"""From stored bytes to verified records, for streams and for whole-data-set jobs.

A job opens an `IOContext`, which holds its storage, threads and `Memory`, and makes a `RecordReaders`
for the files that it is going to read. Opening a `RecordReader` schedules its reads at once, so the
order in which readers are opened is the order of the read-ahead. The bytes then pass through
`ReadAhead`, `DecompressedStream` and a framer, and stay in the buffers that they were read into.
"""

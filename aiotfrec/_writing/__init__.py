"""Writing files and sets of shards, on a disk or to a URL, so that they appear only when whole."""

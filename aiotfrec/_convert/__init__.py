"""Copying a data set into other files: TFRecord or Parquet on either side, in order or shuffled.

`job.py` pulls batches from a source, through a shuffle if asked, into a sink, all on the caller's thread,
where a signal unwinds them. Only the reading runs on a loop thread. `target.py` decides beforehand what
will be written and whether that is safe. Only `parquet.py` and `tables.py` need pyarrow.
"""

"""Between Examples and Arrow. Its modules import pyarrow, so only the adapters that need it import them.

`decode` wraps the decoder's arrays as Arrow's, without copying numbers. `encode` reduces each Arrow column
to flat values and splits, which one kernel turns into frames. `reader` hands a stream's batches to pyarrow.
"""

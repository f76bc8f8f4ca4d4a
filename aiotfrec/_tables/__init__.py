"""Between Examples and Arrow. Its modules import pyarrow, so only the adapters that need it import them.

`arrays` wraps a stream's columns as Arrow's, and `decode` has the decoders that do so.
`rows` takes nulls through a row stream. `open` chooses among those, and `reader` hands batches to pyarrow.
`encode` reduces each Arrow column to flat values and splits, which one kernel turns into frames.
"""

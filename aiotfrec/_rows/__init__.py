"""The values of rows: making them from records, and reordering, packing and merging them.

Rows travel as flat dicts of columns, without padding, whatever nesting their batches will have. `_order`
chooses the rows, and this package moves their values, a whole column at a time. No I/O and no asyncio.
"""

"""The parts of the PyTorch adapter.

`loader` and `dataset` are the two public classes, and `reader` is what they share. `arguments` keeps what
the caller gave. `resume` begins a pass from those and a saved state. `passes` runs it in one process, and
`tensors` converts its batches. `board` is the memory that a data set shares with its workers.
"""

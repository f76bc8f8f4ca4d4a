"""The parts of the PyTorch adapter. Only `tensors` imports PyTorch.

`arguments` keeps what the caller gave. `resume` begins a pass from those and a saved state. `passes` runs it
in one process, and `tensors` converts its batches.
"""

"""The PyTorch adapter: the two public classes, and what they share. `_spec/pass_order.py` orders passes."""

"""Bytes to records to arrays, and back. No I/O and no event loop."""

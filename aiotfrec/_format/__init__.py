"""Bytes to records to arrays, and back. No I/O and no event loop.

Records are verified where they were read, and referred to by offset (`RecordRefs`) until a decoder
writes their values straight into the final arrays. The C kernels and the portable decoder take only
ordinary, correct records and flag the rest. `fallback.py` has protobuf rewrite or reject those, so both
back ends give the same values and the same errors.
"""

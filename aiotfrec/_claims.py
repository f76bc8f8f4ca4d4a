"""The most that a schema or a record may ask for with a few bytes. docs/limits.md lists these."""

MAX_RANK = 32  # numpy 1 has no more.
MAX_DEFAULT_VALUES = 1 << 22  # of one feature, and of all features of a TFX schema
MAX_BYTES_VALUES = 1 << 18  # in a TensorFeature's shape. They take memory before any record is looked at.

MAX_LEFT_OUT_BYTES = 1 << 20  # that one tensor of a free shape claims, but does not store
MAX_GROWTH_BYTES = 1 << 28  # that the tensors of one feature gain in one batch, by that or by inflating

MAX_SAMPLED_RECORD_BYTES = 1 << 26
MAX_INFERRED_FEATURES = 1 << 16

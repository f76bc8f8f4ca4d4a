"""Ready batches of tensors for PyTorch: a loader for trainers, and an `IterableDataset` for `DataLoader`."""

from ._errors import missing_extra

try:
    from ._torch.dataset import TFRecordDataset
    from ._torch.loader import TFRecordLoader
except ImportError as error:
    raise missing_extra("aiotfrec.torch", "PyTorch", "torch") from error

__all__ = ["TFRecordDataset", "TFRecordLoader"]

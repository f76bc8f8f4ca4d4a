"""An asyncio streaming reader for TFRecord files, with no TensorFlow."""

import importlib
from types import ModuleType

from ._errors import (
    DataLossError,
    DecodeError,
    OutOfRangeError,
    QueueClosedError,
    StorageError,
    TFRecordError,
)
from ._features import (
    FixedLenFeature,
    FixedLenSequenceFeature,
    ImageFeature,
    RawFeature,
    Schema,
    TensorFeature,
    VarLenFeature,
)
from ._format.encode import encode_example, encode_sequence_example
from ._format.protos import (
    BytesList,
    Example,
    Feature,
    FeatureList,
    FeatureLists,
    Features,
    FloatList,
    Int64List,
    SequenceExample,
)
from ._native import backend
from ._options import Limits, Shard, Shuffle
from ._parse import decode_raw, parse_example, parse_sequence_example, parse_single_example
from ._pipeline.stats import StageStats, Stats
from ._ragged import Ragged
from ._random_access import IndexedRecords, open_indexed
from ._stream import Stream, records, stream
from ._survey import acount, ainfer_features, count, infer_features
from ._tasks.coordinator import Coordinator
from ._tasks.queues import FIFOQueue, RandomShuffleQueue
from ._tasks.runner import QueueRunner
from ._writer import AsyncTFRecordWriter, TFRecordWriter, awrite_shards, write_shards

__version__ = "0.1.0"

__all__ = [
    "AsyncTFRecordWriter",
    "BytesList",
    "Coordinator",
    "DataLossError",
    "DecodeError",
    "Example",
    "FIFOQueue",
    "Feature",
    "FeatureList",
    "FeatureLists",
    "Features",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "FloatList",
    "ImageFeature",
    "IndexedRecords",
    "Int64List",
    "Limits",
    "OutOfRangeError",
    "QueueClosedError",
    "QueueRunner",
    "Ragged",
    "RandomShuffleQueue",
    "RawFeature",
    "Schema",
    "SequenceExample",
    "Shard",
    "Shuffle",
    "StageStats",
    "Stats",
    "StorageError",
    "Stream",
    "TFRecordError",
    "TFRecordWriter",
    "TensorFeature",
    "VarLenFeature",
    "acount",
    "ainfer_features",
    "awrite_shards",
    "backend",
    "count",
    "decode_raw",
    "encode_example",
    "encode_sequence_example",
    "infer_features",
    "open_indexed",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "records",
    "stream",
    "write_shards",
]


def __getattr__(name: str) -> ModuleType:
    """Import `aiotfrec.inputs` and the adapters when they are first used."""
    if name in ("inputs", "tfds", "torch", "ray"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

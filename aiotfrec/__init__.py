"""An asyncio streaming reader for TFRecord files, with no TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

from ._errors import (
    DataLossError,
    DecodeError,
    FileSetError,
    OutOfRangeError,
    QueueClosedError,
    StorageError,
    TFRecordError,
)
from ._features import (
    CenterCrop,
    FixedLenFeature,
    FixedLenSequenceFeature,
    ImageFeature,
    RandomCrop,
    RawFeature,
    Schema,
    TensorFeature,
    VarLenFeature,
)
from ._native import backend
from ._options import Bucket, Cache, Limits, Pack, Shard, Shuffle
from ._ragged import Ragged

if TYPE_CHECKING:
    from ._dataset_info import acount, ainfer_features, count, infer_features
    from ._entry import records, stream
    from ._format.encode.examples import encode_example, encode_sequence_example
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
    from ._io.metrics import SourceStats, StageStats, Stats
    from ._parse import decode_images, decode_raw, parse_example, parse_sequence_example, parse_single_example
    from ._random_access import IndexedRecords, open_indexed
    from ._shard_writer import AsyncShardWriter, ShardWriter
    from ._spec.sources import Follow, Mix, Source
    from ._stream import Stream
    from ._tasks.coordinator import Coordinator
    from ._tasks.queues import FIFOQueue, RandomShuffleQueue
    from ._tasks.runner import QueueRunner
    from ._writer import AsyncTFRecordWriter, TFRecordWriter, awrite_shards, write_shards

__version__ = "0.3.0"

__all__ = [
    "AsyncShardWriter",
    "AsyncTFRecordWriter",
    "Bucket",
    "BytesList",
    "Cache",
    "CenterCrop",
    "Coordinator",
    "DataLossError",
    "DecodeError",
    "Example",
    "FIFOQueue",
    "Feature",
    "FeatureList",
    "FeatureLists",
    "Features",
    "FileSetError",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "FloatList",
    "Follow",
    "ImageFeature",
    "IndexedRecords",
    "Int64List",
    "Limits",
    "Mix",
    "OutOfRangeError",
    "Pack",
    "QueueClosedError",
    "QueueRunner",
    "Ragged",
    "RandomCrop",
    "RandomShuffleQueue",
    "RawFeature",
    "Schema",
    "SequenceExample",
    "Shard",
    "ShardWriter",
    "Shuffle",
    "Source",
    "SourceStats",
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
    "decode_images",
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

# asyncio, protobuf and crc32c together take longer to import than numpy, so their users load on first use.
_LAZY = {
    "_format.encode.examples": "encode_example encode_sequence_example",
    "_format.protos": "BytesList Example Feature FeatureList FeatureLists Features FloatList "
    "Int64List SequenceExample",
    "_parse": "decode_images decode_raw parse_example parse_sequence_example parse_single_example",
    "_io.metrics": "SourceStats StageStats Stats",
    "_spec.sources": "Follow Mix Source",
    "_random_access": "IndexedRecords open_indexed",
    "_entry": "records stream",
    "_stream": "Stream",
    "_dataset_info": "acount ainfer_features count infer_features",
    "_tasks.coordinator": "Coordinator",
    "_tasks.queues": "FIFOQueue RandomShuffleQueue",
    "_tasks.runner": "QueueRunner",
    "_shard_writer": "AsyncShardWriter ShardWriter",
    "_writer": "AsyncTFRecordWriter TFRecordWriter awrite_shards write_shards",
}
_ADAPTERS = ("arrow", "inputs", "jax", "ray", "tfds", "torch", "transformers")


def _load(name: str) -> Any:
    if name in _ADAPTERS:
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _LAZY.items():
        if name in names.split():
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker should still report a name that does not exist.
    __getattr__ = _load

"""Questions about a whole data set. Each runs on a loop thread, so it works inside a running loop too."""

from collections.abc import Mapping
from typing import Any

from ._dataset.index import count_records
from ._dataset.sample import infer_schema
from ._features import Schema
from ._io.context import start_job
from ._options import Limits
from ._paths import Files
from ._spec.files import make_spec


def count(
    files: Files,
    *,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
) -> int:
    """Return the number of records. It builds and caches the index, which checks headers but not payloads."""
    return start_job(make_spec(files, compression, storage_options, limits), count_records).result()


async def acount(
    files: Files,
    *,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
) -> int:
    """Return the number of records, as `count` does, without blocking the event loop."""
    return await start_job(make_spec(files, compression, storage_options, limits), count_records).aresult()


def infer_features(
    files: Files,
    *,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
) -> Schema:
    """Infer a `Schema` from a sample of the data, as `stream(files)` does.

    Up to 16 MiB (uncompressed) are read whole; of more, the first records of up to 64 files.
    """
    return start_job(make_spec(files, compression, storage_options, limits), infer_schema).result()


async def ainfer_features(
    files: Files,
    *,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
) -> Schema:
    """Infer a `Schema`, as `infer_features` does, without blocking the event loop."""
    return await start_job(make_spec(files, compression, storage_options, limits), infer_schema).aresult()

"""`aiotfrec count` and `aiotfrec index`"""

from contextlib import closing
from functools import partial
from typing import Any

from .._dataset.index import load_indexes
from .._format.framing.index import SIDECAR_SUFFIX, FileIndex
from .._io.context import IOContext
from .._spec.files import FileSpec
from .._storage.files import File
from .._storage.urls import split_query
from .._tasks.parallel import map_parallel
from .._writing.record_file import destination_of
from .._writing.targets import check_index_targets
from .options import command
from .output import print_json, print_table, run_job


@command()
def count(spec: FileSpec, as_json: bool) -> None:
    """Count the records. It checks headers, not payloads."""

    async def job(io: IOContext, files: list[File]) -> list[dict[str, Any]]:
        indexes = await load_indexes(io, files)
        return [
            {"path": file.path, "records": index.records} for file, index in zip(files, indexes, strict=True)
        ]

    rows = run_job(spec, "Counting", job)
    total = sum(row["records"] for row in rows)
    if as_json:
        return print_json({"records": total, "files": rows})
    rows += [{"path": "total", "records": total}] * (len(rows) > 1)
    print_table(["Records", "File"], ([row["records"], row["path"]] for row in rows), right=["Records"])


@command()
def index(spec: FileSpec, as_json: bool) -> None:
    """Write a sidecar index beside each file."""

    def put(path: str, data: bytes) -> None:
        with closing(destination_of(path, spec.storage_options)) as destination:
            destination.write_small(path, data)

    async def job(io: IOContext, files: list[File]) -> list[dict[str, Any]]:
        async def write(item: tuple[File, FileIndex]) -> dict[str, Any]:
            file, table = item
            path, data = file.address + SIDECAR_SUFFIX, table.to_bytes(file.size, table.sample)
            # An upload has a time limit and retries of its own.
            call = partial(io.storage.retried, path) if file.backend.local else io.storage.threads.submit
            async with file.backend.turn:
                await call(put, path, data)
            return {"path": file.path, "index": file.path + SIDECAR_SUFFIX, "records": table.records}

        for file in files:
            if split_query(file.address)[1]:
                raise ValueError(f"{file.path} was given with a query, so it can have no sidecar")
        await check_index_targets(io.storage, [file.address + SIDECAR_SUFFIX for file in files])
        indexes = await load_indexes(io, files, sidecars=False)  # The point may be to replace a bad one.
        return await map_parallel(write, list(zip(files, indexes, strict=True)), 16)

    rows = run_job(spec, "Indexing", job, whole=False)
    if as_json:
        return print_json({"records": sum(row["records"] for row in rows), "files": rows})
    print_table(["Records", "Index"], ([row["records"], row["index"]] for row in rows), right=["Records"])

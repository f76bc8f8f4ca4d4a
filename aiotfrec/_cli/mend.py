"""`aiotfrec count`, `verify`, `repair` and `index`: the commands that walk whole files."""

import contextlib
import os
from functools import partial
from typing import Any

import click

from .._format.index import SIDECAR_SUFFIX, FileIndex
from .._format.rows import Loss
from .._pipeline.indexing import load_indexes, sample_of
from .._pipeline.reader import RunReader
from .._pipeline.session import Session
from .._pipeline.settings import Source
from .._pipeline.verifying import verify_files
from .._storage.files import File, public, split_query
from .._storage.names import missing_shards
from .._storage.record_file import RecordFile, writing_compression
from .._tasks.parallel import map_parallel
from .options import command
from .output import DAMAGED, counted, print_json, print_table, run_job, say, size_text


@command()
def count(source: Source, as_json: bool) -> None:
    """Count the records. It checks headers, not payloads."""

    async def job(session: Session, files: list[File]) -> list[dict[str, Any]]:
        indexes = await load_indexes(session, files)
        return [
            {"path": file.path, "records": index.records} for file, index in zip(files, indexes, strict=True)
        ]

    rows = run_job(source, "Counting", job)
    total = sum(row["records"] for row in rows)
    if as_json:
        return print_json({"records": total, "files": rows})
    rows += [{"path": "total", "records": total}] * (len(rows) > 1)
    print_table(["Records", "File"], ([row["records"], row["path"]] for row in rows), right=["Records"])


def _loss_as_json(loss: Loss) -> dict[str, Any]:
    size = loss.end - loss.offset
    return {
        "path": loss.path,
        "record": loss.record,
        "offset": loss.offset,
        "bytes": size,
        "problem": loss.problem,
    }


def _say_losses(losses: list[Loss]) -> None:
    for loss in losses:
        say(f"{loss.error()} ({counted(loss.end - loss.offset, 'byte')})")


@command()
@click.option("--parse", is_flag=True, help="Also check that each payload is an Example.")
def verify(source: Source, as_json: bool, parse: bool) -> int:
    """Check every checksum, and look for missing shards."""
    verdicts = run_job(source, "Verifying", partial(verify_files, parse=parse), warn=False)
    damage = [loss for verdict in verdicts for loss in verdict.damage]
    # To name one shard is to ask about that one alone.
    named_one = len(verdicts) == 1 and verdicts[0].file.path == public(source.patterns[0])
    missing = [] if named_one else missing_shards(verdict.file.path for verdict in verdicts)
    records, size = (
        sum(verdict.records for verdict in verdicts),
        sum(verdict.file.size for verdict in verdicts),
    )
    ok = not (damage or missing)
    if as_json:
        files = [{"path": v.file.path, "records": v.records, "ok": not v.damage} for v in verdicts]
        found = {"damage": list(map(_loss_as_json, damage)), "missing_shards": missing}
        print_json({"ok": ok, "records": records, "bytes": size, "files": files} | found)
    else:
        _say_losses(damage)
        for path in missing:
            say(f"{path}: the shard is missing")
        trouble = f"{counted(len(damage), 'damaged range')}, {counted(len(missing), 'missing shard')}"
        intact = f"{counted(records, 'intact record')} in {counted(len(verdicts), 'file')}, {size_text(size)}"
        say(f"OK: {intact}" if ok else f"FAILED: {trouble}; {intact}")
    return 0 if ok else DAMAGED


@command(metavar="FILE")
@click.option("-o", "--output", required=True, metavar="NEW", help="The new file; .gz or .zz compresses it.")
@click.option("--force", is_flag=True, help="Replace NEW if it exists.")
def repair(source: Source, as_json: bool, output: str, force: bool) -> None:
    """Copy every intact record to a new file."""

    def check_output() -> None:
        if os.path.lexists(output) and not force:
            raise ValueError(f"{output} exists; --force replaces it")

    async def job(session: Session, files: list[File]) -> tuple[int, list[Loss]]:
        if len(files) != 1:
            raise ValueError(f"repair takes one file, but was given {len(files)}")
        if files[0].backend.local and os.path.exists(output) and os.path.samefile(output, files[0].location):
            raise ValueError(f"{output} is the input, which is never changed; choose another --output")
        records, losses = 0, []
        with contextlib.closing(RunReader(session, files[0], salvage=True)) as reader:
            while piece := await reader.next():
                if isinstance(piece, Loss):
                    losses.append(piece)
                else:
                    await session.decoders.submit(new.add_chunk, piece)
                    records += len(piece)
        return records, losses

    check_output()
    new = RecordFile(output, writing_compression(output, "auto"))
    try:
        records, losses = run_job(source, "Repairing", job)
        new.finish()
        check_output()
        new.publish()
    finally:
        new.discard()
    lost_bytes = sum(loss.end - loss.offset for loss in losses)
    if as_json:
        lost = list(map(_loss_as_json, losses))
        return print_json({"output": output, "records": records, "lost_bytes": lost_bytes, "lost": lost})
    _say_losses(losses)
    outcome = (
        f"lost {counted(lost_bytes, 'byte')} in {counted(len(losses), 'range')}"
        if losses
        else "nothing was lost"
    )
    say(f"Wrote {counted(records, 'record')} to {output}; {outcome}")


@command()
def index(source: Source, as_json: bool) -> None:
    """Write a sidecar index beside each file."""

    async def job(session: Session, files: list[File]) -> list[dict[str, Any]]:
        async def write(item: tuple[File, FileIndex]) -> dict[str, Any]:
            file, table = item
            if split_query(file.address)[1]:
                raise ValueError(f"{file.path} was given with a query, so it can have no sidecar")
            data = table.to_bytes(file.size, await sample_of(session, file))
            await session.storage.write(file.address + SIDECAR_SUFFIX, data)
            return {"path": file.path, "index": file.path + SIDECAR_SUFFIX, "records": table.records}

        indexes = await load_indexes(session, files, sidecars=False)  # The point may be to replace a bad one.
        return await map_parallel(write, list(zip(files, indexes, strict=True)), 16)

    rows = run_job(source, "Indexing", job)
    if as_json:
        return print_json({"records": sum(row["records"] for row in rows), "files": rows})
    print_table(["Records", "Index"], ([row["records"], row["index"]] for row in rows), right=["Records"])

"""`aiotfrec verify` and `aiotfrec repair`"""

import contextlib
from typing import Any

import click

from .._dataset.verify import FileReport, verify_files
from .._format.framing.frame_batch import FrameBatch
from .._format.framing.records import CorruptRange
from .._io.context import IOContext
from .._io.records import RecordReaders
from .._listing.faults import Faults, duplicate_text, find_faults
from .._listing.find import find_files
from .._spec.files import FileSpec
from .._storage.files import File
from .._storage.urls import public
from .._writing.record_file import RecordFile, destination_of, writing_compression
from .._writing.targets import check_records_target, place_of
from .options import command
from .output import DAMAGED, counted, print_json, run_job, say, size_text


def _corrupt_as_json(loss: CorruptRange) -> dict[str, Any]:
    size = loss.end - loss.offset
    return {
        "path": loss.path,
        "record": loss.record,
        "offset": loss.offset,
        "bytes": size,
        "problem": loss.problem,
    }


def _say_corrupt(losses: list[CorruptRange]) -> None:
    for loss in losses:
        say(f"{loss.error()} ({counted(loss.end - loss.offset, 'byte')})")


@command(cache=False)
@click.option("--parse", is_flag=True, help="Also check that each payload is an Example.")
def verify(spec: FileSpec, as_json: bool, parse: bool) -> int:
    """Check every checksum, and that the files are one whole data set.

    To check only some shards, quote a glob that selects them.
    """

    async def job(io: IOContext, files: list[File]) -> tuple[list[FileReport], Faults]:
        faults = await find_faults(io.storage, await find_files(io.storage, spec.patterns), from_shell=True)
        return await verify_files(io, files, parse), faults

    reports, faults = run_job(spec, "Verifying", job, whole=False)
    damage = [loss for report in reports for loss in report.damage]
    missing, doubled = faults.missing, faults.duplicates
    records, size = (
        sum(report.records for report in reports),
        sum(report.file.size for report in reports),
    )
    ok = not (damage or faults)
    if as_json:
        files = [{"path": r.file.path, "records": r.records, "ok": not r.damage} for r in reports]
        found: dict[str, Any] = {"damage": list(map(_corrupt_as_json, damage)), "missing_shards": missing}
        found |= {"duplicates": doubled, "problems": faults.others}
        print_json({"ok": ok, "records": records, "bytes": size, "files": files} | found)
    else:
        _say_corrupt(damage)
        for path in missing:
            say(f"{path}: the shard is missing")
        for problem in (*map(duplicate_text, doubled), *faults.others):
            say(problem)
        if missing:
            say("To check only some shards, quote a glob that selects them.")
        trouble = f"{counted(len(damage), 'damaged range')}, {counted(len(missing), 'missing shard')}"
        trouble += f", {counted(len(doubled), 'duplicate')}" * bool(doubled)
        trouble += f", {counted(len(faults.others), 'other problem')}" * bool(faults.others)
        intact = f"{counted(records, 'intact record')} in {counted(len(reports), 'file')}, {size_text(size)}"
        say(f"OK: {intact}" if ok else f"FAILED: {trouble}; {intact}")
    return 0 if ok else DAMAGED


@command(metavar="FILE", cache=False)
@click.option("-o", "--output", required=True, metavar="NEW", help="A path or URL; .gz or .zz compresses.")
@click.option("--force", is_flag=True, help="Replace NEW if it is a TFRecord file.")
def repair(spec: FileSpec, as_json: bool, output: str, force: bool) -> None:
    """Copy every intact record to a new file."""

    destination, shown = destination_of(output, spec.storage_options), public(output)

    def check_output() -> None:
        if not force and destination.exists(output):
            raise ValueError(f"{shown} exists; --force replaces it, if it is a TFRecord file")

    async def job(io: IOContext, files: list[File]) -> tuple[int, list[CorruptRange]]:
        if len(files) != 1:
            raise ValueError(f"repair takes one file, but was given {len(files)}")
        if place_of(output) == place_of(files[0].address):
            raise ValueError(f"{shown} is the input, which is never changed; choose another --output")
        if force:
            await check_records_target(io.storage, output)
        records, losses = 0, []
        with RecordReaders(io) as readers, contextlib.closing(readers.open(files[0], skip=True)) as reader:
            while piece := await reader.next():
                if isinstance(piece, CorruptRange):
                    losses.append(piece)
                else:
                    await io.workers.decode.submit(new.add_frames, *FrameBatch.of(piece))
                    records += len(piece)
        return records, losses

    with contextlib.closing(destination):
        check_output()
        new = RecordFile(destination, output, writing_compression(output, "auto"))
        try:
            records, losses = run_job(spec, "Repairing", job, whole=False)
            new.finish()
            check_output()
            new.publish()
        finally:
            new.discard()
    lost_bytes = sum(loss.end - loss.offset for loss in losses)
    if as_json:
        lost = list(map(_corrupt_as_json, losses))
        return print_json({"output": shown, "records": records, "lost_bytes": lost_bytes, "lost": lost})
    _say_corrupt(losses)
    outcome = (
        f"lost {counted(lost_bytes, 'byte')} in {counted(len(losses), 'range')}"
        if losses
        else "nothing was lost"
    )
    say(f"Wrote {counted(records, 'record')} to {shown}; {outcome}")

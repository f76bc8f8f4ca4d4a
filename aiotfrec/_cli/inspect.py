"""`aiotfrec inspect`"""

import contextlib
import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import click

from .._dataset.sample import take_sample
from .._errors import DataLossError, DecodeError
from .._format.framing.records import Chunk
from .._io.context import IOContext
from .._io.decompress import with_compression
from .._io.records import RecordReaders
from .._listing.faults import find_faults, tfds_splits
from .._listing.find import find_files
from .._shown import visible
from .._spec.files import FileSpec
from .._storage.files import File
from .._storage.urls import public
from .contact_sheet import check_target, draw_sheet
from .feature_stats import DatasetStats
from .options import command
from .output import counted, print_json, print_table, run_job, say, size_text
from .values import brief

_LISTED_FILES = 10


@dataclass
class _Findings:
    """What reading the sample, or everything, has shown."""

    files: list[File]
    stats: DatasetStats
    whole: bool
    damage: DataLossError | None
    tfds_splits: dict[str, list[str]]  # of each TFDS folder that the files are in
    faults: list[str]  # why they are not one whole data set


@command()
@click.option("--all", "everything", is_flag=True, help="Read every record, not a sample.")
@click.option("--images", metavar="OUT.png", help="Draw a contact sheet of the first images.")
def inspect(spec: FileSpec, as_json: bool, everything: bool, images: str | None) -> None:
    """Describe the files and their features."""
    if images:
        check_target(images)
    found = run_job(spec, "Reading", partial(_look, spec, everything), whole=False)
    stats = found.stats
    if found.damage and not stats.records:
        raise found.damage
    report: dict[str, Any] = {
        "files": [
            {"path": file.path, "bytes": file.size, "compression": file.compression} for file in found.files
        ],
        "bytes": sum(file.size for file in found.files),
        "payload": stats.payload,
        "sampled": not found.whole,
        "records_read": stats.records,
        "other_payloads": stats.records - stats.examples,
        "features": {},
        "sequence_features": {},
        "snippet": _snippet(spec, found),
    }
    for (is_list, name), feature in sorted(stats.features.items()):
        report["sequence_features" if is_list else "features"][name] = feature.as_json(stats.examples)
    if images:
        features = [*stats.features.values(), stats.others]
        drawn = draw_sheet({feature.name: feature.images for feature in features if feature.images}, images)
        report["images"] = {"path": images, "count": drawn}
    if as_json:
        print_json(report)
    else:
        _print(report, stats)
    if found.damage:
        raise found.damage


async def _look(spec: FileSpec, everything: bool, io: IOContext, files: list[File]) -> _Findings:
    files = await with_compression(io, files)
    faults = await find_faults(io.storage, await find_files(io.storage, spec.patterns))
    splits = await tfds_splits(io.storage, files)
    found = _Findings(files, DatasetStats(), True, None, splits, faults.problems())
    if not everything:
        sample = await take_sample(io, files)
        for chunk in sample.chunks:
            await io.workers.decode.submit(found.stats.add, chunk)
        found.whole, found.damage = sample.whole, sample.damage
        return found
    for file in files:
        with RecordReaders(io) as readers, contextlib.closing(readers.open(file)) as reader:
            try:
                while isinstance(piece := await reader.next(), Chunk):
                    await io.workers.decode.submit(found.stats.add, piece)
            except DataLossError as error:
                found.damage = found.damage or error
    return found


def _tfds_snippet(folder: str, splits: list[str]) -> str:
    split = "train" if "train" in splits else splits[0]
    choice = f"# The splits are {', '.join(map(repr, splits))}.\n" * (len(splits) > 1)
    return f"import aiotfrec.tfds\n\n{choice}batches = aiotfrec.tfds.stream({folder or '.'!r}, {split!r})"


def _snippet(spec: FileSpec, found: _Findings) -> str:
    patterns = [public(pattern) for pattern in spec.patterns]
    if len(found.tfds_splits) == 1:
        ((folder, splits),) = found.tfds_splits.items()
        # Whoever picks some shards of one split gets a call for just those.
        if len(splits) > 1 or list(map(os.path.normpath, patterns)) == [os.path.normpath(folder)]:
            return _tfds_snippet(folder, splits)
    head = "import aiotfrec\n"
    if found.faults:  # A call for all of them would raise.
        patterns = [max(found.files, key=lambda file: file.size).path]
        head += "\n# This reads only the largest file, since they are not one whole data set:\n"
        head += "".join(f"# {visible(problem)}\n" for problem in found.faults)
    files = repr(patterns[0] if len(patterns) == 1 else patterns)
    try:
        schema = found.stats.schema(found.whole)
    except DecodeError:
        return f"{head}\nbatches = aiotfrec.records({files})"
    arguments = [files, "features"] + ["sequence_features=sequence_features"] * bool(schema.sequence_features)
    arguments += ["on_corrupt='skip'"] * (found.stats.examples < found.stats.records)
    call = f"batches = aiotfrec.stream({', '.join(arguments)})"
    if len(call) > 80:
        call = "batches = aiotfrec.stream(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"
    return f"{head}{schema}\n{call}"


def _between(bounds: Any, show: Any = "{:,}".format) -> str:
    return "" if not bounds else " to ".join(dict.fromkeys(map(show, bounds)))


def _values(feature: dict[str, Any]) -> str:
    if feature["content"]:
        what = f"{' or '.join(feature['content'])}, {_between(feature['sizes'], size_text)}"
        return f"{what}: {brief(feature['sample'], 24)}" if feature["sample"] else what
    numbers = _between(
        feature["range"], lambda number: f"{number:.4g}" if isinstance(number, float) else str(number)
    )
    return ", ".join(filter(None, [numbers, feature["nans"] and f"{feature['nans']:,} NaN"]))


def _row(name: str, feature: dict[str, Any]) -> list[str]:
    lengths = _between(feature["lengths"])
    if feature["steps"]:
        lengths = f"{_between(feature['steps'])} steps of {lengths or 0}"
    share = feature["missing"]
    missing = "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
    return [name, feature["type"] or "none", lengths, missing, _values(feature)]


def _print(report: dict[str, Any], stats: DatasetStats) -> None:
    files = report["files"]
    rows = [[file["path"], size_text(file["bytes"]), file["compression"]] for file in files[:_LISTED_FILES]]
    print_table(["File", "Size", "Compression"], rows, right=["Size"])
    if len(files) > _LISTED_FILES:
        say(f"... and {len(files) - _LISTED_FILES:,} more")
    say()
    say(f"{counted(len(files), 'file')}, {size_text(report['bytes'])}. Payload: {report['payload']}.")
    read = counted(report["records_read"], "record")
    say(f"Sampled {read}; --all reads everything." if report["sampled"] else f"Read all: {read}.")
    if others := report["other_payloads"]:
        kinds = " or ".join(kind for kind, _ in stats.others.contents.most_common())
        say(
            f"Not Examples: {counted(others, 'record')} ({kinds}, {_between(stats.others.sizes, size_text)})."
        )
    for key, title in (("features", "Feature"), ("sequence_features", "Feature list")):
        if report[key]:
            say()
            rows = [_row(name, feature) for name, feature in report[key].items()]
            print_table([title, "Type", "Length", "Missing", "Values"], rows, right=["Missing"])
    say()
    for line in report["snippet"].split("\n"):
        say(line)
    if "images" in report:
        say(f"# Drew {counted(report['images']['count'], 'image')} in {report['images']['path']}")

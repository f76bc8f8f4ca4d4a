"""`aiotfrec convert`"""

import ctypes
import os
import platform
from dataclasses import replace
from typing import Any

import click

from .._convert.job import Conversion
from .._convert.target import PARQUET_COMPRESSIONS, RECORD_COMPRESSIONS, Target
from .._listing.find import as_patterns
from .._options import MIB
from .._spec.files import FileSpec
from .options import command
from .output import counted, print_json, progress_bar, say

_BUFFER_BYTES = 64 * MIB  # Half of a stream's, to leave room for the shuffle and for Arrow.
_COMPRESSIONS = list(dict.fromkeys(("auto", *RECORD_COMPRESSIONS, *PARQUET_COMPRESSIONS)))
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of mallopt(3)


def _return_large_blocks() -> None:
    """Have glibc give large blocks back. Once it has freed one of 30 MB, each thread's heap keeps such."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 8 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 16 * MIB)


@command(metavar="SOURCE... TARGET", input_compression=False)
@click.option(
    "--shards", type=click.IntRange(1), metavar="N", help="Write N shards of equal numbers of records."
)
@click.option(
    "--max-bytes",
    type=click.IntRange(1),
    metavar="N",
    help="Write shards of up to N bytes, before compression.",
)
@click.option("--shuffle", "seed", type=int, metavar="SEED", help="Shuffle all records, uniformly.")
@click.option(
    "--compression",
    "codec",
    type=click.Choice(_COMPRESSIONS, case_sensitive=False),
    default="auto",
    help="Of the output. By default it goes by the suffix, and is snappy for Parquet.",
)
@click.option("--index", is_flag=True, help="Write a sidecar index beside each file.")
@click.option(
    "--text", multiple=True, metavar="NAME", help="A feature to make a Parquet string. May be repeated."
)
@click.option(
    "--float32",
    multiple=True,
    metavar="COLUMN",
    help="A Parquet column to round to float32, even if it looks like ids or times. May be repeated.",
)
@click.option(
    "--scratch",
    type=click.Path(exists=True, file_okay=False, writable=True),
    metavar="FOLDER",
    help="Where --shuffle keeps a copy of the data. By default beside TARGET.",
)
@click.option("--force", is_flag=True, help="Go on although TARGET exists and looks like one of the sources.")
def convert(
    spec: FileSpec,
    as_json: bool,
    seed: int | None,
    codec: str,
    text: tuple[str, ...],
    float32: tuple[str, ...],
    scratch: str | None,
    **layout: Any,
) -> None:
    """Reshard, shuffle, compress, or go to or from Parquet.

    A TARGET with a suffix, such as out.tfrecord.gz or out.parquet, is one file. With --shards or
    --max-bytes, or without a suffix, it is the prefix of a set of shards.
    """
    *sources, path = spec.patterns
    if not sources:
        raise click.UsageError("Missing argument 'TARGET'.", click.get_current_context())
    target = Target(path, compression=codec, **layout)
    spec = replace(
        spec, patterns=as_patterns(sources), limits=replace(spec.limits, buffer_bytes=_BUFFER_BYTES)
    )
    _return_large_blocks()
    conversion = Conversion(spec, target, progress_bar, seed, text, scratch, float32)
    records, paths = conversion.run()
    if as_json:
        return print_json({"records": records, "files": paths})
    where = (
        paths[0] if len(paths) == 1 else f"{len(paths):,} shards, {paths[0]} to {os.path.basename(paths[-1])}"
    )
    say(f"Wrote {counted(records, 'record')} to {where}")

"""`aiotfrec bench`"""

import time
from typing import Any

import click

from .._dataset.sample import inferred_decoder
from .._errors import DecodeError
from .._format.decode.decoder import AnyDecoder, PayloadDecoder
from .._io.context import IOContext
from .._io.decompress import with_compression
from .._native import backend, turbo
from .._spec.files import FileSpec
from .._spec.sources import PreparedSource
from .._spec.stream_spec import StreamSpec
from .._storage.files import File
from .._stream import Stream
from .options import command, stream_options
from .output import print_json, progress_bar, run_job, say


@command()
@click.option(
    "--seconds", type=click.FloatRange(0, min_open=True), default=3.0, metavar="S", help="3 by default."
)
@click.option("--batch-size", type=click.IntRange(1), default=256, metavar="N", help="256 by default.")
@click.option("--shuffle", is_flag=True, help="Shuffle, as for training.")
def bench(spec: FileSpec, as_json: bool, seconds: float, batch_size: int, shuffle: bool) -> None:
    """Measure the speed, and name the bottleneck."""
    files, decoder, fast = run_job(spec, "Sampling", _prepare)
    source = PreparedSource([file.address for file in files], make_decoder=lambda: decoder)
    endless = StreamSpec(
        source,
        None,
        None,
        {**stream_options(spec), "batch_size": batch_size, "epochs": None, "shuffle": shuffle},
    )
    start = time.perf_counter()
    with Stream(endless) as batches, progress_bar("Measuring") as show:
        next(batches)
        first = time.perf_counter() - start
        while (took := time.perf_counter() - start) < seconds:
            next(batches)
            show(lambda: (read := batches.stats().bytes, int(read * seconds / took)))
        stats = batches.stats()
    report: dict[str, Any] = {
        "records": stats.records,
        "seconds": took,
        "records_per_second": stats.records / took,
        "mb_per_second": stats.bytes / took / 1e6,
        "first_batch_seconds": first,
        "epochs_begun": (batches.epoch or 0) + 1,
        "decoded": not isinstance(decoder, PayloadDecoder),
        "backend": backend,
        "jpeg_decoder": "libjpeg-turbo" if turbo else "Pillow",
        "bottleneck": stats.bottleneck,
        "advice": _advice(stats.bottleneck, files, fast, spec),
    }
    if as_json:
        return print_json(report)
    what = "decoded" if report["decoded"] else "raw"
    say(
        f"{report['records_per_second']:,.0f} {what} records/s, "
        f"{report['mb_per_second']:,.1f} MB/s from storage"
    )
    say(f"First batch after {first * 1e3:,.0f} ms. Bottleneck: {stats.bottleneck}.")
    say(f"Back end: {backend}. JPEG decoder: {report['jpeg_decoder']}.")
    if batches.epoch:
        say(f"The files were read {report['epochs_begun']:,} times, so a cache may have served them.")
    for line in report["advice"]:
        say(f"- {line}")


async def _prepare(io: IOContext, files: list[File]) -> tuple[list[File], AnyDecoder, bool]:
    decoder: AnyDecoder
    try:
        decoder = await inferred_decoder(io, files)
    except DecodeError:
        decoder = PayloadDecoder()
    return await with_compression(io, files), decoder, io.storage.fast


def _advice(bottleneck: str, files: list[File], fast: bool, spec: FileSpec) -> list[str]:
    limits, advice = spec.limits, []
    if backend == "portable":
        advice.append("Use the native back end: install a C compiler, then reinstall.")
    if sum(file.size for file in files) < len(files) << 20:
        advice.append("The files average under 1 MB. Fewer, larger shards cost less to open.")
    if bottleneck == "storage" and not fast:
        advice.append(
            f"Try Limits(readers={2 * limits.readers}, buffer_bytes={2 * limits.buffer_bytes >> 20} << 20)."
        )
        advice.append("Or keep a copy of the files on a local disk.")
    elif bottleneck == "storage":
        advice.append("Reads are quick, and the bytes set the pace. Store smaller records.")
    elif bottleneck == "decoding":
        if any(file.compression in ("gzip", "zlib") for file in files):
            advice.append("Inflating takes one core for each file. Try uncompressed files.")
        advice.append("Ask only for the features that you use; store arrays for RawFeature.")
        advice.append(f"With cores to spare, raise Limits.decoders ({limits.decoders}) and prefetch.")
    else:
        advice.append("Batches come as fast as a loop can take them. Try a larger batch size.")
    return advice

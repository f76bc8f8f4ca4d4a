"""`aiotfrec head`"""

from dataclasses import replace

import click

from .._format.decode.infer import as_example
from .._io.context import IOContext
from .._listing.find import as_given
from .._options import MIB
from .._spec.files import FileSpec
from .._spec.options import StreamOptions
from .._spec.stream_spec import StreamSpec
from .._storage.files import File
from .._stream import Stream
from .options import command, stream_options
from .output import print_json, run_job, say
from .values import as_lists, brief

_BATCH_RECORDS = 256


@command()
@click.option(
    "-n",
    "--records",
    "wanted",
    type=click.IntRange(0),
    default=5,
    metavar="N",
    help="How many. 5 by default.",
)
def head(spec: FileSpec, as_json: bool, wanted: int) -> None:
    """Show the first records.

    With --json each is one line that maps every feature to its values. A payload that is
    not an Example comes under "payload".
    """

    async def addresses(_: IOContext, files: list[File]) -> list[str]:
        return as_given(files)

    files = run_job(spec, "Listing", addresses, whole=False)
    spec = replace(spec, limits=replace(spec.limits, buffer_bytes=4 * MIB))
    options: StreamOptions = {**stream_options(spec), "batch_size": max(min(wanted, _BATCH_RECORDS), 1)}
    with Stream(StreamSpec(files, None, None, options, payloads=True, one_by_one=True)) as batches:
        records = (record for batch in batches for record in batch)
        if not wanted:
            next(records, None)  # Missing input is still an error.
        for number, record in zip(range(wanted), records, strict=False):
            message = as_example(record)
            lists = {"payload": [record]} if message is None else as_lists(message)
            if as_json:
                print_json(lists)
                continue
            say(f"record {number}" + " (not an Example)" * (message is None))
            for name, values in lists.items():
                say(f"  {name}: {brief(values, max(76 - len(name), 40))}")

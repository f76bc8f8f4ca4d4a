"""`aiotfrec head`"""

from dataclasses import replace

import click

from .._format.decode import PayloadDecoder
from .._format.infer import as_example
from .._options import MIB
from .._pipeline.settings import Settings, Source
from .._stream import Stream
from .options import command
from .output import print_json, say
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
def head(source: Source, as_json: bool, wanted: int) -> None:
    """Show the first records.

    With --json each is one line that maps every feature to its values. A payload that is
    not an Example comes under "payload".
    """
    source = replace(source, limits=replace(source.limits, buffer_bytes=4 * MIB))
    settings = Settings(source, max(min(wanted, _BATCH_RECORDS), 1), short_batch_before_error=True)
    with Stream(settings, PayloadDecoder(), None) as batches:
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

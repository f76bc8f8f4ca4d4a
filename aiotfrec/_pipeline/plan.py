"""What a stream must know before its first read: its files, their index, and that its state fits them."""

from dataclasses import dataclass, replace

import numpy as np

from .._dataset.index import load_table
from .._io.context import IOContext
from .._io.records import check_count
from .._order.blocks import BlockTable
from .._order.state import State, check_files, fingerprint
from .._spec.stream_spec import Settings
from .._storage.files import File


@dataclass(frozen=True)
class Plan:
    """The input of the source stage."""

    files: list[File]
    table: BlockTable | None  # if the stream is indexed
    state: State  # where to start, bound to these files


async def make_plan(io: IOContext, settings: Settings, files: list[File], start: State) -> Plan:
    names = [file.name for file in files]
    found = fingerprint(names, [file.size for file in files])
    if start.files:
        check_files(start.files, found, names)
    files = [replace(file, place=place) for place, file in enumerate(files)]
    if not settings.indexed:
        return Plan(files, None, replace(start, files=found))
    table, files = await load_table(io, files, settings.spec.skip, settings.rank / settings.world_size)
    if len(settings.subset) > 1:  # Even `skip` must not let one split's slice reach into the next split.
        for file, count in zip(files, np.diff(table.firsts[table.file_starts]).tolist(), strict=True):
            check_count(file, count, skip=False)
    if start.records not in (None, table.records):
        raise ValueError(
            f"the state is for {start.records} records, but the index has {table.records}; "
            "the files were changed, or damaged, without changing their sizes"
        )
    return Plan(files, table, replace(start, files=found, records=table.records))

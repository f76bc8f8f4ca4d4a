"""The first stage, which reads verified records and puts them in their final order."""

from .._io.context import IOContext
from .._spec.stream_spec import Settings
from .._tasks.channel import Channel
from .items import Raw
from .plan import Plan
from .read.block_order import read_blocks
from .read.file_order import read_files


async def read_records(outbox: Channel[Raw], io: IOContext, settings: Settings, plan: Plan) -> None:
    """Send each epoch's records, then an `EpochEnd`: by blocks with an index, by whole files without."""
    await (read_blocks if plan.table else read_files)(outbox, io, settings, plan)

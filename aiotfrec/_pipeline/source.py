"""The first stage, which reads verified records and puts them in their final order."""

from .._io.context import IOContext
from .._tasks.channel import Channel
from .block_order import read_blocks
from .file_order import read_files
from .items import Raw
from .plan import Plan
from .settings import Settings


async def read_records(outbox: Channel[Raw], io: IOContext, settings: Settings, plan: Plan) -> None:
    """Send each epoch's records, then an `EpochEnd`: by blocks with an index, by whole files without."""
    await (read_blocks if plan.table else read_files)(outbox, io, settings, plan)

"""What the stages that read and decode one source are given. A mix has a branch for each source."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from .._dataset.sample import inferred_decoder
from .._io.context import IOContext, list_files
from .._order.state import State
from .._spec.files import FileSpec
from .._spec.stream_spec import Settings
from .._storage.files import File
from .._tasks.channel import Channel
from .decode.tasks import AnyDecoder
from .items import Decoded, Raw
from .plan import Plan, make_plan
from .source import read_records


@dataclass(frozen=True)
class Stages:
    """The steps that an adapter may replace, or add to."""

    list_files: Callable[[IOContext, FileSpec], Awaitable[list[File]]] = list_files
    source: Callable[[Channel[Raw], IOContext, Settings, Plan], Awaitable[None]] = read_records
    before_batching: Sequence[Callable[[Channel[Decoded], Channel[Decoded]], Awaitable[None]]] = ()


@dataclass(frozen=True)
class Branch:
    """One source, ready to be read."""

    settings: Settings
    stages: Stages
    plan: Plan
    decoder: AnyDecoder


async def plan_branch(
    io: IOContext,
    settings: Settings,
    stages: Stages,
    decoder: AnyDecoder | None,
    start: State,
    planned: Callable[[State], None] = lambda _: None,
) -> Branch:
    """List and index the files, tell `planned` the state that is bound to them, and infer any decoder."""
    plan = await make_plan(io, settings, await stages.list_files(io, settings.spec), start)
    planned(plan.state)
    return Branch(
        settings, stages, plan, decoder or await inferred_decoder(io, plan.files, settings.spec.skip)
    )

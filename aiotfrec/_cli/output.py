"""Printing. Whatever came from a file or its name is shown as text, and never obeyed."""

import base64
import concurrent.futures
import contextlib
import json
import math
import shutil
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from .._io.context import IOContext, io_thread, list_files
from .._io.metrics import Metrics
from .._shown import visible
from .._spec.files import FileSpec
from .._storage.files import File

T = TypeVar("T")

DAMAGED, WRONG_CALL = 1, 2
_QUIET_SECONDS, _REDRAW_SECONDS = 0.4, 0.1


def say(text: str = "") -> None:
    print(visible(text))


def complain(text: str, kind: str = "error") -> None:
    print(f"aiotfrec: {kind}: {visible(text)}", file=sys.stderr)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.{0 if unit == 'B' or size >= 100 else 1}f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers.
        return json.dumps(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    return value


def print_json(value: Any) -> None:
    print(json.dumps(_as_json(value), allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold", justify="right" if title in right else "left")
    for row in rows:
        table.add_row(*(Text(visible(str(cell))) for cell in row))
    # In a pipe nothing is folded, so that a name can be searched for.
    console = Console(
        width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000, highlight=False
    )
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


def run_job(
    spec: FileSpec, title: str, job: Callable[[IOContext, list[File]], Awaitable[T]], whole: bool = True
) -> T:
    """List the files and run a job on them, with a progress bar. `whole` is as for `list_files`."""
    metrics, total = Metrics(), list[int]()

    async def listed(io: IOContext) -> T:
        files = await list_files(io, spec, whole)
        total.append(sum(file.size for file in files))
        return await job(io, files)

    thread = io_thread(spec, listed, metrics).start()
    try:
        with progress_bar(title) as show:
            while not concurrent.futures.wait([thread.done], _REDRAW_SECONDS).done:
                show(lambda: (metrics.bytes, total[0] if total else None))
        return thread.result()
    finally:
        thread.stop()


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[Callable[[], tuple[int, int | None]]], None]]:
    """Yield a function to call often, with one that measures the bytes done and in all.

    The bar appears only if the work takes long, and stderr is a terminal.
    """
    due = time.monotonic() + _QUIET_SECONDS if sys.stderr.isatty() else math.inf
    bar: Any = None

    def show(measure: Callable[[], tuple[int, int | None]]) -> None:
        nonlocal due, bar
        if time.monotonic() >= due:
            due = time.monotonic() + _REDRAW_SECONDS / 2
            bar = bar or _start_bar(title)
            done, total = measure()
            bar.update(bar.task_ids[0], completed=min(done, total or done), total=total)

    try:
        yield show
    finally:
        if bar:
            bar.stop()


def _start_bar(title: str) -> Any:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        title, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    bar.add_task(title, total=None)
    bar.start()
    return bar

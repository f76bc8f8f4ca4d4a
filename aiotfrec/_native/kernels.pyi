from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

# Payloads, or (buffers, refs) pairs: a ref is a buffer's index << 32 | a header's offset in it.
_Records: TypeAlias = Sequence[bytes] | Sequence[tuple[list[memoryview], NDArray[Any]]]
# Values (a list, for bytes), row splits, step splits, and a byte a record that is 1 where a nullable
# feature is missing; None where the slot has none.
_Column: TypeAlias = tuple[Any, Any, Any, Any]
# A schema; the most bytes that the rows may take; the bytes that the caller will add for each row; and a
# flag for each slot whose rows are padded with zeros to the longest of their batch.
_Decoding: TypeAlias = tuple[object, int, int, bytes]

crc_routine: str

def scan(
    data: memoryview, position: int, max_record_bytes: int, check_payloads: bool, /
) -> tuple[bytes, int, int]:
    """Return the header offsets (int64), the offset where the scan stopped, and why.

    Position -1 starts at the first valid header near the front.
    """

def read_ranges(
    requests: tuple[tuple[int | bytes, memoryview, int], ...],
    max_record_bytes: int,
    uncached: bool,
    seconds: float,
    /,
) -> list[tuple[int, tuple[int, int, int, int, int], tuple[bytes, int, int], float]]:
    """Fill each (descriptor or path, buffer, offset) in turn, but begin no read after `seconds`.

    For each, return the bytes read; then the file's size, mtime_ns, inode, ctime_ns and links; a scan
    from position -1; and the seconds taken. The first failure raises.
    """

def fast_verify(
    fd: int, buffer: memoryview, position: int, stop: int, max_record_bytes: int, /
) -> tuple[int, int]:
    """Read and verify the records that start before `stop`. Return where it ended, and their number.

    It ends early at a failed read, at damage, and at a record that is larger than the buffer.
    """

def find_header(data: memoryview, position: int, /) -> int:
    """Return the offset of the next header whose checksum matches, or -1."""

def payloads(records: _Records, /) -> list[bytes]:
    """Copy the payloads out of their frames."""

def compile_schema(
    slots: tuple[tuple[Any, ...], ...], read_lists: bool, flag_unknown_keys: bool, /
) -> object:
    """Compile (key, is_list, kind, layout, count, width, min, max, required, nullable, fill) tuples."""

class Heap:
    """Recycles the memory of jobs, and keeps up to `keep_bytes` idle. Any thread may use it."""

    def __init__(self, keep_bytes: int, /) -> None: ...
    def keep(self, keep_bytes: int, /) -> None: ...
    def peak_bytes(self) -> int: ...
    def close(self) -> None: ...

class Job:
    """Work in steps that need no GIL. After each `run`, here or by `Workers`, call `advance`."""

    def run(self) -> None: ...
    def advance(self) -> bool:
        """Make the bytes objects that the next step fills. False once the job has finished."""

    def outcome(self) -> tuple[int, int, int, int, bytes]:
        """Return its `Ending`, its rows, the bytes that they take, the slot for which memory ran out, and,
        with `flag_all`, a flag a record (empty if all are 0).
        """

    def columns(self) -> list[_Column]:
        """Take the buffers of each slot. Padding is in the values, but the splits don't count it."""

    def reading(self) -> tuple[list[tuple[int, int, int, int]], int, Any, Any, float]:
        """Take the fields of a `Reading`, with a buffer for its refs; and the seconds spent reading."""

def decode_job(
    heap: Heap | None, decoding: _Decoding, records: _Records, first: int, size: int, flag_all: bool, /
) -> Job:
    """Decode as many whole batches as fit: `first` rows, then `size` at a time. See table.h."""

def read_job(
    heap: Heap | None,
    decoding: _Decoding | None,
    files: tuple[tuple[bytes, int, int, int, int, int], ...],
    ranges: tuple[tuple[int, int, int, bool, int], ...],
    max_record_bytes: int,
    skim: bool,
    /,
) -> Job:
    """Read and verify ranges, and decode them if told how. See ranges.h.

    A file is (path, size, mtime_ns, inode, ctime_ns, stretch_bytes).
    A range is (file, start, stop, guess, count or -1).
    """

class Workers:
    """Threads that run one step of each job, as in workers.h. Only `keep_off` is for any thread."""

    def __init__(self, threads: int, /) -> None: ...
    def fileno(self) -> int: ...
    def submit(self, jobs: tuple[Job, ...], urgent: bool, quiet: bool, /) -> None: ...
    def finished(self) -> list[Job]: ...
    def stuck(self, seconds: float, /) -> Job | None: ...
    def keep_off(self, wanted: bool, quiet: bool, wake: bool, /) -> int: ...
    def close(self, seconds: float, /) -> None: ...

def frame_rows(columns: tuple[tuple[Any, ...], ...], offsets: NDArray[Any], /) -> bytes:
    """Return each row as a framed Example, and fill in the `offsets` of the frames and of their end.

    A column is (key, kind, present, row_splits, values, value_splits), as in encode.h.
    """

def best_fit(sizes: NDArray[Any], widths: NDArray[Any], max_segments: int, bins: NDArray[Any], /) -> int:
    """Fill in the bin of each item of `sizes[item, column]`, and return the number of bins. All are int64."""

def fill_packed(
    parts: tuple[NDArray[Any], ...],
    segments: NDArray[Any],
    splits: NDArray[Any],
    values: NDArray[Any],
    ids: NDArray[Any],
    positions: NDArray[Any],
    /,
) -> None:
    """Fill packed rows with their segments, which are int64 (part, start, length), as in packing.h."""

def gather(arrays: tuple[NDArray[Any], ...], length: int, rows: NDArray[Any], /) -> None:
    """Copy some int64 `rows` of columns of `length` rows. `arrays` has each column, and then its output."""

def permute(seed: int, out: NDArray[Any], values: NDArray[Any] = ..., /) -> None:
    """Fill `out` with the int64 values, or with the numbers from 0, in the order of `hashing.permutation`."""

def schedule_mix(weights: NDArray[Any], lags: NDArray[Any], picks: NDArray[Any], /) -> None:
    """Fill in the source of each row, and bring `lags` up to date. All are int64."""

def resize(
    pixels: object,
    out: NDArray[Any],
    size: tuple[int, int],
    new_size: tuple[int, int],
    box: tuple[float, float, float, float],
    cubic: bool,
    /,
) -> None:
    """Stretch a box (left, top, right, bottom) of an image to `new_size`. Sizes are (width, height).

    `pixels` is bytes, or the capsule of an Arrow array.
    """

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

# Payloads, or (buffers, refs) pairs: a ref is a buffer's index << 32 | a header's offset in it.
_Records: TypeAlias = Sequence[bytes] | Sequence[tuple[list[memoryview], NDArray[Any]]]
# Values (a list, for bytes), row splits, step splits, and a byte a record that is 1 where a nullable
# feature is missing; None where the slot has none.
_Column: TypeAlias = tuple[Any, Any, Any, bytes | None]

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

def decode(
    schema: object,
    records: _Records,
    allocate: Callable[[int, int], NDArray[Any]],
    reserve: Callable[[int, int, int], None],
    padded: bytes = b"",
    first_rows: int = 1,
    batch_rows: int = 1,
    /,
) -> tuple[list[_Column] | None, bytes]:
    """Return a column a slot (None if a record needs the fallback), and a flag a record (empty if all are 0).

    `allocate(slot, count)` makes the arrays; slot -1 asks for int64 splits. Bytes values are
    announced with `reserve(slot, count, content_bytes)`. Either may raise to refuse. Where `padded[slot]`
    is set, zeros make each row as long as the longest of its batch. The splits don't count them.
    """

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
    /,
) -> None:
    """Stretch a box (left, top, right, bottom) of an image to `new_size`. Sizes are (width, height).

    `pixels` is bytes, or the capsule of an Arrow array.
    """

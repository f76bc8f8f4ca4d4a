"""Writing a numbered set of shards. Everything here blocks."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._format.framing.frames import frame
from .._options import MIB, whole_number
from .._paths import PathLike
from .._storage.urls import public
from .outputs import errors_name
from .publish import publish_set
from .record_file import RecordFile, destination_of, writing_compression
from .shard_names import ShardNames

BytesLike: TypeAlias = bytes | bytearray | memoryview | NDArray[np.uint8]

_BATCH_BYTES = MIB
_DEFAULT_SHARD_BYTES = 256 * MIB


class ShardSet:
    """Writes records as numbered shards, which keep their order when read by name.

    `begin`, `add` payloads or `add_frames`, and `close`; then, however that went, `discard` what is left.
    A `with` block begins and discards. After an error in adding, it cannot be closed.
    """

    def __init__(
        self,
        prefix: PathLike,
        num_shards: int | None = None,
        max_bytes: int | None = None,
        index: bool = False,
        compression: str = "auto",
        storage_options: Mapping[str, Any] | None = None,
        count: int | None = None,
    ) -> None:
        """`count` is the number of records, if that is known. The rest are as for `write_shards`."""
        self.prefix = prefix = os.path.expanduser(os.fsdecode(prefix))
        self.destination = destination_of(prefix, storage_options)
        if num_shards is not None and max_bytes is not None:
            raise ValueError("give num_shards or max_bytes, not both")
        self._num_shards = None if num_shards is None else whole_number("num_shards", num_shards, 1)
        self._max_bytes = (
            _DEFAULT_SHARD_BYTES if max_bytes is None else whole_number("max_bytes", max_bytes, 1)
        )
        self._compression, self._index = writing_compression(prefix, compression), index
        self._names = ShardNames(prefix, self._compression)
        self._rows, self._added = count, 0
        self._files: list[RecordFile] = []
        self._spool: _Spool | None = None
        self._ended = ""  # why nothing more can be added

    def begin(self) -> None:
        """Raise now, and not after all of the work, if the prefix has shards that cannot be replaced."""
        with contextlib.suppress(PermissionError):  # A login that may write need not be allowed to list.
            self._names.among(self.destination.names())

    def add(self, payloads: Iterable[bytes]) -> None:
        with self._all_or_nothing():
            batch: list[bytes] = []
            offsets = [0]
            for framed in map(frame, payloads):
                batch.append(framed)
                offsets.append(offsets[-1] + len(framed))
                if offsets[-1] >= _BATCH_BYTES:
                    self.add_frames(b"".join(batch), np.array(offsets, np.int64))
                    batch, offsets = [], [0]
            self.add_frames(b"".join(batch), np.array(offsets, np.int64))

    def add_frames(self, frames: BytesLike, offsets: NDArray[np.int64]) -> None:
        """Add the framed records that lie back to back in `frames`, record i at `offsets[i]:offsets[i + 1]`.

        They are not checked. The caller may reuse both buffers afterwards.
        """
        if len(offsets) < 2:
            return
        with self._all_or_nothing():
            view = memoryview(frames).cast("B")  # type: ignore[arg-type,unused-ignore]
            if self._num_shards and self._num_shards > 1 and self._rows is None:
                if not self._spool:
                    self.destination.make_folder()
                    self._spool = _Spool(self.destination.temporary_folder())
                self._spool.add(view, offsets)
            else:
                self._place(view, offsets)

    def close(self) -> list[str]:
        """Publish the shards, and return their paths."""
        with self._all_or_nothing():
            if self._spool:
                self._rows = self._spool.records
                for frames, offsets in self._spool.batches():
                    self._place(frames, offsets)
                self._spool.close()
            while len(self._files) < (self._num_shards or 1):
                self._next_file()
            self._files[-1].finish()
            paths = publish_set(self.destination, self._names, self._files)
        self._files.clear()
        self._ended = "is closed"
        return [self.destination.locate(self._names.as_given(path)) for path in paths]

    def discard(self) -> None:
        self.destination.close()
        if self._spool:
            self._spool.close()

    def __enter__(self) -> Self:
        try:
            self.begin()
        except BaseException:
            self.discard()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        if self._ended:
            raise ValueError(f"the set {public(self._names.stem)} {self._ended}")
        try:
            yield
        except BaseException:
            self._ended = "is incomplete, because an earlier write failed"
            raise

    def _place(self, view: memoryview, offsets: NDArray[np.int64]) -> None:
        while len(offsets) > 1:
            taken = self._room(offsets)
            if not taken:
                self._next_file()
                taken = self._room(offsets) or 1  # A record above `max_bytes` gets a shard to itself.
            self._files[-1].add_frames(view, offsets[: taken + 1])
            self._added += taken
            offsets = offsets[taken:]

    def _room(self, offsets: NDArray[np.int64]) -> int:
        """Return how many of these records belong in the current shard."""
        records = len(offsets) - 1
        if not self._files:
            return 0
        if not self._num_shards:
            limit = min(int(offsets[0]) + self._max_bytes - self._files[-1].size, int(offsets[-1]))
            return max(int(offsets.searchsorted(limit, "right")) - 1, 0)
        if len(self._files) == self._num_shards:
            return records
        end = -(-len(self._files) * max(self._rows or 0, self._num_shards) // self._num_shards)
        return min(end - self._added, records)

    def _next_file(self) -> None:
        if self._files:
            self._files[-1].finish()
        else:
            self.destination.make_folder()
        path = self._names.path(len(self._files), self._num_shards or 0)
        self._files.append(
            RecordFile(
                self.destination, path, self._compression, self._index, provisional=not self._num_shards
            )
        )


class _Spool:
    """Equal shards need the number of records, so until that is known they wait in this file in `folder`."""

    def __init__(self, folder: str) -> None:
        self._folder, self.records = folder, 0
        self._file = tempfile.TemporaryFile(dir=folder, prefix=".")  # noqa: SIM115

    def add(self, frames: memoryview, offsets: NDArray[np.int64]) -> None:
        with errors_name(self._folder):
            self._file.write(len(offsets).to_bytes(8, "little"))
            self._file.write((offsets - offsets[0]).astype("<i8").tobytes())
            self._file.write(frames[offsets[0] : offsets[-1]])
        self.records += len(offsets) - 1

    def batches(self) -> Iterator[tuple[memoryview, NDArray[np.int64]]]:
        with errors_name(self._folder):
            self._file.seek(0)
            while length := int.from_bytes(self._file.read(8), "little"):
                offsets = np.frombuffer(self._file.read(8 * length), "<i8")
                yield memoryview(self._file.read(offsets[-1])), offsets

    def close(self) -> None:
        with contextlib.suppress(OSError):  # On a full disk, flushing fails once more.
            self._file.close()

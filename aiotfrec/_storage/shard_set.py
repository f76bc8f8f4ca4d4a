"""Writing a numbered set of shards. Everything here blocks."""

import contextlib
import os
from collections.abc import Iterable
from typing import IO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._errors import logger
from .._format.frames import frame
from .._options import MIB, whole_number
from . import names
from .files import public
from .outputs import Destination
from .record_file import RecordFile, writing_compression

BytesLike: TypeAlias = bytes | bytearray | memoryview | NDArray[np.uint8]

_BATCH_BYTES = MIB
_DEFAULT_SHARD_BYTES = 256 * MIB


class ShardSet:
    """Writes records as numbered shards, which keep their order when read by name.

    `add` payloads or `add_frames`, and `close`; then, however that went, `discard` what is left.
    """

    def __init__(
        self,
        destination: Destination,
        prefix: str,
        num_shards: int | None,
        max_bytes: int | None,
        index: bool,
        compression: str,
        rows: int | None,
    ) -> None:
        """`rows` is their number, if that is known."""
        if num_shards is not None and max_bytes is not None:
            raise ValueError("give num_shards or max_bytes, not both")
        self._count = None if num_shards is None else whole_number("num_shards", num_shards, 1)
        self._max_bytes = (
            _DEFAULT_SHARD_BYTES if max_bytes is None else whole_number("max_bytes", max_bytes, 1)
        )
        if not os.path.basename(prefix):
            raise ValueError(f"prefix must end in a name, such as {os.path.join(prefix, 'train')!r}")
        self._compression, self._index = writing_compression(prefix, compression), index
        self._stem, suffix = names.split_suffix(prefix)
        self._suffix = suffix or ".tfrecord" + {"none": "", "gzip": ".gz", "zlib": ".zz"}[self._compression]
        self._destination, self._rows, self._added = destination, rows, 0
        self._files: list[RecordFile] = []
        self._spool: IO[bytes] | None = None

    def add(self, payloads: Iterable[bytes]) -> None:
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
        view = memoryview(frames).cast("B")  # type: ignore[arg-type]
        if self._count and self._count > 1 and self._rows is None:
            # Equal shards need the number of rows, so until that is known they wait on the disk.
            if not self._spool:
                self._destination.make_folder()
                self._spool = self._destination.temporary_file()
            self._spool.write(len(offsets).to_bytes(8, "little"))
            self._spool.write((offsets - offsets[0]).astype("<i8").tobytes())
            self._spool.write(view[offsets[0] : offsets[-1]])
            self._added += len(offsets) - 1
            return
        while len(offsets) > 1:
            taken = self._room(offsets)
            if not taken:
                self._next_file()
                taken = self._room(offsets) or 1  # A record above `max_bytes` gets a shard to itself.
            self._files[-1].add_frames(view, offsets[: taken + 1])
            self._added += taken
            offsets = offsets[taken:]

    def close(self) -> list[str]:
        if self._spool:
            self._rows, self._added = self._added, 0
            with self._spool as spool:
                spool.seek(0)
                while length := int.from_bytes(spool.read(8), "little"):
                    offsets = np.frombuffer(spool.read(8 * length), "<i8")
                    self.add_frames(spool.read(offsets[-1]), offsets)
        while len(self._files) < (self._count or 1):
            self._next_file()
        self._files[-1].finish()
        total = len(self._files)
        paths = [names.shard_name(self._stem, number, total, self._suffix) for number in range(total)]
        try:
            for file, path in zip(self._files, paths, strict=True):
                file.publish(path)
        except BaseException:
            for file in self._files:  # With the rest of an older set, they would pass for a whole one.
                file.retract()
            raise
        self._files.clear()
        with contextlib.suppress(OSError):  # A login that may write need not be allowed to list.
            self._warn_of_older_sets(paths)
        return paths

    def discard(self) -> None:
        for file in self._files:
            file.discard()
        self._destination.close()
        if self._spool:
            self._spool.close()

    def _room(self, offsets: NDArray[np.int64]) -> int:
        """Return how many of these records belong in the current shard."""
        records = len(offsets) - 1
        if not self._files:
            return 0
        if not self._count:
            limit = min(int(offsets[0]) + self._max_bytes - self._files[-1].size, int(offsets[-1]))
            return max(int(offsets.searchsorted(limit, "right")) - 1, 0)
        if len(self._files) == self._count:
            return records
        end = -(-len(self._files) * max(self._rows or 0, self._count) // self._count)
        return min(end - self._added, records)

    def _next_file(self) -> None:
        if self._files:
            self._files[-1].finish()
        else:
            self._destination.make_folder()
        path = names.shard_name(self._stem, len(self._files), self._count or 0, self._suffix)
        self._files.append(
            RecordFile(self._destination, path, self._compression, self._index, provisional=not self._count)
        )

    def _warn_of_older_sets(self, paths: list[str]) -> None:
        ours, stem = set(map(os.path.basename, paths)), os.path.basename(self._stem)
        sets = names.shard_sets(name for name in self._destination.names() if not names.is_ours(name))
        older = [
            name
            for key, found in sets.items()
            if key[0] == stem
            for name in found.values()
            if name not in ours
        ]
        if older:
            logger.warning(
                "older shards of %s remain, and a glob would read them too: %s",
                public(self._stem),
                names.listed(sorted(older)),
            )

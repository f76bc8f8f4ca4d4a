"""What the state of a `Follow` holds of its files. Each part is encoded once, however often it is saved."""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from .._options import whole_number
from .hashing import Purpose, key, permutation

T = TypeVar("T")

_STAMP_BITS = 16


def name_key(name: str) -> int:
    """Hash a file's path below the top folder to 48 bits. Modulo the world size, that is its rank."""
    return int.from_bytes(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=6).digest(), "big")


def stamp_of(size: int, tail: memoryview) -> int:
    """Hash a file's size and last bytes to 16 bits. 0 is left for a file that has none."""
    return 1 + key(size, int.from_bytes(hashlib.blake2b(tail, digest_size=8).digest(), "big")) % 0xFFFF


def in_order_of_rank(files: Sequence[T], seed: int | None, number: int, rank: int, turn: float) -> list[T]:
    """Order a round's files. Without a shuffle, a rank begins at its `turn`, from 0 to 1."""
    if seed is not None:
        return [files[at] for at in permutation(len(files), key(Purpose.RUNS, seed, number, rank)).tolist()]
    first = int(turn * len(files))
    return [*files[first:], *files[:first]]


@dataclass(frozen=True)
class RoundFiles:
    """The files of one round, in the order in which they are opened: each one's name and size."""

    files: tuple[tuple[str, int], ...]

    @cached_property
    def text(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(self.files).encode())).decode()

    @classmethod
    def load(cls, text: str) -> Self:
        files = json.loads(zlib.decompress(base64.b64decode(text, validate=True)))
        return cls(tuple((str(name), whole_number("a size", size, 1)) for name, size in files))


@dataclass(frozen=True)
class Taken:
    """The files that rounds have had or passed over, oldest first. Each takes 8 bytes: its key and stamp."""

    packed: bytes = b""
    last: bool = False  # whether the round that follows the marker has been made
    arrived: int = field(default=0, compare=False)  # the files that this run has added. It is not saved.

    @classmethod
    def of(cls, stamps: Iterable[tuple[int, int]], last: bool, arrived: int = 0) -> Self:
        numbers = [name << _STAMP_BITS | stamp for name, stamp in stamps]
        return cls(np.array(numbers, ">u8").tobytes(), last, arrived)

    @classmethod
    def load(cls, text: str, last: bool) -> Self:
        return cls(np.frombuffer(base64.b64decode(text, validate=True), ">u8").tobytes(), bool(last))

    @classmethod
    def joined(cls, ranks: Sequence["Taken"]) -> Self:
        """What any rank has taken counts as taken."""
        stamps: dict[int, int] = {}
        for taken in sorted(ranks, key=lambda taken: -len(taken.packed)):
            stamps |= {name: stamp or stamps.get(name, 0) for name, stamp in taken.stamps().items()}
        return cls.of(stamps.items(), all(taken.last for taken in ranks))

    @cached_property
    def text(self) -> str:
        return base64.b64encode(self.packed).decode()

    def stamps(self) -> dict[int, int]:
        """Return each file's stamp, by its key."""
        return dict(divmod(number, 1 << _STAMP_BITS) for number in np.frombuffer(self.packed, ">u8").tolist())

"""The option objects of a stream."""

import numbers
import operator
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self, TypeVar

import numpy as np

from ._cores import usable_cores
from ._paths import PathLike
from ._shown import shown

T = TypeVar("T")

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
BLOCK_BYTES = 256 * KIB  # Part of the order, and of the format of an index.
CORES = usable_cores()
MAX_WORLD_SIZE = 1 << 20
MAX_PADDED = 1 << 24  # the length of a packed row, and the rows of a batch that must be filled


def whole_number(name: str, value: Any, minimum: int | None, maximum: int | None = None) -> int:
    """Return `value` as a plain int, or raise a ValueError that names the option."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be an integer, not {shown(value)}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {number}")
    return number


def check_type(name: str, value: T, kind: type) -> T:
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__} or None, not {shown(value)}")
    return value


def _check(options: object, **minimums: int | None) -> None:
    for name, minimum in minimums.items():
        object.__setattr__(options, name, whole_number(name, getattr(options, name), minimum))


def compression_name(compression: Any) -> str:
    """Return "auto", "none", "gzip" or "zlib"."""
    name = "none" if compression in (None, "") else str(compression).lower()
    if name not in ("auto", "none", "gzip", "zlib"):
        raise ValueError(f"compression must be 'auto', 'none', 'gzip' or 'zlib', not {shown(compression)}")
    return name


@dataclass(frozen=True)
class Limits:
    """Bounds on a stream's threads, memory, requests and retries. No limit changes the records' order.

    readers: the most reads in flight. Fast storage uses only a few.
    decoders: threads that decode, and as many again that run a plain `transform`.
    prefetch: batches that are decoded, or being decoded, ahead of the caller. Small
        batches travel in groups of a few MiB, and a group counts as one.
    buffer_bytes: undecoded bytes in flight. A larger record is admitted alone.
    max_record_bytes: a record that claims more is an error.
    read_timeout: seconds after which one storage request is an error; None waits for ever.
    retries: further attempts at a request that failed with a transient error.
    """

    readers: int = 256
    decoders: int = min(CORES, 8)
    prefetch: int = min(CORES, 8) + 2
    buffer_bytes: int = 128 * MIB
    max_record_bytes: int = GIB
    read_timeout: float | None = 60.0
    retries: int = 5

    def __post_init__(self) -> None:
        _check(self, readers=1, decoders=1, prefetch=1, buffer_bytes=1, max_record_bytes=1, retries=0)
        timeout: Any = self.read_timeout
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
            raise ValueError(
                f"read_timeout must be a positive number of seconds or None, not {shown(timeout)}"
            )
        if timeout == float("inf"):
            object.__setattr__(self, "read_timeout", None)


@dataclass(frozen=True)
class Cache:
    """A folder on a local disk that keeps the bytes of URLs and mounts as they are read.

    The processes of a machine may share it. Nothing is evicted: when it is full, reads pass through.

    max_bytes: its size. None lets it grow until a tenth of the disk is left.
    """

    folder: PathLike
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        given: Any = self.folder
        folder = os.fsdecode(given) if isinstance(given, str | bytes | os.PathLike) else ""
        if not folder or "://" in folder:
            raise ValueError(f"cache must be a folder on a local disk, or a Cache, not {shown(given)}")
        object.__setattr__(self, "folder", os.path.abspath(os.path.expanduser(folder)))
        if self.max_bytes is not None:
            _check(self, max_bytes=0)


@dataclass(frozen=True)
class Shuffle:
    """A seeded order that is new each epoch.

    The first argument is the seed, and not a buffer size as in tf.data's `shuffle(10000)`.

    Blocks are taken in turn from up to `interleave` files until they fill a window of
    `window_bytes`, whose records are then permuted. Two windows are in memory at a time.

    With an index, the blocks of uncompressed files are drawn in runs of `run_bytes`. By default that is
    one block on a disk or a file server, 4 MiB on URLs, and 64 MiB on the mount of an object store.

    With `flat_map`, `pack` or `bucket`, rows are also permuted in groups of `rows`. By default a group has
    8,192 rows and 1,024 records, or `window_bytes` if that comes first. Two groups are in memory at a time.

    On resume, `rows` and `run_bytes` are taken from the state if they are left out.
    """

    seed: int = 0
    window_bytes: int = 128 * MIB
    interleave: int = 64
    _: KW_ONLY
    rows: int | None = None
    run_bytes: int | None = None

    def __post_init__(self) -> None:
        _check(self, seed=None, window_bytes=1, interleave=1)
        _check(self, **{name: 1 for name in ("rows", "run_bytes") if getattr(self, name) is not None})


@dataclass(frozen=True)
class Pack:
    """Packs rows of tokens into rows of `length`: an int, or a dict with a length for each column.

    Each column NAME comes filled with `pad`, beside NAME_segment_ids (from 1; 0 is padding) and
    NAME_positions. The method is best fit, longest first, within each group of rows.

    pad: a value, or a dict with a value for some columns.
    overflow: for a longer row, "raise" a `DecodeError`, "truncate" it, or "split" it into segments.
    concatenate: join the rows in their order instead, and cut anywhere.
    max_segments: the most rows in a packed row.
    """

    length: int | Mapping[str, int]
    _: KW_ONLY
    pad: Any = 0
    overflow: Literal["raise", "truncate", "split"] = "raise"
    concatenate: bool = False
    max_segments: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.length, Mapping):
            checked = {
                name: whole_number(f"the length of {shown(name)}", size, 1)
                for name, size in self.length.items()
            }
            object.__setattr__(self, "length", checked)
        else:
            _check(self, length=1)
        lengths = {self.length} if isinstance(self.length, int) else set(self.length.values())
        if not 0 < max(lengths, default=0) <= MAX_PADDED:
            raise ValueError(
                f"Pack's length must be at most {MAX_PADDED}, or a dict of such, not {shown(self.length)}"
            )
        _check_pad(self)
        if self.overflow not in ("raise", "truncate", "split"):
            raise ValueError(f"overflow must be 'raise', 'truncate' or 'split', not {shown(self.overflow)}")
        if self.concatenate not in (True, False):
            raise ValueError(f"concatenate must be True or False, not {shown(self.concatenate)}")
        object.__setattr__(self, "concatenate", bool(self.concatenate))
        if self.max_segments is not None:
            _check(self, max_segments=1)
            if self.concatenate:
                raise ValueError("max_segments cannot go with concatenate=True, which fills every row")
        if cuts_rows(self) and len(lengths) > 1:
            raise ValueError(
                'concatenate=True and overflow="split" need one length for all columns, '
                f"not {shown(self.length)}"
            )


@dataclass(frozen=True)
class Bucket:
    """Makes batches of rows of similar length, each of at most `max_tokens`, padding included.

    It takes the place of `pack` and `batch_size`. Each column NAME of `by` comes as an array
    `[rows, length, ...]`, filled with `pad`, beside the int32 NAME_length. Other columns stay as they are.

    by: the columns of sequences: a name or a list. By default, every `Ragged`.
    lengths: pad each batch to the next of these. Each then has one shape, and every batch has a `_mask`.
    max_rows: the most rows in a batch.
    pad: a value, or a dict with a value for some columns.
    """

    max_tokens: int
    _: KW_ONLY
    by: str | Sequence[str] | None = None
    lengths: Sequence[int] | None = None
    max_rows: int | None = None
    pad: Any = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_tokens", whole_number("max_tokens", self.max_tokens, 1, (1 << 31) - 1))
        if self.max_rows is not None:
            _check(self, max_rows=1)
        _check_pad(self)
        if self.by is not None:
            names = _items("by", [self.by] if isinstance(self.by, str) else self.by)
            if not all(isinstance(name, str) for name in names):
                raise ValueError(f"by must be the name of a column, or a list of names, not {shown(self.by)}")
            object.__setattr__(self, "by", tuple(sorted(set(names))))
        if self.lengths is not None:
            sizes = {
                whole_number("each of lengths", n, 1, self.max_tokens)
                for n in _items("lengths", self.lengths)
            }
            object.__setattr__(self, "lengths", tuple(sorted(sizes)))


def _items(name: str, given: Any) -> list[Any]:
    if not (items := list(given) if isinstance(given, Iterable) else []):
        raise ValueError(f"{name} must be None, or a list that is not empty, not {shown(given)}")
    return items


def _check_pad(options: Pack | Bucket) -> None:
    def checked(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, int | float | complex | bytes | str):
            raise ValueError(
                f"pad must be a number, bytes, or a dict of those by column, not {shown(options.pad)}"
            )
        return value

    pad = options.pad
    pad = {name: checked(value) for name, value in pad.items()} if isinstance(pad, Mapping) else checked(pad)
    object.__setattr__(options, "pad", pad)


def cuts_rows(pack: Pack) -> bool:
    """Say whether a row may become several segments."""
    return pack.concatenate or pack.overflow == "split"


@dataclass(frozen=True)
class Shard:
    """This process's share of each epoch: number `rank` of `world_size`.

    `even=True` gives all ranks the same number of records and leaves out the few that
    are over. `False` leaves out none. `None` means true when shuffled and indexed.
    """

    rank: int
    world_size: int
    even: bool | None = None

    def __post_init__(self) -> None:
        _check(self, rank=0, world_size=1)
        whole_number("world_size", self.world_size, 1, MAX_WORLD_SIZE)
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size, but {self.rank} >= {self.world_size}")
        if self.even not in (None, True, False):
            raise ValueError(f"even must be True, False or None, not {shown(self.even)}")

    @classmethod
    def from_env(cls, even: bool | None = None) -> Self:
        """Ask a JAX job, or read the variables of torchrun, Lightning, mpirun or srun, in this order.

        With none, this is the only rank.
        """
        if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
            return cls(jax.process_index(), jax.process_count(), even)
        if not (names := _launcher_variables()):
            return cls(0, 1, even)
        found = {name: os.environ.get(name) or None for name in names}
        try:
            rank, world_size = (int(value or "") for value in found.values())
        except ValueError:
            raise ValueError(f"{' and '.join(names)} must both be integers, but are {found}") from None
        return cls(rank, world_size, even)


_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),  # Open MPI
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),  # MVAPICH
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
)
_LOCAL_SIZES = {
    "WORLD_SIZE": "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_LOCAL_SIZE",
    "PMI_SIZE": "MPI_LOCALNRANKS",
}
_SALLOC_SHELL_STEP = str(0xFFFFFFFA)


def _launcher_variables() -> tuple[str, str] | None:
    """Return the names of the variables that hold this process's rank and the world size.

    The innermost launcher counts: under mpirun in a Slurm job, Slurm's variables describe mpirun's daemons.
    """
    env = {name: value for name, value in os.environ.items() if value}
    if "RANK" not in env and {"NODE_RANK", "LOCAL_RANK", "WORLD_SIZE"} <= env.keys():  # Lightning's launcher
        if env["NODE_RANK"] != "0":
            raise ValueError(
                "Lightning's launcher does not tell a rank on a later node; "
                "pass Shard(trainer.global_rank, trainer.world_size), or use TFRecordLoader"
            )
        return "LOCAL_RANK", "WORLD_SIZE"
    if "RANK" in env or "WORLD_SIZE" in env:
        return "RANK", "WORLD_SIZE"
    for rank, world_size in _MPI_VARIABLES:
        if rank in env and world_size in env:
            return rank, world_size
    if _is_srun_task(env):
        for world_size in ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"):  # A step may be smaller than its job.
            if world_size in env:
                return "SLURM_PROCID", world_size
    for rank in ("PMIX_RANK", *dict(_MPI_VARIABLES)):
        if env.get(rank, "0") != "0":
            raise ValueError(
                f"{rank} is {env[rank]}, but the launcher gives no world size; set RANK and WORLD_SIZE"
            )
    return None


def ranks_on_this_machine() -> int:
    """Return the world size if the launcher says that all ranks run here, and else 1."""
    names = None if os.environ.get("NODE_RANK", "0") != "0" else _launcher_variables()
    size = os.environ.get(names[1], "") if names else ""
    on_one_node = names and names[0] == "SLURM_PROCID" and os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    is_all = on_one_node or (names and os.environ.get(_LOCAL_SIZES.get(names[1], "")) == size)
    return int(size) if is_all and size.isdecimal() else 1


def _is_srun_task(env: Mapping[str, str]) -> bool:
    """An sbatch script and salloc's shell also have SLURM_PROCID=0 and SLURM_NTASKS, but run only once."""
    if "SLURM_PROCID" not in env:
        return False
    if step := env.get("SLURM_STEP_ID") or env.get("SLURM_STEPID"):
        return step != _SALLOC_SHELL_STEP
    # With no job id, the variables were set by hand or passed into a container.
    return "SLURM_STEP_NUM_TASKS" in env or "SLURM_JOB_ID" not in env or env["SLURM_PROCID"] != "0"

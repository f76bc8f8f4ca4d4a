"""The errors that callers can catch, and the logger for what is no error."""

import logging
from collections.abc import Iterable
from typing import Any

from ._shown import visible


def _spell_out(record: logging.LogRecord) -> bool:
    """Keep a file's name from forging a line of the log, or from steering a terminal."""
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = visible(message), ()
    return True


logger = logging.getLogger("aiotfrec")
logger.addFilter(_spell_out)


class TFRecordError(Exception):
    """The base of all of this library's errors."""


class DataLossError(TFRecordError):
    """The bytes at `offset` (counted after decompression) are not a valid record.

    `record` is the number of that record in the file at `path`, counting from 0.
    """

    # The defaults let a framework rebuild the error from its text alone, as DataLoader does.
    def __init__(
        self, problem: str, path: str | None = None, record: int | None = None, offset: int | None = None
    ) -> None:
        super().__init__(problem, path, record, offset)  # Pickle rebuilds the error from these.
        self.problem, self.path, self.record, self.offset = problem, path, record, offset

    def __str__(self) -> str:
        return _located(self.problem, self.path, record=self.record, byte=self.offset)


class DecodeError(TFRecordError):
    """A record's payload is not what the features say.

    `record` counts within the file at `path` or, if that is None, within the records given.
    `feature` is None if the payload as a whole is at fault.
    """

    def __init__(
        self,
        problem: str,
        path: str | None = None,
        record: int | None = None,
        feature: str | None = None,
        offset: int | None = None,
    ) -> None:
        super().__init__(problem, path, record, feature, offset)
        self.problem, self.path, self.record = problem, path, record
        self.feature, self.offset = feature, offset

    def __str__(self) -> str:
        return _located(self.problem, self.path, record=self.record, byte=self.offset, feature=self.feature)


class ImageError(DecodeError):
    """From `decode_images`, whose rows need not be records. `record` is the index on the first axis."""

    def __str__(self) -> str:
        return self.problem


class StorageError(TFRecordError, OSError):
    """The file at `path` could not be read: retries or time ran out, or it changed meanwhile."""

    def __init__(self, problem: str, path: str | None = None, code: int | None = None) -> None:
        super().__init__(problem)
        self.problem, self.path, self.errno = problem, path, code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem, self.path, self.errno), self.__dict__

    def __str__(self) -> str:
        return _located(self.problem, self.path)


class DeletedError(StorageError, FileNotFoundError):
    """A file that was listed is gone. Callers may catch it as either of its bases."""


class OutOfRangeError(TFRecordError):
    """A queue is closed and holds too few items; or a producer has no more to give."""


class QueueClosedError(TFRecordError):
    """An item was put into a closed queue."""


class FileSetError(TFRecordError, ValueError):
    """A folder or a glob is not one whole data set.

    `files` lists what it stands for, in order. Pass that as `files` to read them as they are.
    """

    def __init__(self, problem: str, files: Iterable[str] = ()) -> None:
        super().__init__(problem)  # Not the files, whose URLs may hold a login. Pickle keeps attributes too.
        self.files = list(files)


def _located(problem: str, path: str | None, **fields: object) -> str:
    place = [path] if path else []
    place += [f"{name} {value!r}" for name, value in fields.items() if value is not None]
    return visible(f"{', '.join(place)}: {problem}") if place else problem


def out_of_memory(error: MemoryError, place: str) -> MemoryError:
    """Return the error with `place`, such as a file or a feature, in front of what it says."""
    return MemoryError(_located(str(error) or "out of memory", place))


def missing_extra(purpose: str, package: str, extra: str) -> ImportError:
    """Return the error for an optional dependency that is not installed."""
    return ImportError(f"{purpose} needs {package}: install it, or the extra `aiotfrec[{extra}]`")

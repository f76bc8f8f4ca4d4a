"""Writing to URLs through fsspec, in parts.

fsspec's files commit what they hold when they are closed or collected. So a file is uploaded under a hidden
name, and moved when it is whole. S3 spares the move where the name is known from the start: a multipart
upload stays invisible until it is completed.
"""

import contextlib
import pkgutil
import posixpath
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from .._errors import logger
from .._options import MIB
from .._storage import remote
from .._storage.remote.base import filesystem_class, own_options
from .._storage.urls import check_login, public, scheme_of, split_query
from .interrupts import see_through
from .locks import Claim
from .outputs import Output, Ranges, Step, unfinished_name
from .upload_thread import UploadThread

_PART_BYTES = 16 * MIB  # S3 takes 10,000 parts, so 156 GiB.
_COPY_POLL_SECONDS, _COPY_POLLS = 0.5, 360


class RemoteDestination:
    """The folder of `url`, on any fsspec file system, as a `Destination`. It connects on first use."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        check_login(url)
        if split_query(url)[1]:
            raise ValueError(
                f"{public(url)} cannot be written with a query in its URL; logins go in storage_options"
            )
        scheme = scheme_of(url.rpartition("::")[2])
        if scheme.web:
            raise ValueError(f"{public(url)} cannot be written: its file system is read-only")
        if url.endswith("/"):
            raise ValueError(f"{public(url)} cannot be written: the URL must end in a file's name")
        self._url, self._options = url, dict(options or {})
        self._is_object_store = scheme.flat
        self._thread = UploadThread(self._options)
        self._fs: Any = None
        self._folder = ""
        self._uploads: list[Output] = []
        self._can_undo: bool | None = None
        self.interrupted = threading.Event()

    def create(self, path: str, provisional: bool = False) -> Output:
        fs, in_place = self._connect(), scheme_of(self._url).hidden_uploads and not provisional
        upload = Upload(self._thread, fs, path, self._inner(path), in_place, self._is_object_store)
        self._uploads.append(upload)  # Before it begins, in case Ctrl-C comes right after.
        upload.begin()
        return upload

    def write_small(self, path: str, data: bytes) -> None:
        fs = self._connect()
        self._thread.call(path, lambda: fs.pipe_file(self._inner(path), data))

    def exists(self, path: str) -> bool:
        fs = self._connect()
        with contextlib.suppress(FileNotFoundError):  # Not `fs.exists`, to which any error means no.
            self._thread.call(path, lambda: _uncached(fs).info(self._inner(path)))
            return True
        return False

    def remove(self, path: str) -> None:
        fs = self._connect()
        self._thread.call(path, lambda: fs.rm_file(self._inner(path)))

    def lock(self, prefix: str) -> Claim:
        return Claim(self, prefix, lambda: RemoteDestination(self._url, self._options))

    def can_undo(self) -> bool:
        if self._can_undo is None:
            is_allowed = True
            try:
                # A store checks the login before it looks for the file.
                self.remove(posixpath.join(posixpath.dirname(self._url), unfinished_name("probe")))
            except OSError as error:
                is_allowed = not isinstance(error, PermissionError)
            self._can_undo = is_allowed
        return self._can_undo

    def back_up(self, path: str, backup: str, keep: bool) -> None:
        fs, source, target = self._connect(), self._inner(path), self._inner(backup)
        size = self._thread.call(path, lambda: _uncached(fs).size(source))

        def back_up() -> None:
            if self._is_object_store or not (keep and _try_copy(fs, source, target)):
                _copy_or_move(fs, self._is_object_store, source, target, size)

        self._thread.call(path, back_up, size)

    def clean_up(self, steps: Iterable[Step], count: int) -> bool:
        fs = self._connect()

        def take_steps() -> None:
            for path, backup in steps:
                with contextlib.suppress(FileNotFoundError):
                    source = self._inner(backup or path)
                    size = _uncached(fs).info(source)["size"]  # Clients differ on deleting a missing file.
                    if backup:
                        _copy_or_move(fs, self._is_object_store, source, self._inner(path), size)
                    if self._is_object_store or not backup:
                        fs.rm_file(source)

        return self._thread.clean_up(take_steps, count)

    def locate(self, path: str) -> str:
        return path

    def make_folder(self) -> None:
        fs = self._connect()
        if not self._is_object_store:
            self._thread.call(self._url, lambda: fs.makedirs(self._folder, exist_ok=True))

    def names(self) -> list[str]:
        fs = self._connect()
        with contextlib.suppress(FileNotFoundError):
            paths = self._thread.call(self._url, lambda: _uncached(fs).ls(self._folder, detail=False))
            return [posixpath.basename(path) for path in paths]
        return []

    def temporary_folder(self) -> str:
        return tempfile.gettempdir()

    def interrupt(self) -> None:
        self.interrupted.set()
        self._thread.interrupt()

    def close(self) -> None:
        see_through(self._discard)

    def _discard(self) -> None:
        for upload in self._uploads:
            upload.discard()
        self._thread.close()

    def _connect(self) -> Any:
        if self._fs is None:
            filesystem_class(self._url)
            import fsspec

            options = self._options
            if scheme_of(self._url).keys:
                backend = pkgutil.resolve_name(f"{remote.__name__}.{scheme_of(self._url).backend}")
                options = backend.for_writing(own_options(self._url, options))
            fs, path = self._thread.call(self._url, lambda: fsspec.core.url_to_fs(self._url, **options))
            self._folder, name = posixpath.split(path)
            if name != posixpath.basename(self._url) or (self._is_object_store and not self._folder):
                raise ValueError(f"{public(self._url)} cannot be written: the URL must end in a file's name")
            self._fs = fs
        return self._fs

    def _inner(self, url: str) -> str:
        return posixpath.join(self._folder, posixpath.basename(url))


class Upload:
    """An `Output` that sends one part while the next is collected.

    `path` is the file system's name for `url`. If `in_place`, the upload is made under that name, and
    publishing completes it. Otherwise publishing moves it there, `by_copy` or by renaming.
    """

    def __init__(
        self, thread: UploadThread, fs: Any, url: str, path: str, in_place: bool, by_copy: bool
    ) -> None:
        self._thread, self._fs, self._url, self._by_copy = thread, fs, url, by_copy
        self._path, self._has_ended = path, False
        self._folder, name = posixpath.split(path)
        self._part, self._size = bytearray(), 0
        self._sending: Future[Any] | None = None
        # Only the upload thread uses these two.
        self._hidden = None if in_place else posixpath.join(self._folder, unfinished_name(name))
        self._file: Any = None

    def begin(self) -> None:
        self._thread.call(self._url, lambda: self._open(self._hidden or self._path))

    def write(self, data: bytes | bytearray) -> None:
        self._part += data
        self._size += len(data)
        if len(self._part) >= _PART_BYTES:
            self._send_part()

    def finish(self) -> None:
        self._send_part()
        self._wait_for_part()
        self._thread.call(self._url, self._close, self._size)

    def rename(self, path: str) -> None:
        self._url = path

    def publish(self, sample: Ranges = ()) -> list[bytes]:
        url = self._url
        target = posixpath.join(self._folder, posixpath.basename(url))
        self._thread.call(url, lambda: self._commit(target), self._size)
        self._has_ended = True
        return self._thread.call(
            url, lambda: [self._fs.cat_file(target, start=start, end=start + size) for start, size in sample]
        )

    def discard(self) -> None:
        self._part = bytearray()
        if not self._has_ended:
            self._thread.clean_up(self._abort)
        self._has_ended = True

    def abandon(self) -> None:
        self.discard()

    def _send_part(self) -> None:
        self._wait_for_part()
        part, self._part = self._part, bytearray()
        self._sending = self._thread.start(lambda: self._file.write(part))

    def _wait_for_part(self) -> None:
        if self._sending:
            self._thread.result(self._url, self._sending)
            self._sending = None

    def _open(self, path: str) -> None:
        self._file = self._fs.open(path, "wb", block_size=_PART_BYTES, autocommit=True)
        if not self._hidden:
            # Not as an argument, which would also add the file to the shared client's transaction.
            self._file.autocommit = False

    def _close(self) -> None:
        self._file.close()
        if self._hidden:
            self._file = None  # It may still hold its last part.

    def _commit(self, target: str) -> None:
        if not self._hidden:
            self._file.commit()
            self._file = None
            return
        _copy_or_move(self._fs, self._by_copy, self._hidden, target, self._size)
        if self._by_copy:
            try:
                self._fs.rm_file(self._hidden)
            except Exception:  # The file is whole under its name, so the write has not failed.
                hidden = posixpath.basename(self._hidden)
                logger.warning(
                    "a copy of %s could not be deleted, and remains as %s", public(self._url), hidden
                )
        self._hidden = None

    def _abort(self) -> None:
        from fsspec.spec import AbstractBufferedFile

        file, self._file = self._file, None
        with contextlib.suppress(Exception):
            if isinstance(file, AbstractBufferedFile):
                file.closed = True  # Or collecting it would upload the rest.
                file.discard()
            elif file is not None:
                file.close()
        if self._hidden:
            self._fs.rm_file(self._hidden)


def _copy_or_move(fs: Any, by_copy: bool, source: str, target: str, size: int) -> None:
    if not by_copy:
        fs.mv(source, target)
        return
    fs.cp_file(source, target)
    # Azure may answer before a copy is done, and deleting its source would then fail it.
    for _ in range(_COPY_POLLS):
        if _uncached(fs).size(target) == size:
            return
        time.sleep(_COPY_POLL_SECONDS)
    raise TimeoutError(f"the copy did not reach its {size} bytes")


def _try_copy(fs: Any, source: str, target: str) -> bool:
    """Copy a file, or leave no part of it. Not every file system can."""
    try:
        fs.cp_file(source, target)
    except Exception as error:
        with contextlib.suppress(Exception):
            fs.rm_file(target)
        if not isinstance(error, NotImplementedError):
            raise
        return False
    return True


def _uncached(fs: Any) -> Any:
    fs.invalidate_cache()
    return fs

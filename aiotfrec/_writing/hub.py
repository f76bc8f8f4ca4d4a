"""Writing to a repository on the Hugging Face Hub, which allows only so many commits an hour.

Content is uploaded as each file is finished, and stays invisible until a commit names it. One commit can
replace a whole set, so there are no hidden files, backups or claims.
"""

import contextlib
import errno
import os
import posixpath
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from .._errors import StorageError
from .._format.framing.index import sample_ranges
from .._storage.urls import public
from .outputs import Output, Ranges, errors_name
from .upload import RemoteDestination

Replaced = Callable[[list[str]], list[str]]  # from a folder's names to the paths that must go


class HubDestination(RemoteDestination):
    """A folder of a repository. Each change is a commit, unless it is made within `one_commit`."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        super().__init__(url, options)
        self._changes: dict[str, Any] | None = None  # by name: what to add, or None to delete the file

    def create(self, path: str, provisional: bool = False) -> Output:
        _ = self._place  # A missing repository should show before the work is done.
        self._uploads.append(upload := _HubUpload(self, path))
        return upload

    def write_small(self, path: str, data: bytes) -> None:
        self.change(path, self._addition(path, data))

    def remove(self, path: str) -> None:
        self.change(path, None)

    def names(self) -> list[str]:
        self._connect()
        return self._thread.retried(self._url, self._names)

    def upload(self, path: str, source: str, size: int) -> Any:
        """Send a local file, and return what a commit needs. A small one is only sent with that commit."""
        api, repository, _ = self._place

        def upload() -> Any:
            # Under a new name, or the client would skip a file that is the same now, but not at the commit.
            addition = self._addition(f"{os.urandom(6).hex()}-{posixpath.basename(path)}", source)
            api.preupload_lfs_files(additions=[addition], **repository)
            return addition

        return self._thread.retried(path, upload, size)

    def change(self, path: str, addition: Any) -> None:
        with self.one_commit() as changes:
            changes[posixpath.basename(path)] = addition

    @contextlib.contextmanager
    def one_commit(self, replaced: Replaced | None = None) -> Iterator[dict[str, Any]]:
        """Collect changes, and make all or none of them. An inner block is a part of the outer one."""
        if self._changes is not None:
            yield self._changes
            return
        changes: dict[str, Any] = {}
        self._changes = changes
        try:
            yield changes
        finally:
            self._changes = None
        _ = self._place
        self._thread.retried(self._url, lambda: self._commit(changes, replaced))
        added = {name for name, addition in changes.items() if addition}
        if ignored := added.difference(self.names()):
            problem = f"the commit left out {min(ignored)}; see the repository's .gitignore"
            raise StorageError(problem, public(self._url), errno.EPERM)

    @cached_property
    def _place(self) -> tuple[Any, dict[str, str], str]:
        """The client, the arguments that name the branch, and the folder's path there."""
        fs = self._connect()
        from huggingface_hub import HfApi

        at = self._thread.retried(self._url, lambda: fs.resolve_path(self._folder))
        repository = {"repo_id": at.repo_id, "repo_type": at.repo_type, "revision": at.revision}
        return HfApi(fs.endpoint, token=fs.token), repository, at.path_in_repo

    def _in_repository(self, path: str) -> str:
        return posixpath.join(self._place[2], posixpath.basename(path))

    def _addition(self, path: str, content: str | bytes) -> Any:
        name = self._in_repository(path)
        from huggingface_hub import CommitOperationAdd

        return CommitOperationAdd(name, content)

    def _names(self) -> list[str]:
        self._fs.invalidate_cache(self._folder)
        with contextlib.suppress(FileNotFoundError):
            return [
                posixpath.basename(path) for path in self._fs.ls(self._folder, detail=False, refresh=True)
            ]
        return []

    def _commit(self, changes: dict[str, Any], replaced: Replaced | None) -> None:
        """What a set replaces depends on the listing, so the Hub must refuse it if that has changed since."""
        from huggingface_hub import CommitOperationDelete

        api, repository, _ = self._place
        parent = api.repo_info(**repository).sha if replaced else None
        names = self._names()
        gone = dict.fromkeys(map(posixpath.basename, replaced(names) if replaced else ()))
        operations = []
        for name, addition in (gone | changes).items():
            if addition:
                addition.path_in_repo = self._in_repository(name)
                operations.append(addition)
            elif name in names:
                operations.append(CommitOperationDelete(self._in_repository(name)))
        if operations:
            message = f"Write {posixpath.basename(self._url)}"
            api.create_commit(
                operations=operations, commit_message=message, parent_commit=parent, **repository
            )


class _HubUpload:
    """An `Output` that waits in a temporary file, since the Hub wants a file's hash before its content."""

    def __init__(self, destination: HubDestination, path: str) -> None:
        self._destination, self._path = destination, path
        self._file = tempfile.NamedTemporaryFile(prefix="aiotfrec-", delete=False)  # noqa: SIM115
        self._delete = weakref.finalize(self, _delete, self._file, os.getpid())
        self._sample: dict[tuple[int, int], bytes] = {}
        self._addition: Any = None

    def write(self, data: bytes | bytearray) -> None:
        with errors_name(self._file.name):
            self._file.write(data)

    def finish(self) -> None:
        with errors_name(self._file.name), self._file as file:
            size = file.tell()
            for start, length in sample_ranges(size):
                file.seek(start)
                self._sample[start, length] = file.read(length)
        self._addition = self._destination.upload(self._path, self._file.name, size)
        if not self._addition.path_or_fileobj:  # The Hub has the content.
            self._delete()

    def rename(self, path: str) -> None:
        self._path = path

    def publish(self, sample: Ranges = ()) -> list[bytes]:
        self._destination.change(self._path, self._addition)
        return [self._sample[start, length] for start, length in sample]

    def discard(self) -> None:
        self._delete()

    def abandon(self) -> None:
        self.discard()


def _delete(file: Any, pid: int) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(OSError), contextlib.closing(file):
            os.remove(file.name)

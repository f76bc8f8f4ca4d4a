"""Copies on the disk, of files whose server knows no ranges."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial

from .._errors import logger
from .._tasks.threads import DaemonPool
from .attempts import Attempts
from .files import File
from .http import UNKNOWN_SIZE, HTTPBackend
from .local import LocalBackend


class Copies:
    def __init__(
        self, local: LocalBackend, attempts: Attempts, blocking: Callable[..., Awaitable[None]]
    ) -> None:
        self._local, self._attempts, self._blocking = local, attempts, blocking
        self._copies: dict[File, File] = {}
        self._copying: dict[File, asyncio.Lock] = {}
        self._folder: str | None = None

    def source(self, file: File) -> File:
        """Return what to read: the file's copy, if it has one."""
        return self._copies.get(file, file)

    async def make(self, file: File) -> None:
        """Download a file, unless that is done."""
        async with self._copying.setdefault(file, asyncio.Lock()):
            if file in self._copies:
                return
            if not self._folder:
                self._folder = tempfile.mkdtemp(prefix="aiotfrec-")
                logger.info("%s: the server ignores Range, so its files are copied to the disk", file.path)
            target = os.path.join(self._folder, str(id(file)))
            await self._attempts.until_done(file.address, partial(self._download, file, target), timed=False)
            copy = (await self._local.stat([target]))[0][0]
            assert copy
            file.size = copy.size if file.size == UNKNOWN_SIZE else file.size
            self._copies[file] = copy

    def remove(self, threads: DaemonPool) -> None:
        if self._folder:
            threads.post(shutil.rmtree, self._folder, True)

    async def _download(self, file: File, target: str) -> None:
        assert isinstance(file.backend, HTTPBackend)
        await self._blocking(_write, target, "wb", b"")
        async with contextlib.aclosing(file.backend.download(file)) as pieces:
            async for piece in pieces:
                await self._blocking(_write, target, "ab", piece)


def _write(path: str, mode: str, data: bytes) -> None:
    with open(path, mode) as file:
        file.write(data)

"""Copies on the local disk, of files whose server ignores `Range`."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from functools import partial

import aiofiles

from ..._errors import logger
from ..._tasks.threads import DaemonPool
from ..files import File
from ..local.backend import LocalBackend
from ..retry import RetryPolicy
from .web import WebBackend


class DownloadCache:
    """Downloads each such file once, into a temporary folder that lasts as long as the job."""

    def __init__(self, local: LocalBackend, retry: RetryPolicy, threads: DaemonPool) -> None:
        self._local, self._retry, self._threads = local, retry, threads
        self._copies: dict[str, File] = {}  # by address
        self._locks: dict[str, asyncio.Lock] = {}
        self._folder: str | None = None

    def source(self, file: File) -> File:
        """Return what to read: the file's copy, if it has one."""
        return self._copies.get(file.address, file)

    async def fetch(self, file: File) -> File:
        """Download a file, unless that is done, and return the copy."""
        async with self._locks.setdefault(file.address, asyncio.Lock()):
            if file.address not in self._copies:
                if not self._folder:
                    self._folder = tempfile.mkdtemp(prefix="aiotfrec-")
                    logger.info("%s: the server ignores Range, so files are copied to the disk", file.path)
                target = os.path.join(self._folder, os.urandom(8).hex())
                await self._retry.until_done(file.address, partial(self._download, file, target), timed=False)
                copy = (await self._local.stat([target]))[0][0]
                assert copy
                self._copies[file.address] = copy
        return self._copies[file.address]

    def remove(self) -> None:
        if self._folder:
            self._threads.post(shutil.rmtree, self._folder, True)

    async def _download(self, file: File, target: str) -> None:
        assert isinstance(file.backend, WebBackend)
        async with (
            aiofiles.open(target, "wb", executor=self._threads) as copy,  # type: ignore[call-overload]
            contextlib.aclosing(file.backend.download(file)) as pieces,
        ):
            async for piece in pieces:
                await copy.write(piece)

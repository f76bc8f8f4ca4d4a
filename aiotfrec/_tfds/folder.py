"""Finding the folder of a TensorFlow Datasets name, such as "c4/en:3.*.*", and reading its small files."""

import contextlib
import errno
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from .._listing.find import as_patterns
from .._paths import PathLike
from .._storage.storage import Storage
from .._storage.urls import public
from .layout import Json

INFO, FEATURES = "dataset_info.json", "features.json"

_MAX_DEPTH = 128  # of JSON
_NAME = re.compile(r"(?P<name>\w[\w-]*)(/(?P<config>[\w+.-]+))?(:(?P<version>[^/]*))?")
_VERSION = re.compile(r"\d+\.\d+\.\d+")  # TFDS adds "incomplete" to a folder's name until it is done.
_WANTED_VERSION = re.compile(r"(\d+|\*)(\.(\d+|\*)){2}")


async def find_folder(storage: Storage, given: str, data_dir: PathLike | None) -> str:
    """Return `given` if it is a folder, or else the folder that it names under the data directory."""
    if not (match := _NAME.fullmatch(given)):
        return given
    (found,) = await storage.stat([given])
    # A data set's source code is often in a folder of its name, which must not hide an explicit data_dir.
    if found and found.is_folder and (not data_dir or await _is_prepared(storage, given)):
        return given
    name, config, version = match["name"], match["config"], match["version"]
    if version is not None and not _WANTED_VERSION.fullmatch(version):
        raise ValueError(f"{given!r} is no folder, and its version is not written as 1.2.0 or 1.*.*")
    root = as_patterns(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")[0]
    parent = os.path.join(root, name)
    if config and version is None and _VERSION.fullmatch(config):
        if await _is_prepared(storage, folder := os.path.join(parent, config)):
            return folder
    elif not config:
        if version and await _is_prepared(storage, folder := os.path.join(parent, version)):
            return folder
        config = (await read_json(storage, parent, ".config/metadata.json") or {}).get("default_config_name")
    return await _latest(storage, os.path.join(parent, str(config)) if config else parent, version, given)


async def _latest(storage: Storage, parent: str, wanted: str | None, given: str) -> str:
    # An exact version needs no listing, which a web server may not offer.
    if wanted and "*" not in wanted and await _is_prepared(storage, folder := os.path.join(parent, wanted)):
        return folder
    names = await _names_in(storage, parent)
    pattern = (wanted or "*.*.*").split(".")
    for version in sorted(filter(_VERSION.fullmatch, names), key=_numbers, reverse=True):
        fits = all(part in ("*", number) for part, number in zip(pattern, version.split("."), strict=True))
        if fits and await _is_prepared(storage, folder := os.path.join(parent, version)):
            return folder
    hint = (
        f"write name[/config][:version] to choose from {', '.join(names)}"
        if names
        else "give data_dir, or set TFDS_DATA_DIR"
    )
    problem = f"{given!r} is no folder, and no version with a {INFO} fits it in the data directory; {hint}"
    raise FileNotFoundError(errno.ENOENT, problem, public(parent))


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


async def _names_in(storage: Storage, folder: str) -> list[str]:
    try:
        entries = await storage.entries(folder)
    except FileNotFoundError:
        return []
    return sorted({entry.name for entry in entries if not entry.name.startswith(".")})


async def _is_prepared(storage: Storage, folder: str) -> bool:
    return await storage.stat([os.path.join(folder, INFO)]) != [None]


async def read_text(storage: Storage, folder: str, name: str) -> str | None:
    """Return None if there is no such file."""
    (file,) = await storage.stat([os.path.join(folder, name)])
    if file is None:
        return None
    data = await storage.read_range(file, 0, file.size)
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file.path} is not UTF-8 text: {error}") from None


async def read_json(storage: Storage, folder: str, name: str) -> Json | None:
    """Return None if there is no such file."""
    if (text := await read_text(storage, folder, name)) is None:
        return None
    try:
        level: list[Any] = [content := dict(json.loads(text))]
        for _ in range(_MAX_DEPTH):  # Whatever is deeper could not be pickled, or walked.
            nested = (item.values() if isinstance(item, dict) else item for item in level)
            if not (level := [item for items in nested for item in items if isinstance(item, dict | list)]):
                return content
        raise RecursionError
    except (ValueError, TypeError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(f"{public(os.path.join(folder, name))} is not a JSON object: {problem}") from None


@contextlib.contextmanager
def interpreting(folder: str, name: str) -> Iterator[None]:
    """Name the file in whatever goes wrong with what it says."""
    path = public(os.path.join(folder, name))
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{path} is not as TFDS writes it: {error!r:.200}") from None

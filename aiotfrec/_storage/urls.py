"""What is known of each URL scheme, and taking URLs apart."""

import re
from typing import NamedTuple
from urllib.parse import unquote


class Scheme(NamedTuple):
    """How URLs of one kind are read, spelt and written. The defaults suit any fsspec file system."""

    backend: str = "any_fsspec:FsspecBackend"  # its module in `remote`, and its class
    needs: tuple[str, str] | None = None  # the packages to install, and our extra that has them
    serial: bool = False  # It has one file position or one connection, so requests take turns.
    web: bool = False  # A host comes before the path, and any "?" starts a query. It is read-only.
    keys: bool = False  # Paths are an object store's keys, which may hold "::" and "?".
    container_as_user: bool = False  # What stands before "@" is no login.
    flat: bool = False  # `makedirs` would create a bucket, and `mv` takes names for globs.
    hidden_uploads: bool = False  # An upload in parts stays invisible until it is completed.


_S3 = Scheme("s3:S3Backend", ("s3fs and aiohttp", "remote"), keys=True, flat=True, hidden_uploads=True)
_AZURE = Scheme("azure:AzureBackend", ("adlfs", "azure"), keys=True, flat=True, container_as_user=True)
# By how a URL starts; the first match counts.
SCHEMES: dict[tuple[str, ...], Scheme] = {
    ("http://", "https://"): Scheme("http:HTTPBackend", ("s3fs and aiohttp", "remote"), web=True),
    ("s3://", "s3a://"): _S3,
    ("gs://", "gcs://"): Scheme("gcs:GCSBackend", ("gcsfs", "gcs"), keys=True, flat=True),
    ("az://", "abfs://", "abfss://"): _AZURE,
    ("hf://buckets/",): Scheme(needs=("huggingface_hub", "hf"), keys=True, flat=True),
    ("hf://",): Scheme("hub:HubBackend", ("huggingface_hub", "hf"), keys=True, flat=True),
    ("memory://",): Scheme(flat=True),
    ("tar:", "libarchive:", "ftp:"): Scheme(serial=True),
}
_ANY_OTHER = Scheme()

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+::)*[a-zA-Z][a-zA-Z0-9+.-]+://")
_LOGIN = re.compile(r"(?<!\w)(\w*://)[^/]*@")
_FILE_URL = re.compile(r"^(file|local)://((?i:localhost)(?=/))?")


def scheme_of(url: str) -> Scheme:
    """Return the row for a URL. For a chain of file systems, it is that of the first link."""
    return next((scheme for starts, scheme in SCHEMES.items() if url.startswith(starts)), _ANY_OTHER)


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def local_path(path: str) -> str | None:
    """Return the path that a path or a file:// URL stands for, and None for any other URL."""
    plain = _FILE_URL.sub("", path)
    return None if is_url(plain) else unquote(plain) if path.startswith("file://") else plain


def split_query(path: str) -> tuple[str, str]:
    """Split off a URL's query. Outside HTTP a question mark may also be a wildcard."""
    if "?" not in path or not is_url(path):
        return path, ""
    is_web = any(scheme_of(link).web for link in path.split("::"))
    match = re.search(r"\?" if is_web else r"\?(?=[^/?]*=)", path)
    return (path[: match.start()], path[match.start() :]) if match else (path, "")


def split_url(url: str) -> tuple[str, str, str]:
    """Return what comes before the path, the path, and the query or the rest of the chain after it.

    The path is that of the first link that has one. It starts with the bucket, but after a host.
    """
    protocols, _, rest = url.partition("://")
    start_of_link = f"{protocols.rpartition('::')[2]}://"
    scheme = scheme_of(start_of_link)
    # These hold no other file system, so "::" is a part of their names.
    link = rest if scheme.web or scheme.keys else rest.partition("::")[0]
    path = split_query(start_of_link + link)[0].partition("://")[2]
    host, slash, _ = path.partition("/")
    start = len(host + slash) if scheme.web or (slash and "@" in host) else 0
    return f"{protocols}://{path[:start]}", path[start:], rest[len(path) :]


def child_url(folder: str, name: str) -> str:
    """Add a name to a folder's path. In an object store, what looks like a query is the folder's name."""
    head, path, tail = ("", folder, "") if scheme_of(folder).keys else split_url(folder)
    base = head + path
    return f"{base}{'' if base.endswith('/') else '/'}{name}{tail}"


def public(path: str) -> str:
    """Return a path without the credentials and the query that a URL can hold."""
    if not is_url(path):
        return path
    return _LOGIN.sub(lambda at: at[0] if scheme_of(at[1]).container_as_user else at[1], split_query(path)[0])

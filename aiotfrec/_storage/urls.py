"""What is known of each URL scheme, and taking URLs apart."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from .._shown import redacted, visible


class Scheme(NamedTuple):
    """How URLs of one kind are read, spelt and written. The defaults suit any fsspec file system."""

    backend: str = "any_fsspec:FsspecBackend"  # its module in `remote`, and its class
    needs: tuple[str, str] | None = None  # the packages to install, and our extra that has them
    serial: bool = False  # It has one file position or one connection, so requests take turns.
    web: bool = False  # A host comes before the path, and any "?" starts a query. It is read-only.
    keys: bool = False  # Paths are an object store's keys, which may hold "::" and "?".
    container_as_user: bool = False  # What stands before "@" is no login.
    hostless: bool = False  # A path follows the protocol at once, so there is no login.
    flat: bool = False  # `makedirs` would create a bucket, and `mv` takes names for globs.
    hidden_uploads: bool = False  # An upload in parts stays invisible until it is completed.
    commits: bool = False  # Files change by commits, which are rationed.


_S3 = Scheme("s3:S3Backend", ("s3fs and aiohttp", "remote"), keys=True, flat=True, hidden_uploads=True)
_AZURE = Scheme("azure:AzureBackend", ("adlfs", "azure"), keys=True, flat=True, container_as_user=True)
# By how a URL starts; the first match counts.
SCHEMES: dict[tuple[str, ...], Scheme] = {
    ("http://", "https://"): Scheme("http:HTTPBackend", ("s3fs and aiohttp", "remote"), web=True),
    ("s3://", "s3a://"): _S3,
    ("gs://", "gcs://"): Scheme("gcs:GCSBackend", ("gcsfs", "gcs"), keys=True, flat=True),
    ("az://", "abfs://", "abfss://"): _AZURE,
    ("hf://buckets/",): Scheme(needs=("huggingface_hub", "hf"), keys=True, flat=True),
    ("hf://",): Scheme("hub:HubBackend", ("huggingface_hub", "hf"), keys=True, flat=True, commits=True),
    ("memory://",): Scheme(hostless=True, flat=True),
    ("tar:", "libarchive:"): Scheme(serial=True, hostless=True),
    ("zip:", "dir:", "file:", "local:"): Scheme(hostless=True),
    ("ftp:",): Scheme(serial=True),
}
_ANY_OTHER = Scheme()

_URL = re.compile(r"(?:[a-zA-Z][a-zA-Z0-9+.-]+::)*[a-zA-Z][a-zA-Z0-9+.-]+://")
_LOGIN = re.compile(r"(?<!\w)(\w*://)[^/]*@")
_NEXT_LINK = re.compile(rf"(::)(?={_URL.pattern})")
# What is surely a host, and no user: an address, or a name with a domain.
_HOST = re.compile(r"(\[[\w:.%]+\]|localhost|\d+(\.\d+){3}|([\w-]+\.)+[a-zA-Z]+)(:\d+)?(?=[/?#]|$)")
_NAME_AND_PORT = re.compile(r"[^:/?#]*:\d+(?=[/?#]|$)")
_QUERY = re.compile(r"\?[^/?@]*=")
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
    check_login(url)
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


def found_path(path: str) -> str:
    """Return the `File.path` of what exists at `path`: a URL that works, without its login and its query."""
    if not is_url(path):
        return path
    return _LOGIN.sub(lambda at: at[0] if scheme_of(at[1]).container_as_user else at[1], split_query(path)[0])


def public(path: str) -> str:
    """Return any path or URL for a message, without all that may be meant as a login or a query."""
    if not is_url(path):
        return redacted(path)
    links = []
    for link in _NEXT_LINK.split(path):
        start, login, rest = _split_login(link)
        if "?" in login:  # Then the rest may be the end of a query.
            rest = rest.partition("&")[0]
        # A login with a slash may have been a host and some folders, so its place is marked.
        links.append(f"{start}{'.../' * ('/' in login)}{rest}")
    return found_path("".join(links))


def logins(url: str) -> list[str]:
    """Return what may be meant as a login, in each link that has one."""
    return [login for link in _NEXT_LINK.split(url) if (login := _split_login(link)[1])]


def check_login(url: str) -> None:
    """Refuse a login that no client could read. Parts of it would be taken for a host, a bucket or a glob."""
    for login in logins(url):
        authority, *rest = re.split(r"[/?#]", login)
        may_be_a_path = "@" in authority or "::" in authority or _NAME_AND_PORT.match(authority)
        if rest and ":" in authority and (scheme_of(url).keys or not may_be_a_path):
            raise ValueError(
                f"the login of {visible(public(url))} holds /, ? or #; percent-encode those, or give the "
                "login in storage_options"
            )


def _split_login(link: str) -> tuple[str, str, str]:
    """Return the protocols, the most that may be a login, with its "@", and the rest.

    By the standard a login ends before the first "/", "?" or "#". But people paste passwords that hold those.
    """
    protocols, slashes, rest = link.partition("://")
    scheme = scheme_of(f"{protocols.rpartition('::')[2]}://")
    first = rest.partition("/")[0]
    if scheme.hostless or rest.startswith("arn:") or _HOST.match(rest):
        end = 0
    elif ":" not in first:  # a token, or Azure's container
        end = 0 if scheme.container_as_user else _QUERY.split(first)[0].rfind("@") + 1
    else:
        # The last "@" that a host and a path follow; or a later one before the query, but not `train@64`'s.
        end = _end_of(r".*@(?=[\w.:\[\]%-]+/)", rest)
        path = _QUERY.split(rest[end:])[0] if end else rest
        end += _end_of(r".*@(?!\d+(\.[a-z.]+)?$)", path)
        if "@" not in first and _NAME_AND_PORT.match(rest) and not _HOST.match(rest, end):
            end = 0  # That is a port, rather than a password's first digits.
    return protocols + slashes, rest[:end], rest[end:]


def _end_of(pattern: str, text: str) -> int:
    return found.end() if (found := re.match(pattern, text, re.S)) else 0

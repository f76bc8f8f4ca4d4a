"""Taking URLs apart."""

import re

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+::)*[a-zA-Z][a-zA-Z0-9+.-]+://")
_STORE = re.compile(r"(s3a?|gs|gcs|az|abfss?|hf)://")
# In an Azure URL, what looks like a user is the container.
_LOGIN = re.compile(r"(?<!\baz)(?<!\babfs)(?<!\babfss)://[^/]*@")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def split_query(path: str) -> tuple[str, str]:
    """Split off a URL's query. Outside HTTP a question mark may also be a wildcard."""
    match = re.search(r"\?" if re.search(r"(^|::)https?://", path) else r"\?(?=[^/?]*=)", path)
    return (path[: match.start()], path[match.start() :]) if match and is_url(path) else (path, "")


def split_url(url: str) -> tuple[str, str, str]:
    """Return what comes before the path, the path, and the query or the rest of the chain after it.

    The path is that of the first link that has one. It starts with the bucket, but after a host.
    """
    scheme, _, rest = url.partition("://")
    protocol = scheme.rpartition("::")[2]
    is_web = protocol in ("http", "https")
    # These hold no other file system, so "::" is a part of their names.
    link = rest if is_web or _STORE.match(f"{protocol}://") else rest.partition("::")[0]
    path = split_query(f"{protocol}://{link}")[0].partition("://")[2]
    host, slash, _ = path.partition("/")
    start = len(host + slash) if is_web or (slash and "@" in host) else 0
    return f"{scheme}://{path[:start]}", path[start:], rest[len(path) :]


def child_url(folder: str, name: str) -> str:
    """Add a name to a folder's path. In an object store, what looks like a query is the folder's name."""
    head, path, tail = ("", folder, "") if _STORE.match(folder) else split_url(folder)
    base = head + path
    return f"{base}{'' if base.endswith('/') else '/'}{name}{tail}"


def public(path: str) -> str:
    """Return a path without the credentials and the query that a URL can hold."""
    return _LOGIN.sub("://", split_query(path)[0]) if is_url(path) else path

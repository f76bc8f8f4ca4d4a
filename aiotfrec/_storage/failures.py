"""Which storage errors are transient, and how to report the others without giving away secrets."""

import errno
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .._errors import StorageError
from .files import ChangedError, public

_TRANSIENT_ERRNOS = {
    getattr(errno, name, errno.EIO)
    for name in (
        *("EIO", "EREMOTEIO", "ESTALE", "EAGAIN", "EINTR", "EBUSY", "ETIMEDOUT", "ENOTCONN", "ECOMM"),
        *("ENETDOWN", "ENETRESET", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH", "ENOBUFS", "EMFILE", "ENFILE"),
    )
}
# Base classes in aiohttp, botocore, fsspec, requests and gcsfs. By name, so that none is imported.
_TRANSIENT_TYPES = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "HTTPClientError"),
    *("IncompleteReadError", "FSTimeoutError", "ChunkedEncodingError", "ChecksumError"),
}
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|credential|cookie|sas|sig|connection_string", re.I)


class HTTPStatusError(Exception):
    """A server answered with an error status."""

    def __init__(self, status: int, reason: str | None) -> None:
        super().__init__(f"HTTP {status} {reason or ''}".strip())
        self.status = status


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    # Libraries wrap what happened: s3fs, for one, turns every unknown status into EIO.
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    for link in _chain(error):
        response = getattr(link, "response", None)
        metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        for status in (
            getattr(link, "status", None),
            getattr(link, "code", None) if type(link).__name__ == "HttpError" else None,  # gcsfs
            metadata.get("HTTPStatusCode"),
        ):
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


def is_transient(error: BaseException) -> bool:
    if status := _status(error):
        return status in (408, 429) or (status >= 500 and status != 501)
    names = {kind.__name__ for link in _chain(error) for kind in type(link).__mro__}
    if "CertificateError" in names or "SSLCertVerificationError" in names:
        return False
    return bool(names & _TRANSIENT_TYPES) or getattr(error, "errno", None) in _TRANSIENT_ERRNOS


def is_missing(error: BaseException) -> bool:
    return _status(error) in (404, 410) or (isinstance(error, FileNotFoundError) and not is_transient(error))


def final_error(error: Exception, path: str, attempts: int, secrets: list[str]) -> OSError:
    """Return the error for the caller. It must not be chained to `error`, which can hold secrets."""
    shown, text, status = public(path), describe(error, path, secrets), _status(error)
    if isinstance(error, ChangedError) or status in (412, 416):
        return StorageError(f"the file changed while it was being read: {text}", shown, errno.ESTALE)
    if is_missing(error):
        return FileNotFoundError(errno.ENOENT, "No such file", shown)
    if status in (401, 403) or isinstance(error, PermissionError):
        return PermissionError(errno.EACCES, f"Access denied ({text})", shown)
    tried = f" (gave up after {attempts} attempts)" if attempts > 1 else ""
    code = errno.ETIMEDOUT if isinstance(error, TimeoutError) else getattr(error, "errno", None)
    return StorageError(f"{text}{tried}", shown, code)


def describe(error: Exception, path: str, secrets: list[str]) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    text = re.sub(r"[\w+.-]+://[^\s'\"]+", lambda url: public(url[0]).partition("?")[0], text)
    # What a URL holds beyond its public part: a user, a password and the values of its query.
    hidden = [part for part in re.split(r"[/:@?&]", path) if part not in public(path)]
    for secret in sorted(
        [*secrets, *hidden, *(part.partition("=")[2] for part in hidden)], key=len, reverse=True
    ):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return text


def secrets_in(options: Any, secret: bool = False) -> list[str]:
    """Collect the strings in `storage_options` that are under a name such as "secret"."""
    if isinstance(options, Mapping):
        return [
            found
            for name, value in options.items()
            for found in secrets_in(value, secret or bool(_SECRET_OPTION.search(str(name))))
        ]
    return [options] if secret and isinstance(options, str) else []

"""Which storage errors are transient, and how to report the others without giving away secrets."""

import errno
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from .._errors import DeletedError, StorageError
from .._shown import SECRET_NAME
from .files import ChangedError
from .urls import logins, public

_TRANSIENT_ERRNOS = {
    getattr(errno, name, errno.EIO)
    for name in (
        *("EIO", "EREMOTEIO", "ESTALE", "EAGAIN", "EINTR", "EBUSY", "ETIMEDOUT", "ENOTCONN", "ECOMM"),
        *("ENETDOWN", "ENETRESET", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH", "ENOBUFS", "EMFILE", "ENFILE"),
    )
}
# Base classes in the clients and their transports. By name, so that none is imported.
_TRANSIENT_TYPES = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "HTTPClientError"),
    *(
        "IncompleteReadError",
        "FSTimeoutError",
        "ChunkedEncodingError",
        "ChecksumError",
        "ResponseParserError",
    ),
    *("ServiceRequestError", "ServiceResponseError", "TransportError", "JSONDecodeError"),
    *("CredentialRetrievalError", "MetadataRetrievalError"),
}
# AWS sends these with status 400.
_TRANSIENT_CODES = {
    *("RequestTimeout", "RequestTimeoutException", "Throttling", "ThrottlingException"),
    "IDPCommunicationError",
}
# google-auth keeps no status of a failed renewal, but OAuth and Google name each lasting cause.
_LOGIN_REFUSED = re.compile(
    r"invalid_|unauth|unsupported_|denied|disabled|deleted_|not.found|necessary fields|reauth|\b40[0134]\b",
    re.I,
)
# Azure's chain of credentials keeps only the text of each failure.
_LOGIN_DELAYED = re.compile(r"temporarily_unavailable|server_error|Cannot connect|Service Unavailable")
_SECRET_OPTION = re.compile(SECRET_NAME, re.I)


class HTTPStatusError(Exception):
    """A server answered with an error status. `said` is its explanation, which only `describe` may show."""

    def __init__(self, status: int, reason: str | None, headers: Mapping[str, str], said: str = "") -> None:
        super().__init__(f"HTTP {status} {reason or ''}".strip())
        self.status, self.headers, self.said = status, headers, said


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    # Libraries wrap what happened: s3fs, for one, turns every unknown status into EIO.
    while error is not None:
        yield error
        error = error.__cause__


class _Reply(NamedTuple):
    """A server's refusal, whichever client reported it."""

    status: int | None = None
    headers: Mapping[str, str] | None = None
    code: str | None = None


def _failed_renewal(error: BaseException) -> BaseException | None:
    """Return why google-auth got no token. gcsfs reports any such failure as status 401."""
    return next(
        (link for link in _chain(error) if type(link).__name__ in ("RefreshError", "OAuthError")), None
    )


def _reply(error: BaseException) -> _Reply:
    if renewal := _failed_renewal(error):
        lasts = not getattr(renewal, "retryable", False) and _LOGIN_REFUSED.search(str(renewal))
        return _Reply(401 if lasts else 503)
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):  # botocore
            about, code = response.get("ResponseMetadata", {}), response.get("Error", {}).get("Code")
            reply = _Reply(about.get("HTTPStatusCode"), about.get("HTTPHeaders"), code)
        elif response is not None:  # Azure, httpx, requests
            reply = _Reply(getattr(response, "status_code", None), getattr(response, "headers", None))
        elif type(link).__name__ == "HttpError":  # gcsfs
            reply = _Reply(getattr(link, "code", None))
        elif type(link) is OSError and str(link).startswith("Forbidden"):  # gcsfs too
            reply = _Reply(403)
        else:
            reply = _Reply(getattr(link, "status", None), getattr(link, "headers", None))
        if isinstance(reply.status, int) and 400 <= reply.status < 600:
            return reply
    return _Reply()


def status_of(error: BaseException) -> int | None:
    return _reply(error).status


def retry_after_seconds(error: BaseException) -> float:
    """Return how long the server asked us to wait: in seconds, by a date, or for a quota's reset."""
    from email.utils import mktime_tz, parsedate_tz

    status, headers, _ = _reply(error)
    header = (headers or {}).get
    if not (value := header("retry-after", "").strip()):
        # `RateLimit` comes with any reply, and lists each quota with what remains of it and its seconds.
        quotas = [
            dict(re.findall(r"\b([rt]) *= *([0-9]+)", item)) for item in header("ratelimit", "").split(",")
        ]
        spent = [quota for quota in quotas if quota.get("r") == "0"] or quotas * (status == 429)
        return max((float(quota.get("t", 0)) for quota in spent), default=0.0)
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value):
        return float(value)
    date = parsedate_tz(value)
    return max(mktime_tz(date) - time.time(), 0.0) if date and date[0] <= 9999 else 0.0


def is_transient(error: BaseException) -> bool:
    status, _, code = _reply(error)
    if status:
        return status in (408, 429, 499) or (status >= 500 and status != 501) or code in _TRANSIENT_CODES
    names = {kind.__name__ for link in _chain(error) for kind in type(link).__mro__}
    if "CertificateError" in names or "SSLCertVerificationError" in names:
        return False
    if "ClientAuthenticationError" in names and _LOGIN_DELAYED.search(str(error)):
        return True
    return bool(names & _TRANSIENT_TYPES) or getattr(error, "errno", None) in _TRANSIENT_ERRNOS


def is_missing(error: BaseException) -> bool:
    status = _reply(error).status
    if isinstance(error, FileNotFoundError):
        return status != 403 and not is_transient(error)
    return status in (404, 410)


def is_denied(error: BaseException) -> bool:
    return _reply(error).status in (401, 403) or isinstance(error, PermissionError)


def final_error(
    error: Exception, path: str, attempts: int, secrets: list[str], listed: bool = False
) -> OSError:
    """Return the error for the caller. It must not be chained to `error`, which can hold secrets."""
    shown, text, status = public(path), describe(error, path, secrets), _reply(error).status
    if isinstance(error, ChangedError) or status in (412, 416):
        return StorageError(f"the file changed while it was being read: {text}", shown, errno.ESTALE)
    if listed and is_missing(error):
        problem = "No such file: the files changed while they were being read, and this one was deleted"
        return DeletedError(problem, shown, errno.ENOENT)
    if is_missing(error):
        return FileNotFoundError(errno.ENOENT, "No such file", shown)
    if is_denied(error):
        return PermissionError(errno.EACCES, f"Access denied ({text})", shown)
    tried = f" (gave up after {attempts} attempts)" if attempts > 1 else ""
    code = errno.ETIMEDOUT if isinstance(error, TimeoutError) else getattr(error, "errno", None)
    return StorageError(f"{text}{tried}", shown, code)


def describe(error: Exception, path: str, secrets: list[str]) -> str:
    if any(re.search(r"[^\w%:@.~-]", login) for login in logins(path)):
        # A client may have split such a login anywhere, and quoted a part of it in any spelling.
        return str(error) if isinstance(error, HTTPStatusError | ChangedError) else _kind_of(error)
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if renewal := _failed_renewal(error):
        text = f"the token could not be renewed: {renewal.args[0] if renewal.args else text}"
    elif isinstance(error, HTTPStatusError) and error.said:
        text += f": {error.said}"
    text = re.sub(r"://[^\s'\"]+", lambda url: public(f"url{url[0]}")[3:].partition("?")[0], text)
    # What a URL holds beyond its public part: a user, a password and the values of its query.
    hidden = [part for part in re.split(r"[/:@?&]", path) if part not in public(path)]
    hidden += [part.partition("=")[2] for part in hidden]
    for secret in sorted([*secrets, *hidden, *map(unquote, hidden)], key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return text


def _kind_of(error: Exception) -> str:
    code = getattr(error, "errno", 0)
    return os.strerror(code) if code in errno.errorcode else type(error).__name__


def secrets_in(options: Any, secret: bool = False) -> list[str]:
    """Collect the strings in `storage_options` that are under a name such as "secret"."""
    if isinstance(options, Mapping):
        return [
            found
            for name, value in options.items()
            for found in secrets_in(value, secret or bool(_SECRET_OPTION.search(str(name))))
        ]
    if not (secret and isinstance(options, str)):
        return []
    # A server may quote one field of a connection string or of a signed query.
    fields = [
        value for name, value in re.findall(r"(?=\b(\w+)=([^;&]+))", options) if _SECRET_OPTION.search(name)
    ]
    return [options, *fields, *map(unquote, fields)]

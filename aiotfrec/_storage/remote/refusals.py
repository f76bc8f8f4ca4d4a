"""What a server says when it refuses a request, less any secret of that request that it repeats."""

import asyncio
import base64
import contextlib
import html
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from ..._shown import SECRET_NAME, visible
from ..failures import HTTPStatusError

_BODY_BYTES, _BODY_SECONDS, _MAX_CHARACTERS = 1 << 14, 1.0, 400
_PLAIN_HEADER = re.compile(r"host|range|user-agent|accept.*|content-.*", re.I)
_LONGEST_PLAIN_VALUE = 15  # in a query


async def refusal(response: Any) -> HTTPStatusError:
    """Return the error for an aiohttp response."""
    body = b""
    with contextlib.suppress(Exception):  # The status counts, whatever becomes of the body.
        async with asyncio.timeout(_BODY_SECONDS):
            while piece := await response.content.read(_BODY_BYTES - len(body)):
                body += piece
        if response.headers.get("Content-Encoding") == "gzip":
            body = zlib.decompressobj(31).decompress(body, _BODY_BYTES)
    secrets = sorted(_secrets(response), key=len, reverse=True)

    def cleaned(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***") if len(secret) >= 4 else text
        text = " ".join(text.split())
        if len(text) > _MAX_CHARACTERS:  # Between words, since half a secret would not be recognised.
            text = text[:_MAX_CHARACTERS].rpartition(" ")[0] + " ..."
        return visible(text)

    said = response.headers.get("X-Error-Message") or _message(body.decode(errors="replace"))
    return HTTPStatusError(response.status, cleaned(response.reason or ""), response.headers, cleaned(said))


def _message(body: str) -> str:
    """Take only the message of a document. Its other fields may quote the request and its signature."""
    if body.lstrip().startswith("<"):
        return html.unescape(": ".join(re.findall(r"<(?:Code|Message)>([^<]*)<", body)))
    if not body.lstrip().startswith(("{", "[")):
        return body
    with contextlib.suppress(ValueError, RecursionError):
        said = json.loads(body)
        while isinstance(said, dict):
            said = said.get("message") or said.get("error") or said.get("detail")
        return said if isinstance(said, str) else ""
    return ""


def _secrets(response: Any) -> Iterator[str]:
    for step in (*response.history, response):
        values = []
        for name, value in step.request_info.headers.items():
            if not _PLAIN_HEADER.fullmatch(name):
                values += [value, value.rpartition(" ")[2], *re.findall(r"=([^;]+)", value)]
            if value.startswith("Basic "):
                with contextlib.suppress(ValueError):
                    values += base64.b64decode(value[6:]).decode("latin-1").split(":", 1)
        for name, _, value in (item.partition("=") for item in step.url.raw_query_string.split("&")):
            if len(value) > _LONGEST_PLAIN_VALUE or re.search(SECRET_NAME, name, re.I):
                values.append(value)
        for value in values:
            yield from (value, unquote(value), quote(value, safe="", errors="replace"))

"""How a message shows what came from a caller or a file: without secrets, and with nothing to obey."""

import re

SECRET_NAME = "key|secret|token|pass|auth|credential|cookie|sas|sig|connection_string"

# pathlib leaves a URL only one of its slashes.
_URL_START = re.compile(r"(?<=\w)://|(?:(?<=http)|(?<=https)):/|(?<=\w\w):/(?=[^/:]*:)")
_UP_TO_LAST_SECRET = re.compile(r"""(?=.*[@?]).*[@?=][^\s'"]*""", re.S)
_SECRET_VALUE = re.compile(rf"""(?:{SECRET_NAME})\w{{0,40}}(?:['"][:,] |=)b?['"]""", re.I)
_MAX_CHARACTERS = 200


def visible(text: str) -> str:
    """Spell out control and direction characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def redacted(text: str) -> str:
    """Cut all that may be a URL's login or query out of any text.

    A password may hold any character, so nothing says where such a URL ends, and the cut is generous.
    """
    if (url := _URL_START.search(text)) and (cut := _UP_TO_LAST_SECRET.match(text, url.end())):
        return f"{text[: url.end()]}***{text[cut.end() :]}"
    return text


def shown(value: object) -> str:
    """Return a short `repr` of a caller's value, which may be a URL or `storage_options` out of place."""
    try:
        text = redacted(repr(value))
    except RecursionError:
        return f"a {type(value).__name__} that is nested too deeply"
    secret = _SECRET_VALUE.search(text)
    end = min(secret.end() if secret else len(text), _MAX_CHARACTERS)
    return text[:end] + "..." * (end < len(text))

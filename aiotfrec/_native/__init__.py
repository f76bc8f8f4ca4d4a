"""The C kernels, if they were built and `AIOTFREC_BACKEND` allows them.

The kernels know nothing of Python and run without the GIL, so they also build for the fuzzer. Only
module.c and the bind_*.c files touch Python objects. Each kernel has a portable twin in Python.
"""

import contextlib
import importlib
import os
from typing import Any

__all__ = ["backend", "kernels", "turbo"]

_wanted = os.environ.get("AIOTFREC_BACKEND", "").strip().lower()
if _wanted not in ("", "native", "portable"):
    raise ValueError(f"AIOTFREC_BACKEND must be 'native' or 'portable', not {_wanted!r}")

backend = "portable"
try:
    from . import kernels
except ImportError as error:
    if _wanted == "native":
        raise ImportError(
            "AIOTFREC_BACKEND is 'native', but aiotfrec was installed without its C extension; "
            "install a C compiler and the Python headers, then reinstall aiotfrec"
        ) from error
    kernels = None  # type: ignore[assignment]  # Every use is behind a test of `backend`.
else:
    backend = _wanted or "native"

# The JPEG decoder, which is None unless the install found libjpeg-turbo. Its sources are in jpeg/.
turbo: Any = None
if backend == "native":
    with contextlib.suppress(ImportError):
        turbo = importlib.import_module(f"{__name__}.turbo")

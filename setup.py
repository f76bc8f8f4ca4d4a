"""The C extension. Everything else is in pyproject.toml."""

import os
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("aiotfrec/_native")

setup(
    ext_modules=[
        Extension(
            "aiotfrec._native.kernels",
            sources=sorted(path.as_posix() for path in NATIVE.glob("*.c")),
            depends=sorted(path.as_posix() for path in NATIVE.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden"],
            py_limited_api=True,
            # Without a compiler the install goes on, and the portable back end serves.
            optional=os.environ.get("AIOTFREC_BACKEND") != "native",
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

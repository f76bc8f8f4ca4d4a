"""The C extensions. Everything else is in pyproject.toml."""

import os
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("aiotfrec/_native")
# A free-threaded Python has no stable ABI, so each of its versions gets a wheel of its own.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


def extension(name: str, sources: list[Path], optional: bool, libraries: list[str]) -> Extension:
    return Extension(
        f"aiotfrec._native.{name}",
        sources=sorted(path.as_posix() for path in sources),
        depends=sorted(path.as_posix() for path in NATIVE.rglob("*.h")),
        libraries=libraries,
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
        extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden"],
        py_limited_api=STABLE_ABI,
        optional=optional,
    )


setup(
    ext_modules=[
        # Without a compiler the install goes on, and the portable back end serves.
        extension("kernels", [*NATIVE.glob("*.c")], os.environ.get("AIOTFREC_BACKEND") != "native", []),
        # Without libjpeg-turbo's headers, Pillow serves.
        extension("turbo", [*NATIVE.glob("jpeg/*.c"), NATIVE / "resize.c"], True, ["jpeg"]),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)

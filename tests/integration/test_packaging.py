"""Installing from outside the checkout, and the kernels on other processors."""

import functools
import os
import subprocess
import sys

import pytest

from support import ROOT, make_files, python

NATIVE = ROOT / "aiotfrec/_native"


def run(*call, **options):
    result = subprocess.run(list(map(str, call)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Gives the folder in which a compiler has built the C checks."""

    @functools.cache
    def build(compiler):
        folder = tmp_path_factory.mktemp("programs")
        names = [
            "crc32c",
            "example",
            "framing",
            "heap",
            "ranges",
            "resize",
            "table",
            "template",
            "varint",
            "workers",
        ]
        call = [compiler, "-std=c11", "-O3", "-Wall", "-Wextra", "-Werror", "-static", f"-I{NATIVE}"]
        run(*call, "-c", *(NATIVE / f"{name}.c" for name in names), cwd=folder)
        for program in ("check", "stress"):
            run(*call, ROOT / f"tests/native/{program}.c", *folder.glob("*.o"), "-o", folder / program)
        return folder

    return build


@pytest.mark.parametrize(
    ("compiler", "runner", "routine"),
    [
        ("cc", "qemu-x86_64 -cpu Haswell", "sse4.2"),
        ("cc", "qemu-x86_64 -cpu EPYC-Rome", "pclmul"),
        ("cc", "qemu-x86_64 -cpu qemu64", "table"),
        ("aarch64-linux-gnu-gcc", "qemu-aarch64", "armv8"),
    ],
)
def test_the_kernels_on_each_processor(need, programs, tmp_path, compiler, runner, routine):
    need.program(compiler), need.program(runner.split()[0])
    need(os.uname().machine == "x86_64", "an x86-64 host")
    assert run(*runner.split(), programs(compiler) / "check") == f"{routine}\n"
    assert run(*runner.split(), programs(compiler) / "stress", tmp_path, 30) == "30 rounds\n"


@pytest.fixture(scope="module")
def dist(need):
    """An sdist, and the wheel that was built from it. The tests themselves have no network."""
    folder = ROOT / "dist"
    need(list(folder.glob("*abi3*.whl")), "the output of `make dist`")
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git", "sdist, no compiler", "git, no compiler"])
def test_installed_elsewhere_it_runs_the_readme(dist, tmp_path, origin):
    source = {
        "wheel": next(dist.glob("*.whl")),
        "git": f"git+{ROOT.as_uri()}",
        "sdist": next(dist.glob("*.tar.gz")),
    }[origin.partition(",")[0]]
    backend = "portable" if "no compiler" in origin else "native"
    environment = {name: value for name, value in os.environ.items() if name != "AIOTFREC_BACKEND"}
    environment |= {"CC": "/no/such/compiler"} if backend == "portable" else {}
    flags = [
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-cache-dir",
        "--target",
        tmp_path / "site",
    ]
    run(sys.executable, "-m", "pip", "install", *flags, source, env=environment)
    (path,) = make_files(tmp_path, [3])
    # -S keeps the checkout's own editable install out; its dependencies come by path.
    paths = os.pathsep.join(
        [str(tmp_path / "site"), *(entry for entry in sys.path if entry.endswith("site-packages"))]
    )
    code = f"import aiotfrec as a; print(a.__file__, a.backend, next(a.stream({str(path)!r}))['id'])"
    printed = python("-S", "-c", code, cwd=tmp_path, env=environment | {"PYTHONPATH": paths}).stdout
    assert printed == f"{tmp_path / 'site/aiotfrec/__init__.py'} {backend} [0 1 2]\n"
    assert (tmp_path / "site/aiotfrec/py.typed").exists()
    code = "import aiotfrec._native as n; print(bool(n.turbo), open('/proc/self/maps').read())"
    loaded = python("-S", "-c", code, cwd=tmp_path, env=environment | {"PYTHONPATH": paths}).stdout
    assert loaded.startswith(str(backend == "native"))
    assert ("site/aiotfrec.libs/libjpeg" in loaded) == (origin == "wheel")  # It carries its own.
    (work := tmp_path / "work").mkdir()
    code = (
        "import pages, pathlib; pages.run(pages.PAGES[0], pathlib.Path.cwd()); print(pages.aiotfrec.__file__)"
    )
    paths += f"{os.pathsep}{ROOT / 'tests'}"
    printed = python("-S", "-c", code, cwd=work, env=environment | {"PYTHONPATH": paths}).stdout
    assert printed.startswith("(200, 28, 28) [")
    assert printed.endswith(f"{tmp_path / 'site/aiotfrec/__init__.py'}\n")

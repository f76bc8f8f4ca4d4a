"""The manual must run, and the public names and signatures must be the ones that it lists."""

import re
import typing

import pytest

import aiotfrec

import pages
from support import ROOT, python

RUN_IN_INTEGRATION = pages.NEEDS_FRAMEWORKS, pages.NEEDS_HUGGING_FACE, pages.NEEDS_JAX
RUNNABLE = [page for page in pages.PAGES if pages.blocks(page) and page not in RUN_IN_INTEGRATION]
CHANGELOG = ROOT / "CHANGELOG.md"

# A wheel is tested in a copy of the tests and the manual, which lacks the sources and the changelog.
whole_tree = pytest.mark.skipif(not (ROOT / "aiotfrec").is_dir(), reason="needs a checkout or an sdist")


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.run(page, tmp_path)


@whole_tree
@pytest.mark.parametrize("page", [*pages.PAGES, CHANGELOG], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        assert not anchor or anchor in [
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        ]


@whole_tree
def test_the_changelog_starts_with_this_version():
    assert re.findall(r"^## (?!Unreleased)(.*)", CHANGELOG.read_text(), re.M)[0] == aiotfrec.__version__


def test_the_public_names_and_signatures():
    """Released programs rely on these. Add to docs/api.md; never take from it."""
    modules = "aiotfrec", "aiotfrec.inputs", "aiotfrec.tfds", "aiotfrec.arrow"
    assert pages.listed_api(*modules) == pages.actual_api(*modules)


def test_the_pipeline_loads_with_the_first_stream():
    code = "import sys; from aiotfrec import records, stream; print(*sys.modules)"
    assert not {"asyncio", "crc32c", "google.protobuf"} & set(python("-c", code).stdout.split())
    assert typing.get_type_hints(aiotfrec.stream)["return"] == aiotfrec.Stream[typing.Any]


def test_importing_brings_no_framework():
    code = "import sys; from aiotfrec import *; print(*sys.modules)"
    loaded = {name.partition(".")[0] for name in python("-c", code).stdout.split()}
    assert not loaded & {
        "tensorflow",
        "torch",
        "ray",
        "pyarrow",
        "jax",
        "PIL",
        "fsspec",
        "aiohttp",
        "click",
        "rich",
    }

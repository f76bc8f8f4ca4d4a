"""The manual must run, and the public names and signatures must be the ones that it lists."""

import re

import pytest

import pages
from support import python

RUN_IN_INTEGRATION = pages.NEEDS_FRAMEWORKS, pages.NEEDS_HUGGING_FACE
RUNNABLE = [page for page in pages.PAGES if pages.blocks(page) and page not in RUN_IN_INTEGRATION]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.run(page, tmp_path)


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        assert not anchor or anchor in [
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        ]


def test_the_public_names_and_signatures():
    """Released programs rely on these. Add to docs/api.md; never take from it."""
    modules = "aiotfrec", "aiotfrec.inputs", "aiotfrec.tfds", "aiotfrec.arrow"
    assert pages.listed_api(*modules) == pages.actual_api(*modules)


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

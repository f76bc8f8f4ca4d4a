"""docs/api.md gives each public name the first line of its docstring.

The docstrings are read from the source, so the adapters are checked without their frameworks.
"""

import ast
import pkgutil
import re
from pathlib import Path

import pytest

import aiotfrec

from support import ROOT

PACKAGE = Path(aiotfrec.__file__).parent
MODULES = ["__init__", *(m.name for m in pkgutil.iter_modules([str(PACKAGE)]) if not m.name.startswith("_"))]


def public_names(path):
    return next(
        ast.literal_eval(node.value)
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )


def first_line(path, name):
    """Follow imports to the definition. Return None for an assigned value, which cannot have a docstring."""
    tree = ast.parse(path.read_text())
    for node in reversed(tree.body):  # Overloads come before their implementation.
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
            docstring = ast.get_docstring(node)
            assert docstring, f"{name} in {path} has no docstring"
            return docstring.splitlines()[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level and name in [alias.name for alias in node.names]:
            origin = path.parents[node.level - 1].joinpath(*node.module.split("."))
            return first_line(origin / "__init__.py" if origin.is_dir() else origin.with_suffix(".py"), name)
    assigned = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    assert name in assigned, f"{path} neither defines nor imports {name}"
    return None


def listed_lines(module):
    title = "aiotfrec" if module == "__init__" else f"aiotfrec.{module}"
    page = (ROOT / "docs/api.md").read_text()
    section = page.partition(f"\n## `{title}`\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| `(\w+)` \| (.+) \|$", section, re.M)


@pytest.mark.parametrize("module", MODULES)
def test_each_public_name_is_listed_once(module):
    listed = [name for name, _ in listed_lines(module)]
    assert sorted(listed) == sorted(public_names(PACKAGE / f"{module}.py"))


@pytest.mark.parametrize("module", MODULES)
def test_each_line_is_the_first_of_the_docstring(module):
    path, listed = PACKAGE / f"{module}.py", dict(listed_lines(module))
    expected = {name: line for name in public_names(path) if (line := first_line(path, name))}
    assert {name: listed.get(name) for name in expected} == expected

"""Runs the Python blocks of a documentation page, in order, as one program."""

import ast
import asyncio
import importlib
import inspect
import json
import re

import aiotfrec

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_FRAMEWORKS = ROOT / "docs/trainers.md"
NEEDS_HUGGING_FACE = ROOT / "docs/hugging-face.md"
NEEDS_JAX = ROOT / "docs/jax.md"


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page, folder):
    """Run a page in `folder`, which must be the working folder, beside the data that the pages speak of."""
    aiotfrec.write_shards(
        folder / "data/train", [{"image_raw": bytes(784), "label": n % 10} for n in range(200)], 4
    )
    toy = folder / "toy/1.0.0"
    toy.mkdir(parents=True)
    (toy / "dataset_info.json").write_text(
        json.dumps({"name": "toy", "splits": [{"name": "train", "shardLengths": [5]}]})
    )
    (toy / "features.json").write_text(
        '{"pythonClassName": "", "featuresDict": {"features": {"label": {"classLabel": {}}}}}'
    )
    (toy / "label.labels.txt").write_text("cat\ndog\n")
    with aiotfrec.TFRecordWriter(toy / "toy-train.tfrecord-00000-of-00001") as writer:
        for _ in range(5):
            writer.write({"label": 0})

    program = compile("\n".join(blocks(page)), page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    names = {"__name__": "__main__"}
    if coroutine := eval(program, names):
        asyncio.run(coroutine)
    names.clear()


def listed_api(*modules):
    """Return the lines that docs/api.md has for some modules."""
    sections = dict(
        re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.S | re.M)
    )
    listings = (
        block
        for module in modules
        for block in re.findall(r"^```text\n(.*?)^```", sections[module], re.S | re.M)
    )
    entries = (entry for block in listings for entry in re.split(r"\n(?! {4})", block.strip()))
    return sorted(" ".join(entry.split()) for entry in entries if entry)


def actual_api(*modules):
    lines = []
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            item = getattr(module, name)
            lines.append(describe(name, item))
            if inspect.isclass(item) and not hasattr(item, "DESCRIPTOR"):
                own = {key: getattr(item, key) for key in vars(item) if not key.startswith("_")}
                fields = getattr(item, "__dataclass_fields__", ())
                lines += [
                    describe(f"{name}.{key}", member) for key, member in own.items() if key not in fields
                ]
    return sorted(lines)


def describe(name, item):
    """Write a name as it is called, without annotations or defaults that depend on the machine."""
    plain = (
        not callable(item)
        or hasattr(item, "DESCRIPTOR")
        or name in ("Stream", "TFDSStream", "IndexedRecords")
    )
    if plain or (inspect.isclass(item) and issubclass(item, Exception)):
        return name
    signature = inspect.signature(item)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    text = re.sub(r"(decoders|prefetch)=\d+", r"\1=...", re.sub(r"Limits\(.*?\)", "Limits()", text))
    return "await " * inspect.iscoroutinefunction(item) + name + text

"""What a type checker makes of a user's program. `make lint` checks this file; nothing runs it.

Each `type: ignore` marks a mistake that must be caught: strict mypy reports an ignore that is not needed.
"""

from typing import Any, assert_type

import numpy as np

import aiotfrec
import aiotfrec.arrow
import aiotfrec.tfds
from aiotfrec.torch import TFRecordDataset


def size(batch: dict[str, Any], rng: np.random.Generator) -> int:
    return len(batch)


async def text(batch: list[bytes]) -> str:
    return batch[0].decode()


async def batches_have_types() -> None:
    for batch in aiotfrec.stream("train-*", batch_size=3, on_corrupt="skip"):
        assert_type(batch, dict[str, Any])
    async with aiotfrec.records("train-*") as payloads:
        async for payload in payloads:
            assert_type(payload, list[bytes])
    assert_type(next(aiotfrec.tfds.stream("mnist")), dict[str, Any])
    assert_type(next(aiotfrec.tfds.stream("mnist", transform=size)), int)
    assert_type(next(aiotfrec.stream("train-*", transform=size)), int)
    assert_type(next(aiotfrec.stream("train-*", transform=None)), dict[str, Any])
    assert_type(next(aiotfrec.records("train-*", transform=lambda batch: len(batch))), int)
    assert_type(await anext(aiotfrec.records("train-*", transform=text)), str)


def a_bare_annotation_takes_any_stream() -> list[aiotfrec.Stream]:
    return [aiotfrec.stream("train-*"), aiotfrec.records("train-*"), aiotfrec.tfds.stream("mnist")]


def mistakes_are_caught() -> None:
    aiotfrec.stream("train-*", batchsize=3)  # type: ignore[call-overload]
    aiotfrec.stream("train-*", on_corrupt="ignore")  # type: ignore[call-overload]
    aiotfrec.records("train-*", batchsize=3)  # type: ignore[call-overload]
    aiotfrec.records("train-*", on_corrupt="ignore")  # type: ignore[call-overload]
    aiotfrec.tfds.stream("mnist", batchsize=3)  # type: ignore[call-overload]
    aiotfrec.tfds.stream("mnist", on_corrupt="ignore")  # type: ignore[call-overload]
    aiotfrec.arrow.read("train-*", batchsize=3)  # type: ignore[call-arg]
    aiotfrec.arrow.read("train-*", on_corrupt="ignore")  # type: ignore[arg-type]
    aiotfrec.arrow.read("train-*", transform=size)  # type: ignore[call-arg]
    TFRecordDataset("train-*", batchsize=3)  # type: ignore[call-arg]
    TFRecordDataset("train-*", on_corrupt="ignore")  # type: ignore[arg-type]

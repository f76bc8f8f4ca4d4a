"""`Ragged` with the arrays of PyTorch and JAX."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from torch.utils import _pytree

from aiotfrec import Ragged

FLAT = Ragged(np.arange(6), [0, 2, 2, 5, 6])
CASES = {
    "flat": FLAT,
    "nested": Ragged(FLAT, [0, 1, 1, 3, 4]),
    "vectors": Ragged(np.arange(12, dtype=np.float32).reshape(6, 2)[::-1], FLAT.row_splits),
    "empty rows": Ragged(np.frombuffer(b"", np.uint8), [0] * 5),
}
MOVES = {"torch": (lambda ragged: ragged.to("cpu"), torch.Tensor), "jax": (jax.device_put, jax.Array)}


@pytest.mark.parametrize("framework", MOVES)
@pytest.mark.parametrize("case", CASES)
def test_a_moved_ragged_has_the_same_rows(case, framework):
    (move, kind), ragged = MOVES[framework], CASES[case]
    moved = move(ragged)

    assert all(isinstance(leaf, kind) for leaf in jax.tree.leaves(moved))
    assert (len(moved), moved.tolist()) == (4, ragged.tolist())
    assert moved.row_lengths.tolist() == ragged.row_lengths.tolist()
    for index in (-2, slice(1, 3), slice(None, None, -1), [2, 0], []):
        assert moved[index].tolist() == ragged[index].tolist()
    longer = moved[moved.row_lengths > 1]
    assert isinstance(longer.row_splits, kind)
    assert longer.tolist() == ragged[ragged.row_lengths > 1].tolist()
    for arguments in ((), (7, 2)):
        dense = moved.to_dense(*arguments)
        assert isinstance(dense, kind) and dense.dtype == moved.dtype
        assert dense.tolist() == ragged.to_dense(*arguments).tolist()
    with pytest.raises(TypeError, match="needs numpy arrays"):
        moved.to_sparse()


def test_to_moves_every_part_and_leaves_bytes():
    moved = CASES["nested"].to("cpu").to("meta", non_blocking=True)
    assert [leaf.device.type for leaf in _pytree.tree_leaves(moved)] == ["meta"] * 3
    assert Ragged([b"a", b"b"], [0, 2]).to("meta").tolist() == [[b"a", b"b"]]


def test_a_batch_is_a_pytree():
    batch = {"tokens": FLAT}
    assert _pytree.tree_map(torch.from_numpy, batch)["tokens"].tolist() == FLAT.tolist()
    assert jax.tree.map(np.shape, batch)["tokens"].values == (6,)
    assert jax.jit(lambda batch: batch)(batch)["tokens"].tolist() == FLAT.tolist()
    dense = jax.jit(lambda batch: batch["tokens"].to_dense(length=2))(batch)
    assert dense.tolist() == FLAT.to_dense(length=2).tolist()


def test_a_framework_may_be_imported_later():
    program = """
import sys, aiotfrec
aiotfrec.Ragged([1], [0, 1])
assert not {"jax", "torch"} & set(sys.modules)
import jax
assert len(jax.tree.leaves(aiotfrec.Ragged([1], [0, 1]))) == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True)

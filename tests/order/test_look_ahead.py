"""How far the source stage runs ahead of what it has sent."""

from itertools import count
from types import SimpleNamespace

import pytest

from aiotfrec._pipeline.read.ordering import look_ahead

IO = SimpleNamespace(look_ahead=256)


def lead_after(taken, epoch_items):
    items = count()
    ahead = look_ahead(items, IO, 1, lambda item: (item + 1) % epoch_items == 0)
    assert [next(ahead) for _ in range(taken)] == list(range(taken))
    return next(items) - taken


def test_tiny_epochs_get_their_lead_only_as_they_pass():
    assert lead_after(1, 3) < 4 * 3
    assert 256 <= lead_after(600, 3) < 300


def test_large_epochs_have_it_from_the_start():
    assert 256 <= lead_after(1, 100) < 300


@pytest.mark.parametrize("epoch_items", [1, 3, 1000])
@pytest.mark.parametrize("items", [0, 4, 32, 1000])
def test_every_item_comes(items, epoch_items):
    assert list(look_ahead(range(items), IO, 1, lambda item: item % epoch_items == 0)) == list(range(items))

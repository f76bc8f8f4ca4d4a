import pytest
from follow_model import KINDS, histories, run_history
from hypothesis import given, settings

import aiotfrec


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(history=histories)
@pytest.mark.exhaustive
def test_every_record_comes_once(kind, history):
    run_history(kind, history, aiotfrec.stream)

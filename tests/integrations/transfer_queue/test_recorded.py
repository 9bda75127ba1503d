"""The answers of TransferQueue 0.1.11 itself, as `nox -s compat -- --record` wrote them down."""

import json
from pathlib import Path

import pytest

from tests.integrations.transfer_queue.compat.sequences import names, play

RECORDED = Path(__file__).parent / "compat" / "recorded.json"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", names(1))
def test_calls_give_what_the_original_gave(layer, name):
    assert play(layer, name) == json.loads(RECORDED.read_text())[name]

"""An epoch that 7db0600 began can finish in its order, and the orders that were right remain."""

import json
import pickle
from pathlib import Path

import pytest

from tests.sources.released_orders import orders, sources

RECORDED = json.loads((Path(__file__).parent / "fixtures" / "orders-7db0600.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_a_source_can_give_the_released_order(name):
    source, was_right, leaked = sources()[name]
    legacy = pickle.loads(pickle.dumps(source.with_text({"other"}).legacy_order()))
    assert orders(legacy) == RECORDED[name]
    assert (orders(source) == RECORDED[name]) == was_right
    assert source.legacy_order_leaks() == leaked

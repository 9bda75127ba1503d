"""The same Python rows come back equal on every backend, whatever their order and cuts."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tqasync

EDGES = [2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64]
INTEGERS = st.integers(-3, 3) | st.sampled_from([*EDGES, *(-edge for edge in EDGES)])
FLOATS = st.sampled_from([0.1, 2.0, -0.5, 1e10 + 1, 1e300, math.inf, math.nan]) | st.floats(1, 9)
NUMBERS = st.booleans() | INTEGERS | FLOATS
LISTS = st.lists(NUMBERS, max_size=3)
PAIRS = st.lists(st.lists(NUMBERS, min_size=2, max_size=2), max_size=2)
ANYTHING = NUMBERS | LISTS | PAIRS | st.none() | st.text(max_size=2)
ROWS = st.fixed_dictionaries(
    {"number": NUMBERS, "list": LISTS, "pairs": PAIRS, "anything": ANYTHING}
)


@pytest.fixture
def tq(storage):
    with tqasync.sync.open(capacity="64MB", **storage) as queue:
        yield queue


def values_of(column):
    if isinstance(column, torch.Tensor):
        return [row.tolist() for row in column.unbind()]
    return [row.data for row in column.tensordicts]


def is_equal(got, put):
    """Integers must be exact, and floats as exact as a float32."""
    if type(put) is list:
        return type(got) is list and len(got) == len(put) and all(map(is_equal, got, put))
    if type(put) is not float:
        return got == put
    with np.errstate(over="ignore"):
        rounded = float(np.float32(put))
    return math.isnan(got) if math.isnan(put) else got == put or got == rounded != math.inf


@settings(max_examples=40)
@given(rows=st.lists(ROWS, min_size=1, max_size=8), data=st.data())
def test_rows_come_back_equal_in_any_order_and_cuts(tq, rows, data):
    order = data.draw(st.permutations(range(len(rows))))
    cuts = sorted({0, len(rows), *data.draw(st.sets(st.integers(0, len(rows))))})

    def put(bounds):
        chosen = order[slice(*bounds)]
        columns = {name: [rows[index][name] for index in chosen] for name in rows[0]}
        tq.put("p", columns, keys=list(map(str, chosen)))

    tq.delete("p")
    with ThreadPoolExecutor(data.draw(st.sampled_from([1, 4]))) as threads:
        list(threads.map(put, pairwise(cuts)))
    batch = tq.get(tq.find("p", keys=list(map(str, range(len(rows))))))
    for name in rows[0]:
        got, expected = values_of(batch.get(name)), [row[name] for row in rows]
        assert is_equal(got, expected), f"{name}: {got} is not {expected}"

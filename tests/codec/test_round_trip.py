"""Arbitrary tables, put in arbitrary pieces and read in an arbitrary order."""

from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tqasync
from tests.values import DTYPES, assert_same, jagged, objects

SIZES = st.integers(0, 3)
ATOMS = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.binary(max_size=4)


@st.composite
def tensors(draw, dtype, shape):
    """Any bits at all, in memory that runs either way."""
    noise = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    top = 2 if dtype == torch.bool else 256
    size = (prod(shape) + 1) * dtype.itemsize
    flat = torch.randint(top, (size,), generator=noise, dtype=torch.uint8).view(dtype)[1:]
    if draw(st.booleans()):
        return flat.view(shape)
    return flat.view(shape[::-1]).permute(tuple(reversed(range(len(shape)))))


def containers(items):
    lists = st.lists(items, max_size=3)
    return lists | lists.map(tuple) | st.dictionaries(ATOMS, items, max_size=3)


VALUES = st.recursive(ATOMS | st.floats() | tensors(torch.bfloat16, (2,)), containers, max_leaves=5)


@pytest.fixture
def tq(shared_memory):
    with tqasync.sync.open(capacity="64MB", shared_memory=shared_memory) as queue:
        yield queue


@settings(max_examples=35)
@given(data=st.data())
def test_any_table_comes_back_bit_for_bit(tq, data):
    draw = data.draw
    rows, dtype = draw(st.integers(1, 6)), draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(SIZES, max_size=2))
    axis = draw(st.integers(0, len(shape)))
    lengths = draw(st.lists(st.sampled_from([0, 1, 2, 40]), min_size=rows, max_size=rows))
    table = {
        "dense": draw(tensors(dtype, (rows, *shape))),
        "ragged": [draw(tensors(dtype, (*shape[:axis], n, *shape[axis:]))) for n in lengths],
        "object": draw(st.lists(VALUES, min_size=rows, max_size=rows)),
    }
    keys, cut = list("abcdef"[:rows]), draw(st.integers(0, rows))
    order = draw(st.lists(st.integers(0, rows - 1), min_size=1, max_size=8))

    tq.delete("p")
    tq.declare("p", ragged={"ragged": axis}, dtypes={"object": object}, capacity="64KB")
    for part in (slice(cut), slice(cut, None)):
        tq.put("p", {name: column[part] for name, column in table.items()}, keys=keys[part])
    batch = tq.get(tq.find("p", keys=[keys[row] for row in order]))

    picked = {name: [column[row] for row in order] for name, column in table.items()}
    assert_same(batch.get("dense"), torch.stack(picked["dense"]))
    assert_same(batch.get("ragged"), jagged(picked["ragged"], axis))
    assert_same(batch.get("object"), objects(picked["object"]))

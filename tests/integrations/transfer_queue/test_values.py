"""Arrays of strings, lazy stacks and rows of several dtypes keep their values in the layer."""

from uuid import uuid4

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

from tqasync.integrations import transfer_queue as tq

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def by_keys(data, **options):
    keys = [str(row) for row in range(len(data))]
    tq.kv_batch_put(keys, "p", data, **options)
    return tq.kv_batch_get(keys, "p")


def by_client(data, **options):
    client = tq.get_client()
    return client.get_data(client.put(data, partition_id="p", **options))


def lists(column):
    rows = column.unbind() if isinstance(column, torch.Tensor) else column.tolist()
    return [row.tolist() if isinstance(row, torch.Tensor) else row for row in rows]


@pytest.fixture(params=[by_keys, by_client])
def round_trip(layer, request):
    return request.param


@pytest.mark.parametrize("options", [{}, {"data_parser": dict}], ids=["plain", "parsed"])
@pytest.mark.parametrize(
    "array",
    [np.array(["a", "bc", ""]), np.array(["a"], object), np.array([{"a": 1}, None, 0.1], object)],
)
def test_an_array_as_long_as_the_batch_is_one_value_for_each_row(round_trip, array, options):
    batch = round_trip(TensorDict({"x": array}, batch_size=len(array)), **options)
    assert lists(batch.get("x")) == array.tolist()


def test_an_array_that_a_slice_has_left_whole_warns(round_trip, caplog):
    name = uuid4().hex
    round_trip(TensorDict({name: np.array(["a", "b", "c"])}, batch_size=3)[:2])
    assert f"field {name!r} is a NumPy array" in caplog.text


def test_a_lazy_stack_may_have_several_lengths_and_keys(round_trip):
    text = TensorDict(ids=torch.arange(2), n=torch.tensor(0), uid="a")
    picture = TensorDict(ids=torch.arange(3), n=torch.tensor(1), uid="b", pixels=torch.ones(2))
    batch = round_trip(lazy_stack([text, picture]))
    assert {key: lists(column) for key, column in batch.items()} == {
        "ids": [[0, 1], [0, 1, 2]],
        "n": [0, 1],
        "uid": ["a", "b"],
        "pixels": [None, [1, 1]],
    }


@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
@pytest.mark.parametrize("wrap", [torch.tensor, lambda value: value], ids=["tensors", "values"])
@pytest.mark.parametrize(
    "values",
    [
        [0, 0.5],
        [True, 2],
        [2**24 + 1, 0.5],
        [2**53 + 1, 0.5],
        [[1, 2], [0.5]],
        [[True], [2, 3]],
        [[], [2**24 + 1]],
        [[2**53 + 1], [0.5]],
    ],
    ids=str,
)
def test_rows_of_several_dtypes_keep_their_values_in_any_order(layer, values, wrap, step):
    for key, value in zip("ab", values[::step], strict=True):
        tq.kv_put(key, "p", {"x": wrap(value)})
    assert lists(tq.kv_batch_get(["a", "b"], "p").get("x")) == values[::step]


@pytest.mark.parametrize("options", [{}, {"data_parser": dict}], ids=["plain", "parsed"])
@pytest.mark.parametrize("keyed", [True, False], ids=["keys", "metadata"])
def test_a_row_of_a_lazy_stack_keeps_the_value_of_a_key_that_it_lacks(layer, keyed, options):
    before = TensorDict(x=torch.tensor([1, 2]), batch_size=2)
    change = lazy_stack([TensorDict(y=torch.tensor(5)), TensorDict(x=torch.tensor(7))])
    if keyed:
        by_keys(before)
        batch = by_keys(change, **options)
    else:
        client = tq.get_client()
        meta = client.put(before, partition_id="p")
        batch = client.get_data(client.put(change, metadata=meta, **options))
    assert (lists(batch.get("x")), lists(batch.get("y"))) == ([1, 7], [5, None])


@pytest.mark.parametrize("first", [None, [2**24 + 1]], ids=["None", "integer"])
def test_the_rows_of_a_lazy_stack_may_differ_in_type(round_trip, first):
    rows = [TensorDict(x=first and torch.tensor(first)), TensorDict(x=torch.tensor([0.5]))]
    assert lists(round_trip(lazy_stack(rows)).get("x")) == [first, [0.5]]

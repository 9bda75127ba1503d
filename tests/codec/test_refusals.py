"""Data that does not fit is refused whole, with a message that shows the way out."""

import re

import numpy as np
import pytest
import torch
from tensordict import NonTensorData

import tqasync
from tests.values import counting, jagged

INTS = torch.tensor([1, 2])
ROWS = [counting(2), counting(1)]


async def follow_advice(tq, error):
    """Start the partition again with the `declare` that the message shows."""
    advice = re.search(r"declare\('p', .*\)", str(error))[0]
    await tq.delete("p")
    await eval(advice, {"declare": tq.declare, "torch": torch})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(INTS, torch.tensor([0.5]), id="float32 into int64"),
        pytest.param(INTS, [0.5], id="a fraction into int64"),
        pytest.param((INTS << 40) + 1, [0.5], id="a fraction beside large stored integers"),
        pytest.param(INTS, [float("nan")], id="nan into int64"),
        pytest.param(INTS.byte(), [256], id="too much for uint8"),
        pytest.param(INTS.byte(), [-1], id="too little for uint8"),
        pytest.param(INTS.bool(), [2], id="2 into bool"),
        pytest.param(INTS.half(), [1e6], id="too much for float16"),
        pytest.param(INTS.float(), [1e300], id="too much for float32"),
        pytest.param(INTS.float(), [2**24 + 1], id="an integer that float32 rounds"),
        pytest.param(INTS.float(), [2**24 + 1, 0.5], id="the same beside a float"),
        pytest.param(INTS.bfloat16(), [257, 0.5], id="an integer that bfloat16 rounds"),
        pytest.param(INTS.float(), INTS.double() / 10, id="a float64 that float32 rounds"),
        pytest.param(INTS.char(), INTS.byte() + 200, id="uint8 that int8 wraps"),
        pytest.param(INTS.byte(), -INTS.char(), id="int8 that uint8 wraps"),
        pytest.param(INTS.double(), (INTS << 60) + 1, id="an int64 that float64 rounds"),
        pytest.param(INTS.float(), [1j], id="complex into real"),
        pytest.param(INTS, [2**60 + 1, 2.5], id="a fraction beside a large integer"),
        pytest.param(INTS, [2**70], id="too much for any dtype"),
        pytest.param(INTS, ["a"], id="strings into dense"),
        pytest.param(INTS, [1, None], id="None into dense"),
        pytest.param([INTS], [[0.5], []], id="a fraction into ragged int64"),
        pytest.param(counting(2, 3), counting(2, 4), id="another width"),
        pytest.param(counting(2, 3, 4), counting(2, 3, 5), id="another last axis"),
        pytest.param(counting(2, 3, 4), counting(2, 4, 5), id="two other axes"),
        pytest.param(counting(2, 3), counting(2, 3, 1), id="one more axis"),
        pytest.param(counting(2), ROWS, id="rows into numbers"),
        pytest.param(counting(2, 3), ROWS, id="ragged into dense"),
        pytest.param(ROWS, [1.0], id="numbers into ragged"),
        pytest.param([counting(2, 3)], [counting(2, 4)], id="ragged with another width"),
        pytest.param([counting(2, 3)], jagged([counting(2, 1)], 1), id="another ragged axis"),
    ],
)
async def test_a_put_that_disagrees_shows_a_declare_that_accepts_it(tq, first, second):
    await tq.put("p", {"x": first})
    before = await tq.status()
    data = {"new": ["fine"] * len(second), "x": second}
    with pytest.raises(tqasync.SchemaError, match="field 'x' of partition 'p'") as raised:
        await tq.put("p", data)
    assert await tq.status() == before
    assert (await tq.find("p")).fields == ("x",)

    await follow_advice(tq, raised.value)
    await tq.put("p", {"x": first})
    assert len(await tq.get(await tq.put("p", data))) == len(second)


@pytest.mark.parametrize(
    ("declared", "column"),
    [
        pytest.param({}, [counting(2, 3), counting(2, 4)], id="rows vary on axis 1"),
        pytest.param({}, [counting(2, 3), counting(1, 4)], id="rows vary on two axes"),
        pytest.param({}, [counting(2), torch.tensor(1.0)], id="rows of different ranks"),
        pytest.param({"dtypes": {"x": torch.int32}}, INTS << 40, id="another dtype"),
        pytest.param({"dtypes": {"x": torch.int32}}, ["a"], id="objects for a dtype"),
        pytest.param({"ragged": ["x"]}, INTS, id="numbers for ragged"),
        pytest.param({"ragged": ["x"]}, ["a"], id="objects for ragged"),
        pytest.param({"ragged": {"x": 1}}, ROWS, id="no such axis"),
        pytest.param({"ragged": {"x": 1}}, ROWS[:1], id="no such axis in one row"),
        pytest.param(
            {"ragged": {"x": 1}}, jagged([counting(2, 3), counting(1, 3)]), id="another ragged axis"
        ),
    ],
)
async def test_a_first_put_that_is_refused_shows_a_declare_that_accepts_it(tq, declared, column):
    await tq.declare("p", **declared)
    with pytest.raises(tqasync.SchemaError, match="field 'x' of partition 'p'") as raised:
        await tq.put("p", {"x": column})
    assert (await tq.status()).partitions["p"].rows == 0

    await follow_advice(tq, raised.value)
    assert len(await tq.get(await tq.put("p", {"x": column}))) == len(column)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": {"a": [1, 2], "b": [1]}}, "same length.*'a' has 2, 'b' has 1"),
        ({"data": {"a": [1, 2]}, "keys": ["k"]}, "data has 2, keys has 1"),
        ({"data": {"a": [1, 2]}, "tags": [{}]}, "data has 2, tags has 1"),
        ({"data": {"a": [1, 2]}, "keys": ["k", "k"]}, "key 'k' is repeated 2 times"),
        ({"data": {}}, "needs data, keys or tags"),
        ({"data": [{"a": 1}]}, "TensorDict or a mapping of columns, not a list"),
        ({"data": {"a": 1}}, "'a' is a single int, not a column"),
        ({"data": {"a": "text"}}, "'a' is a single str, not a column"),
        ({"data": {"a": torch.tensor(1)}}, "'a' is a single Tensor, not a column"),
        ({"data": {"a": NonTensorData("text")}}, "'a' is a single NonTensorData"),
        ({"data": {1: [1]}}, "name is a string or a tuple of strings, not 1"),
        ({"data": {"a": {"b": [1]}, ("a", "b"): [1]}}, "is given twice"),
        ({"data": {"a": [1], ("a", "b"): [1]}}, "a field cannot hold fields too"),
        ({"data": {("x", "inner"): [1]}}, "clashes with 'x'"),
        ({"data": {"a": [(INTS << 40) + 1, INTS / 4]}}, "has float32 and int64 rows"),
        ({"data": {"a": counting(2, 2).to_sparse()}}, "'a'.*sparse"),
        ({"data": {"a": torch.empty(2, device="meta")}}, "'a'.*meta tensor"),
        ({"data": {"a": [jagged(ROWS)]}}, "'a'.*nested"),
        ({"data": {"a": [{"inside": jagged(ROWS)}]}}, "'a'.*nested"),
        ({"data": {"a": np.ones(2, np.clongdouble)}}, "'a'.*torch lacks"),
        ({"tags": {"a": 1}}, "one dict per row"),
        ({"tags": 1}, "one dict per row"),
        ({"tags": [{}, {1: 2}]}, "tags of row 1.*strings for keys"),
        ({"tags": [{"a": object()}]}, "tags of row 0.*not a number, string, list or dict"),
        ({"tags": [{"a": 2**70}]}, "tags of row 0"),
    ],
)
async def test_bad_data_is_named_and_the_queue_keeps_working(tq, arguments, message):
    await tq.put("p", {"x": [1]})
    before = await tq.status()
    with pytest.raises(tqasync.SchemaError, match=message):
        await tq.put("p", **arguments)
    assert await tq.status() == before
    await tq.put("p", {"x": [2]})
    assert (await tq.get(await tq.find("p")))["x"].tolist() == [1, 2]


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
async def test_a_compressed_sparse_tensor_is_named_too(tq):
    with pytest.raises(tqasync.SchemaError, match=r"'a'.*sparse"):
        await tq.put("p", {"a": counting(2, 2).to_sparse_csr()})


async def test_an_update_is_checked_against_the_schema_too(tq):
    meta = await tq.put("p", {"x": INTS})
    with pytest.raises(tqasync.SchemaError, match=r"holds dense int64.*float32"):
        await tq.update(meta, {"x": torch.tensor([0.5, 0.5])})
    with pytest.raises(tqasync.SchemaError, match="meta has 2, data has 1"):
        await tq.update(meta, {"x": [7]})
    assert (await tq.get(meta))["x"].tolist() == [1, 2]


async def test_a_client_follows_a_schema_that_another_one_replaced(tq):
    async with tqasync.connect(tq.address) as other:
        await tq.put("p", {"x": [1]})
        await other.delete("p")
        assert (await tq.get(await tq.put("p", {"x": [0.5]})))["x"].tolist() == [0.5]
        await other.delete("p")
        await other.put("p", {"x": ["a"]})
        assert (await tq.get(await tq.put("p", {"x": [1]})))["x"] == [1]


async def test_a_dtype_that_torch_cannot_rearrange_is_named(tq):
    await tq.declare("p", ragged={"x": 1})
    row = torch.zeros(2, 3, dtype=torch.uint8).view(torch.uint1)
    with pytest.raises(tqasync.SchemaError, match="is uint1, whose items torch cannot move"):
        await tq.put("p", {"x": [row]})

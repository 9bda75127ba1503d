"""What is put comes back equal, in the kind of its field, over shared memory and over HTTP."""

import pickle
from dataclasses import dataclass

import pytest
import pytest_asyncio
import torch
from tensordict import TensorDict

import tqasync
from tests.values import ROWS, SAMPLES, assert_same, counting, jagged, objects


@dataclass
class Custom:
    value: int


pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(
    scope="module", loop_scope="module", params=[True, False], ids=["shared memory", "http"]
)
async def shared(request):
    async with tqasync.open(capacity="256MB", shared_memory=request.param) as queue:
        yield queue


@pytest_asyncio.fixture(loop_scope="module")
async def tq(shared):
    await shared.delete("p")
    return shared


async def round_trip(tq, column, **options):
    return (await tq.get(await tq.put("p", {"x": column}), **options)).get("x")


@pytest.mark.parametrize("name", SAMPLES)
async def test_a_column_comes_back_equal(tq, name):
    for _ in ("fixes the field", "meets the field"):
        assert_same(await round_trip(tq, SAMPLES[name].column), SAMPLES[name].expected)


async def test_all_kinds_stream_together_and_can_be_put_again(tq):
    expected = TensorDict({name: sample.expected for name, sample in SAMPLES.items()}, [ROWS])
    await tq.put("p", {name: sample.column for name, sample in SAMPLES.items()})
    async with tq.stream("p", task="t", fields=list(SAMPLES), batch_size=ROWS) as stream:
        batch, _ = await anext(stream)
    assert_same(batch, expected)
    assert_same(await tq.get(await tq.put("p", batch)), expected)
    assert_same(await tq.get(await tq.put("fresh", batch)), expected)


async def test_rows_cut_into_many_blobs_come_back_in_any_order(tq):
    await tq.declare("p", capacity="64KB")
    rows = [counting(n * 7 % 90, 2) for n in range(40)]
    dense, words = counting(40, 30), ["w" * n for n in range(40)]
    meta = await tq.put("p", {"rows": rows, "dense": dense, "words": words})
    order = [39, 0, 1, 2, 17, 17, 5, 38]
    batch = await tq.get(meta[order])
    assert_same(batch["rows"], jagged([rows[i] for i in order]))
    assert_same(batch["dense"], dense[order])
    assert_same(batch.get("words"), objects([words[i] for i in order]))


async def test_a_tensor_may_have_more_axes_than_an_array_of_numpy_1(tq):
    column = torch.arange(2).view(2, *[1] * 32)
    assert torch.equal(await round_trip(tq, column), column)


async def test_a_batch_large_enough_for_the_copying_threads_is_whole(tq):
    column = torch.arange(5_000_001, dtype=torch.int32).view(3, -1)
    assert torch.equal(await round_trip(tq, column), column)


async def test_a_ragged_field_is_jagged_whatever_the_lengths(tq):
    for lengths in ([3, 3], [3, 2], [3]):
        rows = [counting(n) for n in lengths]
        assert_same(await round_trip(tq, rows), jagged(rows))


async def test_a_plain_tensor_in_a_field_declared_ragged_is_jagged(tq):
    await tq.declare("p", ragged=["x"])
    for width in (3, 5):
        assert_same(await round_trip(tq, counting(2, width)), jagged(counting(2, width).unbind()))


@pytest.mark.parametrize("axis", [0, 1, 2])
async def test_any_axis_can_be_the_ragged_one(tq, axis):
    await tq.declare("p", ragged={"x": axis})
    rows = [counting(n, 2, 3).movedim(0, axis) for n in (4, 0, 1)]
    for column, expected in (
        (rows, rows),
        (rows[:1], rows[:1]),
        ([row.numpy() for row in rows], rows),
        (jagged(rows, axis), rows),
        (torch.stack([rows[0], -rows[0]]), [rows[0], -rows[0]]),
    ):
        assert_same(await round_trip(tq, column), jagged(expected, axis))

    expected = torch.full((3, *rows[0].shape), -1.0)
    for target, row in zip(expected, rows, strict=True):
        target.narrow(axis, 0, row.shape[axis]).copy_(row)
    assert_same(await round_trip(tq, rows, pad={"x": -1}), expected)


@pytest.mark.parametrize("axis", [0, 1])
async def test_torch_pads_a_jagged_tensor_to_its_longest_row(tq, axis):
    await tq.declare("p", ragged={"x": axis})
    rows = [counting(n, 2).movedim(0, axis) for n in (5, 1)]
    assert (await round_trip(tq, rows)).to_padded_tensor(0).shape == (2, *rows[0].shape)


async def test_ragged_fields_of_equal_lengths_combine_though_written_apart(tq):
    meta = await tq.put("p", {"logp": [[0.5, 1.5], [2.5]], "other": [[1], [2, 3]]})
    await tq.update(meta, {"mask": [[True, False], [True]]})
    batch = await tq.get(meta)
    for copy in (batch, pickle.loads(pickle.dumps(batch))):
        assert (copy["logp"] * copy["mask"]).values().tolist() == [0.5, 0, 2.5]
    assert batch["other"].offsets().tolist() == [0, 1, 3]


async def test_pad_fills_only_the_fields_that_it_names(tq):
    rows = [[1, 2], [], [3]]
    await tq.put("p", {"a": {"ids": rows}, "mask": [[True], [], []], "rest": rows})
    pad = {("a", "ids"): -100, "mask": False}
    async with tq.stream(
        "p", task="t", fields=["a", "mask", "rest"], batch_size=3, pad=pad
    ) as stream:
        batch, _ = await anext(stream)
    assert_same(batch["a", "ids"], torch.tensor([[1, 2], [-100, -100], [3, -100]]))
    assert_same(batch["mask"], torch.tensor([[True], [False], [False]]))
    assert batch["rest"].is_nested


@pytest.mark.parametrize(
    ("pad", "message"),
    [
        ({"x": 0.5}, "'x' is int64, so it cannot be padded with 0.5"),
        ({"x": 2**70}, "'x' is int64, so it cannot be padded"),
        ({"x": "0"}, "must be a number"),
        ({"y": 0}, "pad names 'y'"),
        (0, "pad must map fields to values"),
    ],
)
async def test_a_pad_value_that_cannot_be_used_is_refused(tq, pad, message):
    with pytest.raises(tqasync.ConfigError, match=message):
        await round_trip(tq, [[1, 2], [3]], pad=pad)


async def test_a_nested_key_selects_a_leaf_or_all_below_it(tq):
    meta = await tq.put("p", {("a", "b", "c"): [1], "a": {"d": [2]}, "a.d": [3]})
    assert meta.fields == (("a", "b", "c"), ("a", "d"), "a.d")
    assert set((await tq.get(meta, ["a"])).keys(True, True)) == {("a", "b", "c"), ("a", "d")}
    assert_same(await tq.get(meta, [("a", "d")]), TensorDict({"a": {"d": [2]}}, [1]))


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [
        (torch.float64, [0.1, 1e300]),
        (torch.float32, [0.1]),
        (torch.float32, [1, True]),
        (torch.bfloat16, [0.1, float("-inf")]),
        (torch.float8_e4m3fn, [0.5, 448]),
        (torch.int8, [-128, 127]),
        (torch.int32, [2.0]),
        (torch.uint64, [2**64 - 1]),
        (torch.bool, [0, 1]),
        (torch.complex128, [0.1, 2j]),
    ],
)
async def test_python_numbers_take_the_dtype_of_their_field(tq, dtype, numbers):
    expected = torch.tensor(numbers, dtype=dtype)
    await tq.put("p", {"x": expected})
    await tq.declare("p", dtypes={"rows": dtype})
    async with tqasync.connect(tq.address) as other:  # which has not seen the schema
        assert_same(await round_trip(other, numbers), expected)
        meta = await other.put("p", {"rows": [numbers, []]})
    assert_same((await tq.get(meta))["rows"], jagged([expected, expected[:0]]))


@pytest.mark.parametrize("column", [[-1, 2**63 + 1], [[-1, 2**63 + 1]], [[-1], [2**63 + 1]]])
async def test_integers_that_no_dtype_holds_are_never_rounded(tq, column):
    assert_same(await round_trip(tq, column), objects(column))


async def test_integers_past_int64_make_a_uint64_field(tq):
    rows = [[1], [2**64 - 1]]
    assert (await round_trip(tq, rows, pad={"x": 2**63})).tolist() == rows


async def test_a_field_declared_as_objects_takes_the_rows_of_a_tensor(tq):
    await tq.declare("p", dtypes={"x": object})
    for column in (counting(2, 3), jagged([counting(2), counting(1)])):
        assert_same(await round_trip(tq, column), objects(column.unbind()))


async def test_an_object_field_stays_one_whatever_a_later_put_holds(tq):
    for column in (["a", None], [1, 2], [[1], [2, 3]], [counting(2), counting(2)]):
        assert_same(await round_trip(tq, column), objects(column))


@pytest.mark.parametrize("length", [4, 500_000])
async def test_the_caller_may_change_what_it_put_and_what_it_got(tq, length):
    data = {"dense": torch.ones(2, length), "rows": [torch.ones(length), torch.ones(1)]}
    data["inside"] = [{"t": torch.ones(2)}, None]
    meta = await tq.put("p", data)
    for tensor in (data["dense"], *data["rows"], data["inside"][0]["t"]):
        tensor.zero_()

    for _ in range(2):
        batch = await tq.get(meta)
        for tensor in (batch["dense"], batch["rows"].values(), batch["inside"][0]["t"]):
            assert tensor.eq(1).all()
            tensor.zero_()


async def test_a_batch_outlives_its_rows_and_its_queue(shared_memory):
    async with tqasync.open(capacity="16MB", shared_memory=shared_memory) as tq:
        batch = await tq.get(await tq.put("p", {"x": counting(2, 100_000)}))
        await tq.clear("p")
        await tq.put("p", {"x": torch.zeros(2, 100_000)})
    assert_same(batch["x"].add_(1), counting(2, 100_000) + 1)


async def test_only_clients_that_allow_it_pickle_and_unpickle(tq):
    column = [Custom(1), {"deep": Custom(2)}]
    with pytest.raises(tqasync.SchemaError, match=r"'x'.*Custom.*allow_pickle=True"):
        await tq.put("p", {"x": column})
    async with tqasync.connect(tq.address, allow_pickle=True) as trusting:
        meta = await trusting.put("p", {"x": column, "plain": ["a", "b"]})
        assert_same((await trusting.get(meta)).get("x"), objects(column))
        with pytest.raises(tqasync.SchemaError, match=r"'x'.*cannot be pickled"):
            await trusting.put("p", {"x": [lambda: None]})
    with pytest.raises(tqasync.ConfigError, match=r"'x'.*allow_pickle=True"):
        await tq.get(meta)
    assert (await tq.get(meta, ["plain"]))["plain"] == ["a", "b"]

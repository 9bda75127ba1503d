"""A field whose type was inferred widens, and a strict one takes what converts without loss."""

import asyncio
import logging
from uuid import uuid4

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass

import tqasync
from tests.values import assert_same, counting, jagged, objects

INT64, FLOAT32, FLOAT64 = torch.int64, torch.float32, torch.float64


async def put_each(tq, columns, **options):
    for column in columns:
        await tq.put("p", {"x": column})
    return (await tq.get(await tq.find("p"), **options)).get("x")


def ragged(rows, dtype):
    return jagged([torch.tensor(row, dtype=dtype) for row in rows])


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def expected_column(values, dtype):
    if dtype is object:
        return objects(values)
    return ragged(values, dtype) if type(values[0]) is list else torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize("order", ["forwards", "backwards", "at once"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([True, 2], INT64),
        ([True, 0.5], FLOAT32),
        ([0, 0.5], FLOAT32),
        ([True, 1], INT64),
        ([True, 1.0], FLOAT32),
        ([0, 1.0], FLOAT32),
        ([2**24 + 1, 1.0], FLOAT64),
        ([[0], [1.0]], FLOAT32),
        ([[True], [0]], INT64),
        ([2**24, 0.5], FLOAT32),
        ([2**24 + 1, 0.5], FLOAT64),
        ([1 - 2**53, 0.5], FLOAT64),
        ([0.5, 1e300], FLOAT64),
        ([0.5, 1j], torch.complex64),
        ([2**53 + 1, 0.5], object),
        ([-1, 2**63], object),
        ([1, 2**70], object),
        ([0.5, None], object),
        ([12, "x + 1"], object),
        ([1, [1]], object),
        ([[], [5, 6]], INT64),
        ([[], [True]], torch.bool),
        ([[], [0.5]], FLOAT32),
        ([[1], [], [0.5, 2]], FLOAT32),
        ([[2**24 + 1], [0.5]], FLOAT64),
        ([[2**53 + 1], [0.5]], object),
        ([[], 5], object),
        ([[], ["a"]], object),
        ([[1], None], object),
        ([[[1, 2]], [[1, 2, 3]]], object),
        ([[[1, 2]], [1]], object),
        ([[[1, 2]], [[3], [4, 5, 6]]], object),
        ([[[1, 2]], [{3: 4, 5: 6}]], object),
        ([[[1, 2]], [[3, 4], [5, 6]]], INT64),
        ([[[[1], [2]]], [[[0.5], [4]]]], FLOAT32),
    ],
    ids=str,
)
async def test_values_get_the_narrowest_type_that_holds_them_all(tq, values, dtype, order):
    values = values[::-1] if order == "backwards" else values
    columns = [values] if order == "at once" else [[value] for value in values]
    assert_same(await put_each(tq, columns), expected_column(values, dtype))


async def test_an_empty_row_takes_the_shape_of_later_ones(tq):
    pairs = torch.tensor([[1, 2]])
    assert_same(await put_each(tq, [[[]], [[[1, 2]]], [[]]]), jagged([pairs[:0], pairs, pairs[:0]]))


async def test_numpys_numbers_widen_as_pythons_do(tq):
    columns = [[np.bool_(True)], [np.int32(7)], [np.float64(0.1)]]
    assert_same(await put_each(tq, columns), torch.tensor([1, 7, 0.1], dtype=FLOAT64))


@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
@pytest.mark.parametrize("form", ["one put", "two puts", "one row", "two rows", "nested"])
@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ([7, np.float64(0.1)], FLOAT64),
        ([0.5, np.float64(0.1)], FLOAT64),
        ([0.5, np.complex128(0.1j)], torch.complex128),
        ([0.1, np.float32(0.5)], FLOAT32),
        ([0.1, np.float16(0.5)], FLOAT32),
        ([0.1, np.int64(7)], FLOAT32),
        ([2**24 + 1, np.float32(0.5)], FLOAT64),
        ([300, np.int8(7)], INT64),
        ([1, np.int8(7)], INT64),
        ([1, np.float16(1)], FLOAT32),
        ([1, np.float64(1)], FLOAT64),
        ([0.5, np.float16(0.5)], FLOAT32),
        ([0.5, np.float64(0.5)], FLOAT64),
    ],
    ids=str,
)
async def test_pythons_and_numpys_numbers_mix_in_any_order(tq, numbers, dtype, form, step):
    first, second = numbers[::step]
    columns = {
        "one put": [[first, second]],
        "two puts": [[first], [second]],
        "one row": [[[first, second]]],
        "two rows": [[[first], [second]]],
        "nested": [[[[first]]], [[[second]]]],
    }
    got = await put_each(tq, columns[form])
    flat = got.values().flatten() if got.is_nested else got
    assert_same(flat, torch.tensor(np.array([first, second])).to(dtype))


@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
@pytest.mark.parametrize("other", [[], [0.5]], ids=str)
async def test_a_row_of_doubles_keeps_its_digits_beside_a_list(tq, other, step):
    column = [other, torch.tensor([0.1], dtype=FLOAT64)][::step]
    assert_same(await put_each(tq, [column]), ragged([other, [0.1]][::step], FLOAT64))


@pytest.mark.parametrize("half", [[np.float16(0.5)], torch.tensor([0.5]).bfloat16()])
async def test_an_inferred_field_rounds_no_further_than_float32(tq, half):
    assert_same(await put_each(tq, [[True], half, [1234.5678]]), torch.tensor([1, 0.5, 1234.5678]))


async def test_tensors_widen_a_field_that_was_inferred(tq):
    large = torch.tensor([2**24 + 1])
    columns = [[1], torch.tensor([2]), torch.tensor([3]), large, torch.tensor([0.5])]
    assert_same(await put_each(tq, columns), torch.tensor([1, 2, 3, 2**24 + 1, 0.5], dtype=FLOAT64))


@pytest.mark.parametrize("wrap", [np.array, lambda row: torch.tensor(row, dtype=FLOAT64)])
async def test_an_array_of_doubles_widens_a_field_of_pythons_floats(tq, wrap):
    columns = [[0.25], wrap([0.5]), [0.1]]
    assert_same(await put_each(tq, columns), torch.tensor([0.25, 0.5, 0.1], dtype=FLOAT64))


async def test_a_field_keeps_its_dtype_where_the_only_wider_type_is_objects(tq):
    expected = torch.tensor([2**63, 1], dtype=torch.uint64)
    assert_same(await put_each(tq, [[2**63], [1]]), expected)


async def test_an_object_array_is_not_converted_to_narrower_numbers(tq):
    column = await put_each(tq, [[0], np.array([1.0], dtype=object)])
    assert list(map(repr, column.tolist())) == ["0", "1.0"]


async def test_a_field_that_is_declared_ragged_reads_objects_as_pythons_lists(tq):
    await tq.declare("p", ragged=["x"])
    rows = [[1], [0.1, 0.2], [0.3]]
    assert_same(await put_each(tq, [objects([row]) for row in rows]), ragged(rows, FLOAT32))


async def test_a_widened_field_can_be_padded(tq):
    padded = await put_each(tq, [[[]], [[1, 2]], [[0.5]]], pad={"x": -1})
    assert_same(padded, torch.tensor([[-1, -1], [1, 2], [0.5, -1]]))


async def test_each_widening_logs_one_line(tq, caplog):
    await put_each(tq, [[[]], [[1]], [[2**30]], [[0.5]], [[0.25]], [None], ["a"]])
    first, second = warnings_in(caplog)
    assert "'x' of partition 'p' widens from ragged int64" in first
    assert "to ragged float64" in first
    assert "to objects" in second


async def test_an_update_widens_too(tq):
    meta = await tq.put("p", {"x": [1, 2, 3]})
    await tq.update(meta[[1]], {"x": [0.5]})
    assert_same((await tq.get(meta))["x"], torch.tensor([1, 0.5, 3]))


async def test_a_client_with_an_old_schema_changes_no_value(tq):
    async with tqasync.connect(tq.address) as other:
        await tq.put("p", {"x": [2**60]})
        await other.delete("p")
        await other.put("p", {"x": [1]})
        await tq.put("p", {"x": [2**60 + 1]})  # which its cached schema would take unannounced
        assert_same(await put_each(other, [[0.5]]), objects([1, 2**60 + 1, 0.5]))


async def test_concurrent_puts_of_several_types_log_each_widening_once(tq, caplog):
    values = [0, 0.5, True, 3] * 20
    await tq.put("p", {"x": [7]})
    metas = await asyncio.gather(*(tq.put("p", {"x": [value]}) for value in values))
    assert [(await tq.get(meta))["x"].item() for meta in metas] == values
    assert len(warnings_in(caplog)) == 1


async def test_ranks_get_one_type_for_a_step_that_was_formed_before_a_widening(tq):
    await tq.put("p", {"x": [1, 2]})
    first, second = (
        tq.stream("p", task="t", fields=["x"], batch_size=1, rank=tqasync.Rank(rank, 2))
        for rank in range(2)
    )
    async with first:
        assert_same((await anext(first))[0]["x"], torch.tensor([1]))
        await tq.put("p", {"x": [3, 0.5]})
        async with second:
            assert_same((await anext(second))[0]["x"], torch.tensor([2]))
            (one, _), (other, _) = await asyncio.gather(anext(first), anext(second))
    assert_same(torch.cat([one["x"], other["x"]]), torch.tensor([3, 0.5]))


async def test_a_task_that_balances_by_a_field_is_told_when_that_loses_its_lengths(tq):
    await tq.put("p", {"x": [[1], [2, 3]]})
    async with tq.stream("p", task="t", fields=["x"], batch_size=2, balance="x") as stream:
        await anext(stream)
        await tq.put("p", {"x": [[4], None]})
        with pytest.raises(tqasync.ConfigError, match=r"cannot balance by 'x'.*holds objects"):
            await anext(stream)


async def test_a_checkpoint_keeps_the_earlier_types_and_the_right_to_widen(tq, tmp_path):
    await put_each(tq, [[True], [2**24 + 1]])
    await tq.checkpoint(tmp_path)
    async with tqasync.open(restore=tmp_path) as restored:
        expected = torch.tensor([1, 2**24 + 1, 0.5], dtype=FLOAT64)
        assert_same(await put_each(restored, [[0.5]]), expected)


# Strict fields


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (torch.tensor([1]), torch.tensor([2], dtype=torch.int32), torch.tensor([1, 2])),
        (torch.tensor([1]).int(), torch.tensor([2]), torch.tensor([1, 2]).int()),
        (torch.tensor([1]), np.array([2.0]), torch.tensor([1, 2])),
        (torch.ones(1), torch.tensor([0.5]).bfloat16(), torch.tensor([1, 0.5])),
        (torch.ones(1).bfloat16(), torch.tensor([0.5]), torch.tensor([1, 0.5]).bfloat16()),
        (torch.ones(1), torch.tensor([torch.nan]).double(), torch.tensor([1, torch.nan])),
        ([torch.tensor([5])], [torch.tensor([])], ragged([[5], []], INT64)),
        ([torch.tensor([5])], torch.tensor([[]]), ragged([[5], []], INT64)),
        ([torch.tensor([])], [torch.tensor([5])], ragged([[], [5]], INT64)),
        ([torch.tensor([]), torch.tensor([5])], [[]], ragged([[], [5], []], INT64)),
        ([counting(1, 2)], [torch.tensor([])], jagged([counting(1, 2), counting(0, 2)])),
        ([counting(1)], counting(1, 3), jagged([counting(1), counting(3)])),
        (counting(1, 2), [counting(2)], torch.cat([counting(1, 2)] * 2)),
        (counting(1, 2), [[0, 1]], torch.cat([counting(1, 2)] * 2)),
        (["a"], counting(1, 2), objects(["a", counting(2)])),
    ],
)
async def test_a_strict_field_takes_what_converts_without_loss(tq, caplog, first, second, expected):
    assert_same(await put_each(tq, [first, second]), expected)
    assert warnings_in(caplog) == []


async def test_tensors_after_empty_rows_make_the_field_strict(tq):
    with pytest.raises(tqasync.SchemaError, match="holds ragged int64"):
        await put_each(tq, [[[]], [torch.tensor([5])], [[0.5]]])


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_declared_dtype_is_strict(tq, when):
    if when == "after":
        await tq.put("p", {"x": [1]})
    await tq.declare("p", dtypes={"x": INT64})
    with pytest.raises(tqasync.SchemaError, match="holds dense int64"):
        await put_each(tq, [[2], [0.5]])


async def test_a_dtype_can_be_declared_after_empty_rows(tq):
    await tq.put("p", {"x": [[]]})
    await tq.declare("p", dtypes={"x": torch.float16})
    assert_same(await put_each(tq, [[[]], [[1]]]), ragged([[], [], [1]], torch.float16))


async def test_a_field_that_is_declared_ragged_widens_only_in_its_dtype(tq):
    await tq.declare("p", ragged=["x"])
    assert_same(await put_each(tq, [[[1]], [[0.5]]]), ragged([[1], [0.5]], FLOAT32))
    with pytest.raises(tqasync.SchemaError, match="this write has objects"):
        await tq.put("p", {"x": [None]})


@pytest.mark.parametrize(("axis", "counted"), [(-1, 2), (-2, 1), (-3, 0)])
async def test_a_ragged_axis_may_count_from_the_end(tq, axis, counted):
    await tq.declare("p", ragged={"x": axis})
    rows = [counting(length, 2, 3).movedim(0, counted) for length in (0, 4, 1, 1, 5)]
    columns = [[torch.tensor([])], rows[1:3], rows[3][None], jagged(rows[4:], counted)]
    assert_same(await put_each(tq, columns), jagged(rows, counted))


# Arrays of objects, and lazy stacks


async def test_a_masked_number_never_comes_back_as_a_number(tq):
    masked = np.ma.array([1, 2], mask=[False, True])
    with pytest.raises(tqasync.SchemaError, match="MaskedArray, which needs pickle"):
        await tq.put("p", {"x": [masked]})
    assert_same(await put_each(tq, [masked]), objects([1, None]))


async def test_an_object_array_holds_objects_whatever_came_before(tq):
    array = np.array([0.1, 1234.5678], dtype=object)
    assert_same(await put_each(tq, [[0.5], array]), objects([0.5, 0.1, 1234.5678]))


@pytest.mark.parametrize("dtype", [object, str])
@pytest.mark.parametrize("words", [["a"], ["a", "b", "c"], [["a", "b"], ["c", "d"]]])
async def test_an_array_of_strings_in_a_tensordict_is_one_value_for_each_row(tq, words, dtype):
    data = TensorDict({"x": np.array(words, dtype=dtype)}, batch_size=len(words))
    assert_same((await tq.get(await tq.put("p", data))).get("x"), objects(words))


@pytest.mark.parametrize(
    ("rearrange", "outcome"),
    [
        (lambda batch: batch[1:], "each row gets the whole array"),
        (lambda batch: batch[:1], "each row gets the whole array"),
        (lambda batch: torch.cat([batch, batch]), "each row gets the whole array"),
        (lambda batch: torch.stack(list(batch)), "each row gets the whole array"),
        (lambda batch: batch[[2, 0, 1]], "in the wrong rows if the batch was shuffled"),
    ],
    ids=["slice", "one row", "cat", "stack", "shuffle"],
)
async def test_an_array_that_a_tensordict_does_not_index_warns_once(tq, caplog, rearrange, outcome):
    name, array = uuid4().hex, np.array(["0", "1", "2"])

    def batch_with(column):
        return rearrange(TensorDict({name: column, "n": torch.arange(3)}, batch_size=3))

    advised = await tq.get(await tq.put("p", batch_with(NonTensorStack(*array.tolist()))))
    assert list(map(int, advised[name])) == advised["n"].tolist()
    assert warnings_in(caplog) == []
    for _ in range(2):
        await tq.put("p", batch_with(array))
    (warning,) = warnings_in(caplog)
    assert f"field {name!r}" in warning
    assert f"{outcome}: build the TensorDict with `NonTensorStack(*array.tolist())`" in warning


async def test_rows_may_share_an_array_of_strings_without_a_warning(tq, caplog):
    column = objects([np.array(["system", "user"])] * 4)
    assert_same(await put_each(tq, [column]), column)
    assert warnings_in(caplog) == []


async def put_stacks(tq, stacks):
    for rows in stacks:
        await tq.put("p", lazy_stack([TensorDict(row) for row in rows]))
    return await tq.get(await tq.find("p"))


@pytest.mark.parametrize("cut", [1, 2, 3])
@pytest.mark.parametrize(
    ("shapes", "join"),
    [
        ([(2,), (2,), (2,)], torch.stack),
        ([(), (), ()], torch.stack),
        ([(2,), (2,), (3,)], jagged),
        ([(2,), (0,), (3,)], jagged),
        ([(3, 2), (3, 2), (3, 5)], lambda rows: jagged(rows, 1)),
        ([(3, 2), (3, 1), (4, 5)], objects),
        ([(2,), (2,), (2, 1)], objects),
    ],
)
async def test_lazy_stacks_give_one_type_however_their_rows_are_cut(tq, shapes, join, cut):
    tensors = [counting(*shape) + index for index, shape in enumerate(shapes)]
    rows = [{"obs": {"x": tensor}, "text": f"row {tensor.shape}"} for tensor in tensors]
    batch = await put_stacks(tq, filter(None, [rows[:cut], rows[cut:]]))
    assert_same(batch.get(("obs", "x")), join(tensors))
    assert_same(batch.get("text"), objects([row["text"] for row in rows]))


async def test_rows_of_a_lazy_stack_count_their_length_once_the_field_is_ragged(tq):
    await put_stacks(tq, [[{"x": counting(6)}] * 2, [{"x": counting(1)}] * 2])
    options = {"balance": "x", "max_tokens": 5, "batch_size": 4}
    with pytest.raises(tqasync.ConfigError, match="up to 6 long"):
        async with tq.stream("p", task="t", fields=["x"], **options) as stream:
            await anext(stream)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("shape", [(-1,), (-1, 3), (3, -1)], ids=str)
async def test_an_empty_row_of_a_lazy_stack_fixes_no_dtype(tq, shape, step):
    empty, *full = ([length if size < 0 else size for size in shape] for length in range(3))
    rows = [torch.zeros(empty), *(torch.full(each, 2**24 + 1) for each in full)][::step]
    batch = await put_stacks(tq, [[{"x": row}] for row in rows])
    assert_same(batch["x"], jagged([row.long() for row in rows], shape.index(-1)))


async def test_the_dtype_of_a_lazy_stack_is_strict(tq):
    with pytest.raises(tqasync.SchemaError, match="holds dense int64"):
        await put_stacks(tq, [[{"x": torch.tensor([1])}], [{"x": torch.tensor([0.5])}]])


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2), (0, 2, 1)])
async def test_a_key_that_only_some_rows_have_is_none_in_the_others(tq, order):
    text, picture = {"n": torch.tensor(0)}, {"n": torch.tensor(1), "pixels": counting(2)}
    stacks = [[[text, text], [picture, picture], [picture, text]][index] for index in order]
    expected = objects([row.get("pixels") for rows in stacks for row in rows])
    async with tq.stream("p", task="t", fields=["n", "pixels"], batch_size=6) as stream:
        assert_same((await put_stacks(tq, stacks)).get("pixels"), expected)
        batch, meta = await anext(stream)
    assert_same(batch[np.argsort(meta.ids).tolist()].get("pixels"), expected)


async def test_a_stage_that_leaves_out_a_key_does_not_make_other_rows_ready(tq):
    meta = await tq.put("p", {"n": [0, 1, 2]})
    scored = lazy_stack([TensorDict(a=torch.ones(1), b=torch.ones(1)), TensorDict(a=torch.ones(1))])
    await tq.update(meta[[0, 1]], scored)
    assert (await tq.find("p", fields=["b"])).ids == meta.ids[:2]


async def test_a_lazy_stack_of_a_tensorclass_is_read_row_by_row(tq):
    @tensorclass
    class Sample:
        ids: torch.Tensor

    rows = [counting(2), counting(3)]
    meta = await tq.put("p", lazy_stack([Sample(ids=row) for row in rows]))
    assert_same((await tq.get(meta))["ids"], jagged(rows))

"""Rows of a lazy stack may lack a key, or hold None where others nest keys."""

import asyncio

import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tqasync
from tests.values import assert_same, counting, jagged, objects


def stack(*rows):
    return lazy_stack([TensorDict(row | {"other": 0}) for row in rows])


async def by_meta(tq, meta, data):
    await tq.update(meta, data)


async def by_keys(tq, meta, data):
    await tq.put("p", data, keys=meta.keys)


@pytest.mark.parametrize("write", [by_meta, by_keys])
@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        (["a", "b", "c"], "new", objects(["a", "new", "c"])),
        (["a", "b", "c"], None, objects(["a", None, "c"])),
        ([1, 2, 3], torch.tensor(7), torch.tensor([1, 7, 3])),
        ([1, 2, 3], torch.tensor(0.5), torch.tensor([1, 0.5, 3])),
        ([1, 2, 3], "new", objects([1, "new", 3])),
        (torch.ones(3, 2), torch.zeros(2), torch.tensor([[1.0, 1], [0, 0], [1, 1]])),
        ([counting(1)] * 3, counting(4), jagged([counting(1), counting(4), counting(1)])),
        ([counting(1)] * 3, counting(0), jagged([counting(1), counting(0), counting(1)])),
    ],
)
async def test_a_row_that_lacks_a_key_keeps_its_value(tq, write, before, value, after):
    meta = await tq.put("p", {"x": before}, keys=["a", "b", "c"])
    await write(tq, meta, stack({}, {"x": value}, {}))
    assert_same((await tq.get(meta)).get("x"), after)
    await tq.clear(meta)
    assert (await tq.status()).partitions["p"].bytes == 0


@pytest.mark.parametrize("length", [1, 100_000], ids=["small", "reserved"])
async def test_a_row_that_has_no_value_to_keep_is_none(tq, length):
    value = torch.ones(length)
    await tq.put("p", stack({"x": value * 2}), keys=["kept"])
    await tq.put("p", stack({}), keys=["lacking"])
    meta = await tq.put("p", stack({}, {}, {}, {"x": value}), keys=["kept", "lacking", "a", "b"])
    assert_same((await tq.get(meta)).get("x"), objects([value * 2, None, None, value]))


async def test_a_strict_field_is_never_none(tq):
    meta = await tq.put("p", {"other": [0, 0]})
    await tq.update(meta[0], {"x": torch.ones(1)})
    with pytest.raises(tqasync.SchemaError, match=r"dtypes=\{'x': object\}"):
        await tq.update(meta, stack({"x": torch.tensor(2.0)}, {}))
    assert (await tq.get(meta[0]))["x"].tolist() == [1]


async def test_a_cleared_row_needs_no_value_to_keep(tq):
    meta = await tq.put("p", {"x": torch.ones(3)})
    await tq.clear(meta[0])
    await tq.update(meta, stack({}, {"x": torch.tensor(2.0)}, {}))
    assert_same((await tq.get(meta[1:]))["x"], torch.tensor([2.0, 1]))


async def test_concurrent_puts_that_leave_out_each_others_rows_both_count(tq):
    meta = await tq.put("p", {"x": torch.zeros(6), "other": [0] * 6}, keys=list("abcdef"))
    one = {"x": torch.tensor(1.0)}
    stacks = [stack(one, {}), stack({}, one)]
    await asyncio.gather(
        *(by_keys(tq, meta[at : at + 2], each) for each in stacks for at in (0, 2))
    )
    assert_same((await tq.get(meta))["x"], torch.tensor([1.0, 1, 1, 1, 0, 0]))


async def test_a_kept_value_outlasts_a_restart(tmp_path):
    settings = {"storage": f"file://{tmp_path}/blobs", "state_dir": tmp_path / "state"}
    async with tqasync.open(**settings) as tq:
        meta = await tq.put("p", {"x": torch.ones(2), "y": ["a", "b"]})
        await tq.update(meta, stack({"x": torch.tensor(2.0)}, {"y": "c"}))
    async with tqasync.open(**settings) as tq:
        batch = await tq.get(await tq.find("p"))
    assert (batch["x"].tolist(), list(batch["y"])) == ([2, 1], ["a", "c"])


@pytest.mark.parametrize("cut", [1, 2, 3])
@pytest.mark.parametrize(
    "value", [counting(2), {"pixels": counting(2), "size": {"unit": "px"}}], ids=["tensor", "dict"]
)
async def test_a_key_may_be_none_in_some_rows(tq, value, cut):
    rows = [{"mm": None}, {"mm": value}, {"mm": value}]
    for part in filter(None, [rows[:cut], rows[cut:]]):
        meta = await tq.put("p", stack(*part))
        assert set(meta.fields) == {"mm", "other"}
    assert_same((await tq.get(await tq.find("p"))).get("mm"), objects([None, value, value]))


async def test_a_none_stands_for_the_fields_that_are_already_nested_in_its_key(tq):
    nested = {"mm": {"pixels": counting(2), "size": {"unit": "px"}}}
    for rows in ([nested], [{"mm": None}], [{"mm": None}, nested, {}]):
        await tq.put("p", stack(*rows))
    batch = await tq.get(await tq.find("p"))
    assert_same(batch.get(("mm", "pixels")), objects([counting(2), None, None, counting(2), None]))
    assert_same(batch.get(("mm", "size", "unit")), objects(["px", None, None, "px", None]))


async def test_none_replaces_nested_values_which_a_lacking_key_keeps(tq):
    meta = await tq.put("p", stack(*[{"mm": {"a": "old", "b": "old"}}] * 3))
    await tq.update(meta, stack({"mm": None}, {}, {"mm": {"a": "new"}}))
    batch = (await tq.get(meta))["mm"]
    assert (list(batch["a"]), list(batch["b"])) == ([None, "old", "new"], [None, "old", "old"])


async def test_a_value_beside_nested_fields_is_refused(tq):
    await tq.put("p", stack({"mm": {"a": "text"}}))
    with pytest.raises(tqasync.SchemaError, match="clashes with"):
        await tq.put("p", stack({"mm": counting(2)}, {"mm": None}))
    with pytest.raises(tqasync.SchemaError, match="clashes with"):
        await tq.put("q", {"mm": objects([1]), ("mm", "a"): objects([2])})

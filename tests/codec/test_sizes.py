"""A write that can never fit is refused before it is copied, and one may have many fields."""

import pytest
import torch
from PIL import Image
from tensordict import TensorDict, lazy_stack

import tqasync

HUGE = torch.zeros(1, 1).expand(2**10, 2**32)  # 16 TiB, if it were copied
COLUMNS = {
    "tensor": lambda: HUGE,
    "array": HUGE.numpy,
    "rows": lambda: list(HUGE),
    "the last row": lambda: [torch.zeros(1)] * (len(HUGE) - 1) + [HUGE[0]],
    "rows after None": lambda: [None, *HUGE[1:]],
    "inside objects": lambda: [{"pixels": [row]} for row in HUGE],
    "a TensorDict": lambda: TensorDict(inner=HUGE, batch_size=len(HUGE)),
    "a lazy stack": lambda: lazy_stack([TensorDict(inner=row) for row in HUGE]),
    "strings": lambda: ["é" * 2**26] * len(HUGE),
    "images": lambda: [Image.new("RGB", (4096, 4096))] * len(HUGE),
}
NEVER = "can never fit in partition 'p'"


@pytest.mark.parametrize("form", COLUMNS)
async def test_a_put_an_update_and_a_groups_put_are_refused_before_a_copy(tq, form):
    data = {"x": COLUMNS[form]()}
    with pytest.raises(tqasync.Full, match=NEVER):
        await tq.put("p", data)
    meta = await tq.put("p", {"n": range(len(HUGE))})
    with pytest.raises(tqasync.Full, match=NEVER):
        await tq.update(meta, data)
    with pytest.raises(tqasync.Full, match=NEVER):
        await tq.put("p", data, groups=["a"] * len(HUGE), group_size=len(HUGE))
    async with tq.group("p", "b") as group:
        with pytest.raises(tqasync.Full, match=NEVER):
            await group.put(data)


def test_the_blocking_queue_refuses_it_too_and_for_a_field_that_it_knows():
    with tqasync.sync.open(capacity="1MB") as tq:
        tq.declare("p", ragged=["x"])
        for _ in range(3):
            meta = tq.put("p", {"x": torch.zeros(1, 2)})
        with pytest.raises(tqasync.Full, match=NEVER):
            tq.put("p", {"x": HUGE})
        with pytest.raises(tqasync.Full, match=NEVER):
            tq.update(meta, {"x": HUGE[:1]})


@pytest.mark.parametrize("declarer", ["the writer", "another client"])
async def test_an_expanded_tensor_that_fits_once_converted_is_taken(declarer):
    async with tqasync.open(capacity="8MB") as tq, tqasync.connect(tq.address) as other:
        await (tq if declarer == "the writer" else other).declare("p", dtypes={"x": torch.uint8})
        meta = await tq.put("p", {"x": torch.ones(1, 1, dtype=torch.int64).expand(1, 2**22)})
        assert (await tq.get(meta))["x"].sum() == 2**22


@pytest.mark.parametrize("first", [[[]], [1]], ids=str)
async def test_rows_that_fit_once_their_field_has_widened_are_taken(tq, first):
    await tq.declare("p", capacity="32MB")
    await tq.put("p", {"x": first})
    meta = await tq.put("p", {"x": [torch.ones(1, dtype=torch.uint8).expand(2**24)]})
    assert (await tq.get(meta))["x"][0].sum() == 2**24


async def test_many_nested_fields_are_put_selected_and_padded():
    parents = [f"f{index}" for index in range(2000)]
    async with tqasync.open() as tq:
        meta = await tq.put("p", {name: {"z": [[1], []], "a": [1, 2]} for name in parents})
        assert (await tq.find("p", fields=["f1"])).fields == (("f1", "z"), ("f1", "a"))
        batch = await tq.get(meta, parents, pad=dict.fromkeys(parents, 0))
    assert list(batch.keys()) == parents
    assert batch["f1999", "z"].tolist() == [[1], [0]]

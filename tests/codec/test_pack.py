"""`tqasync.pack`."""

import pytest
import torch
from tensordict import TensorDict

from tqasync import ConfigError, pack


def jagged(*rows, dtype=None):
    return torch.nested.as_nested_tensor(
        [torch.as_tensor(row, dtype=dtype) for row in rows], layout=torch.jagged
    )


async def read(tq, data, **declared):
    await tq.declare("p", **declared)
    return await tq.get(await tq.put("p", data))


async def test_every_kind_of_field_is_packed_or_passed_on(tq):
    data = {
        "ids": [[1, 2, 3], [], [4]],
        "obs": {"rope": [torch.arange(2 * n).view(2, n) for n in (3, 0, 1)], "text": list("abc")},
        "reward": torch.ones(3, 3),
    }
    packed = pack(await read(tq, data, ragged={("obs", "rope"): -1}))
    assert packed["ids"].tolist() == [1, 2, 3, 4]
    assert packed["obs"]["rope"].tolist() == [[0, 3], [1, 4], [2, 5], [0, 1]]
    assert packed["obs"]["text"] == ["a", "b", "c"]
    assert packed["reward"].shape == (3, 3)
    assert (packed["cu_seqlens"].tolist(), packed["cu_seqlens"].dtype) == (
        [0, 3, 3, 4],
        torch.int32,
    )
    assert (packed["position_ids"].tolist(), packed["max_seqlen"]) == ([0, 1, 2, 0], 3)


async def test_rows_of_equal_lengths_are_packed_too(tq):
    packed = pack(await read(tq, {"ids": [[1, 2], [3, 4]]}))
    assert (packed["ids"].tolist(), packed["cu_seqlens"].tolist()) == ([1, 2, 3, 4], [0, 2, 4])


def test_aligning_pads_each_row_with_its_fields_value():
    ids, logits = (
        jagged([1, 2, 3], [], [4], dtype=torch.int64),
        torch.ones(4, 2, requires_grad=True),
    )
    nested = torch.nested.nested_tensor_from_jagged(logits, ids.offsets())
    batch = {"ids": ids, "loss": {"labels": ids, "logits": nested}}
    packed = pack(batch, align=2, pad={"loss": -100})
    assert packed["ids"].tolist() == [1, 2, 3, 0, 4, 0]
    assert packed["loss"]["labels"].tolist() == [1, 2, 3, -100, 4, -100]
    assert packed["loss"]["logits"].shape == (6, 2)
    assert packed["loss"]["logits"].requires_grad
    assert (packed["cu_seqlens"].tolist(), packed["max_seqlen"]) == ([0, 4, 4, 6], 4)
    assert packed["position_ids"].tolist() == [0, 1, 2, 3, 0, 1]
    assert pack({"ids": ids}, align=2, pad=7)["ids"].tolist() == [1, 2, 3, 7, 4, 7]


def test_a_view_with_gaps_loses_them():
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 1])
    view = torch.nested.narrow(torch.arange(6).view(2, 3), 1, starts, lengths, torch.jagged)
    assert pack({"ids": view})["ids"].tolist() == [1, 2, 3]


def test_a_batch_keeps_its_own_positions():
    batch = TensorDict({"ids": jagged([1, 2]), "position_ids": jagged([5, 6])}, [1])
    assert pack(batch)["position_ids"].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("others", "arguments", "message"),
    [
        ({"answer": [[1], [2, 3]]}, {}, "both 'ids' and 'answer', in which row 0 is 2 and 1 long"),
        ({"mask": [[True, True], [True]]}, {"align": 2, "pad": -100}, "'mask' is bool"),
        ({"cu_seqlens": [[0, 0], [0]]}, {}, "makes its own 'cu_seqlens'"),
        ({}, {"pad": {"label": -100}}, "'label', which is not in the batch"),
        ({}, {"pad": "x"}, "pad must be a number"),
        ({}, {"align": 0}, "align"),
        ({}, {"align": 2**31}, "int32"),
    ],
)
def test_what_cannot_be_packed_is_refused(others, arguments, message):
    batch = {name: jagged(*rows) for name, rows in ({"ids": [[1, 2], [3]]} | others).items()}
    with pytest.raises(ConfigError, match=message):
        pack(batch, **arguments)


def test_a_padded_batch_is_refused():
    with pytest.raises(ConfigError, match="needs a ragged field"):
        pack({"ids": torch.zeros(2, 3)})

"""A jagged tensor that was built ahead of its rows is like any other."""

import asyncio
import copy
import pickle

import torch

from tests.values import assert_same
from tqasync._codec import jagged
from tqasync._codec.jagged import JaggedBuilder
from tqasync._schema import Field

FIELDS = (
    Field("ragged", "int64", (-1,)),
    Field("ragged", "float32", (-1, 2)),
    Field("ragged", "float32", (2, -1)),
)


def build(builder, lengths):
    total = sum(lengths)
    pairs = torch.arange(2.0 * total).view(total, 2)
    return builder.build(lengths, FIELDS, [torch.arange(total), pairs, pairs.T.contiguous()])


def record_blanks(monkeypatch):
    blanks, make = [], jagged.blank_jagged
    monkeypatch.setattr(jagged, "blank_jagged", lambda *a: blanks.append(make(*a)) or blanks[-1])
    return blanks


def test_a_blank_becomes_the_same_tensor_as_one_built_at_once(monkeypatch):
    builder, blanks = JaggedBuilder(), record_blanks(monkeypatch)
    build(builder, [1, 1, 1])
    builder.build_ahead()
    builder.build_ahead()
    ahead, at_once = build(builder, [4, 0, 2]), build(builder, [4, 0, 2])

    assert list(map(id, blanks)) == list(map(id, ahead[:2]))
    assert ahead[0].offsets() is ahead[1].offsets() is ahead[2].offsets()
    assert ahead[0].offsets() is not at_once[0].offsets()
    uses = [copy.deepcopy, torch.clone, torch.unbind, lambda tensor: tensor.to_padded_tensor(0)]
    uses += [lambda tensor: tensor * tensor, lambda tensor: pickle.loads(pickle.dumps(tensor))]
    for tensor, expected in zip(ahead, at_once, strict=True):
        for use in uses:
            assert_same(use(tensor), use(expected))
    assert all(tensor.untyped_storage().size() for tensor in ahead)  # as `torch.compile` needs
    weights = ahead[1].requires_grad_()
    (weights * ahead[0].unsqueeze(-1)).values().sum().backward()
    assert weights.grad.values()[:, 0].tolist() == [0, 1, 2, 3, 4, 5]


async def test_batches_that_a_consumer_waits_for_keep_their_own_rows(tq):
    sizes = [(2, 2), (3, 3), (1, 4), (0, 0), (5, 5), (2, 2)]
    rows = [{"a": [torch.arange(a)], "b": [torch.ones(b)]} for a, b in sizes]
    async with tq.stream("p", task="t", fields=["a", "b"], batch_size=1) as stream:
        batches = []
        for row in rows:
            (batch, _), _ = await asyncio.gather(anext(stream), tq.put("p", row))
            batches.append(batch)
    for batch, row, (a, b) in zip(batches, rows, sizes, strict=True):
        assert_same({name: list(batch[name].unbind()) for name in row}, row)
        assert (batch["a"].offsets() is batch["b"].offsets()) == (a == b)


async def test_a_batch_is_ordinary_though_a_task_awaits_under_inference_mode(tq):
    async def put(is_inference):
        with torch.inference_mode(is_inference):
            await tq.put("p", {"x": [torch.ones(2)], "y": torch.ones(1)})
            await next_batch

    async with tq.stream("p", task="t", fields=["x", "y"], batch_size=1) as stream:
        for is_inference in (False, False, True, True, False):
            next_batch = asyncio.ensure_future(anext(stream))
            await asyncio.create_task(put(is_inference))
            batch, _ = next_batch.result()
            assert batch["x"].mul_(2).values().tolist() == [2, 2]
            assert batch["y"].mul_(2).tolist() == [2]

"""Rows whose every byte follows from their number."""

import torch


def rows(numbers, width=256):
    """Each takes 8 + 4 * `width` bytes."""
    n = torch.as_tensor(list(numbers))
    return {"n": n, "x": (n[:, None] * 7919 + torch.arange(width)).int()}


def numbers_in(batch):
    """The batch's row numbers, once all its bytes have been checked."""
    numbers = batch["n"].tolist()
    assert torch.equal(batch["x"], rows(numbers, batch["x"].shape[1])["x"])
    return numbers


def stream(tq, batch_size=8, **arguments):
    return tq.stream("p", task="t", fields=["n", "x"], batch_size=batch_size, **arguments)


async def drain(tq, batch_size=8, **arguments):
    return [n async for batch, _ in stream(tq, batch_size, **arguments) for n in numbers_in(batch)]


async def everything(tq):
    return numbers_in(await tq.get(await tq.find("p")))

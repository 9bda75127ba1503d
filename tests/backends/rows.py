"""Rows whose every byte follows from their number.

NumPy makes them, since torch's threads would hang a forked child.
"""

import numpy as np


def rows(numbers, width=256):
    """Each takes 8 + 4 * `width` bytes."""
    n = np.array(list(numbers))
    return {"n": n, "x": (n[:, None] * 7919 + np.arange(width)).astype(np.int32)}


def numbers_in(batch):
    """The batch's row numbers, once all its bytes have been checked."""
    numbers = batch["n"].tolist()
    assert np.array_equal(batch["x"].numpy(), rows(numbers, batch["x"].shape[1])["x"])
    return numbers


def stream(tq, batch_size=8, **arguments):
    return tq.stream("p", task="t", fields=["n", "x"], batch_size=batch_size, **arguments)


async def drain(tq, batch_size=8, **arguments):
    return [n async for batch, _ in stream(tq, batch_size, **arguments) for n in numbers_in(batch)]


async def everything(tq):
    return numbers_in(await tq.get(await tq.find("p")))

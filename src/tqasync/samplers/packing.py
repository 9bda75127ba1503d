"""Splits a step into one share per rank, and every share into equally many micro-batches."""

from itertools import cycle
from typing import NamedTuple

import numpy as np

from tqasync.protocols import Ids
from tqasync.wire import Plan


class Packed(NamedTuple):
    ids: Ids
    """Share after share, and micro-batch after micro-batch."""

    padding: list[int]
    """The positions in `ids` that only repeat a row."""

    shares: list[list[int]]
    """The sizes of each share's micro-batches."""


def pack(ids: Ids, plan: Plan) -> Packed:
    micro = plan.micro_batch_size or plan.batch_size
    whole = [micro] * (plan.batch_size // micro)
    if len(ids) == plan.step_size:
        return Packed(ids, [], [whole] * plan.shares)

    shares = [share.tolist() for share in np.array_split(ids, plan.shares)]
    count = -(-len(shares[0]) // micro)
    sizes = [whole if plan.tail == "pad" else _cut(len(share), micro, count) for share in shares]

    packed: list[int] = []
    padding: list[int] = []
    for share, cut in zip(shares, sizes, strict=True):
        packed += share
        repeats = cycle(share or ids.tolist())
        for _ in range(sum(cut) - len(share)):
            padding.append(len(packed))
            packed.append(next(repeats))
    return Packed(np.array(packed, np.int64), padding, sizes)


def _cut(rows: int, micro: int, count: int) -> list[int]:
    """Fill `count` micro-batches in turn, leaving a row for each later one. None is empty."""
    sizes = []
    for later in reversed(range(count)):
        sizes.append(max(1, min(micro, rows - later)))
        rows -= sizes[-1]
    return sizes

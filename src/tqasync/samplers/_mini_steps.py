"""Splits each share of a step into mini-batches, anew for every pass over it.

Mini-step m is every rank's mini-batch m. An item, as in `_packing.py`, stays in one mini-batch.
"""

from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from tqasync._wire import TaskConfig
from tqasync.samplers._packing import (
    Costs,
    Item,
    Packed,
    cut_shares,
    even_out,
    items_of,
    pad_share,
    spare_row,
    split_shares,
)

_ROUNDS = 2
_TOLERANCE = 0.01  # of a mini-batch's cost: swaps that gain less would only undo the shuffle


class PackedMiniStep(NamedTuple):
    """The arrangement of one mini-step."""

    rows: list[int]
    """Those of all ranks, without padding."""

    micro_batches: list[list[list[int]]]
    """Those of each share, as indices into that share."""


def pack_mini_steps(
    ids: list[int], config: TaskConfig, sizes: list[int] | None, costs: Costs | None, seed: int
) -> tuple[Packed, list[PackedMiniStep]]:
    """Arrange the rows with these ids, given the `sizes` of their groups and their `costs`.

    Each share is in one piece: its rows, and then the repeats with which its mini-steps pad. The
    result depends on the rows and the seed, and not on the order in which they were selected.
    A step of fewer items than `mini_batches` has one mini-step for each, in every pass.
    """
    items = sorted(items_of(len(ids), sizes), key=lambda item: min(ids[item.start : item.stop]))
    shares = split_shares(items, config.shares, costs)
    spares = [spare_row(list(chain(*share)) or range(len(ids)), costs) for share in shares]
    indices = [{row: at for at, row in enumerate(chain(*share))} for share in shares]
    mini_steps = []
    bits, count = np.random.PCG64(seed), min(config.mini_batches, len(items))
    for _ in range(config.passes):
        split = _split_mini_batches(shares, count, costs, bits)
        for number, mini_batches in enumerate(map(list, zip(*split, strict=True))):
            rows = [row for own in mini_batches for item in own for row in item]
            if config.tail == "pad":
                size = len(range(number, config.batch_size, config.mini_batches))
                pairs = zip(mini_batches, shares, strict=True)
                mini_batches = [pad_share(own, share or items, size) for own, share in pairs]
            cuts = cut_shares(mini_batches, config, costs)
            mini_steps.append(PackedMiniStep(rows, list(map(_as_indices, cuts, indices, spares))))
    rows = list(chain(*indices))
    order, padding = [max(row, ~row) for row in rows], np.flatnonzero(np.less(rows, 0)).tolist()
    return Packed(order, padding, [[len(own)] for own in indices]), mini_steps


def _as_indices(cut: list[list[int]], indices: dict[int, int], spare: int) -> list[list[int]]:
    """Turn micro-batches of rows into indices into their share, to which new repeats are added."""
    return [[indices.setdefault(row, len(indices)) for row in batch or [~spare]] for batch in cut]


def _split_mini_batches(
    shares: list[list[Item]], count: int, costs: Costs | None, bits: np.random.PCG64
) -> list[list[list[Item]]]:
    """Shuffle each share into `count` mini-batches, whose sizes differ by at most one item."""
    if costs is None or len(shares) == 1:
        bins = _deal([_permutation(len(share), bits) for share in shares], count)
    else:
        weights = [[sum(costs[item.start : item.stop]) for item in share] for share in shares]
        bins = _deal(_shuffle_alike(weights, bits), count)
        if count > 1 and len(shares[-1]) > count:
            _match_loads(bins, weights)
    return [
        [[share[index] for index in indices] for indices in own]
        for share, own in zip(shares, bins, strict=True)
    ]


def _permutation(size: int, bits: np.random.PCG64) -> list[int]:
    """A random order. NumPy keeps a generator's raw bits the same in every release."""
    return list(np.argsort(bits.random_raw(size), kind="stable").tolist())


def _shuffle_alike(weights: list[list[float]], bits: np.random.PCG64) -> list[list[int]]:
    """A random order of each share's items, in which every share's n-th heaviest has one place."""
    shortest = min(map(len, weights))
    places = _permutation(shortest, bits)
    ranked = (sorted(range(len(own)), key=own.__getitem__, reverse=True) for own in weights)
    return [[own[place] for place in places] + own[shortest:] for own in ranked]


def _deal(orders: list[list[int]], count: int) -> list[list[list[int]]]:
    """Distribute each share's items round-robin over `count` bins.

    If no share could fill them, each goes on where the last has stopped, so that none is empty on
    every rank.
    """
    sizes = list(map(len, orders))
    starts = accumulate(sizes[:-1], initial=0) if max(sizes) < count else [0] * len(orders)
    return [
        [order[(number - start) % count :: count] for number in range(count)]
        for order, start in zip(orders, starts, strict=True)
    ]


def _match_loads(bins: list[list[list[int]]], weights: list[list[float]]) -> None:
    """Swap items between each share's bins, until those of one mini-step weigh about the same."""
    pairs = list(zip(bins, weights, strict=True))
    for _ in range(_ROUNDS):
        loads = [[sum(own[index] for index in each) for each in share] for share, own in pairs]
        targets = np.mean(np.array(loads, float), axis=0).tolist()
        for share, own in pairs:
            even_out(share, own, targets, tolerance=_TOLERANCE * min(targets))

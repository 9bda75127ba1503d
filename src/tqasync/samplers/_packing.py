"""Splits a step into one share per rank, and every share into equally many micro-batches.

Rows are named by their index in the sampler's selection. An item is what `batch_size` counts: a
row, or a group, which stays in one share.
"""

import heapq
from collections.abc import Sequence
from itertools import accumulate, chain, cycle, islice, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from tqasync._wire import TaskConfig

Item: TypeAlias = range

Costs: TypeAlias = Sequence[float]
"""What `balance` and `max_tokens` count for each row: its length, or the value of a tag."""

_MAX_SWAPS = 64


class Packed(NamedTuple):
    """The arrangement of a step's rows."""

    order: list[int] | slice
    """Share after share, and micro-batch after micro-batch."""

    padding: list[int]
    """The positions in `order` that only repeat a row."""

    shares: list[list[int]]
    """The sizes of each share's micro-batches, in rows."""


def pack(rows: int, config: TaskConfig, sizes: list[int] | None, costs: Costs | None) -> Packed:
    """Arrange a step of `rows` rows, given the `sizes` of its groups and its rows' `costs`."""
    micro = config.micro_batch_size or config.batch_size
    if rows == config.step_size and sizes is None and costs is None:
        return Packed(slice(None), [], [[micro] * (config.batch_size // micro)] * config.shares)

    items = items_of(rows, sizes)
    shares = split_shares(items, config.shares, costs)
    if config.tail == "pad":
        shares = [pad_share(share, items, config.batch_size) for share in shares]
    cuts = cut_shares(shares, config, costs)

    order: list[int] = []
    padding: list[int] = []
    for cut in cuts:
        spare = spare_row([row for row in chain(*cut) if row >= 0] or range(rows), costs)
        for batch in cut:
            batch += [] if batch else [~spare]
            padding += [len(order) + at for at, row in enumerate(batch) if row < 0]
            order += [~row if row < 0 else row for row in batch]
    return Packed(order, padding, [list(map(len, cut)) for cut in cuts])


def items_of(rows: int, sizes: list[int] | None) -> list[Item]:
    return [range(*span) for span in pairwise([0, *accumulate(sizes or [1] * rows)])]


def spare_row(rows: Sequence[int], costs: Costs | None) -> int:
    """The row to repeat in a micro-batch that would be empty: the cheapest of these."""
    return min(rows, key=costs.__getitem__) if costs else rows[0]


def split_shares(items: list[Item], count: int, costs: Costs | None) -> list[list[Item]]:
    """Split items into `count` shares. The first may have one item more than the last."""
    quotas = [len(items) // count + (index < len(items) % count) for index in range(count)]
    if costs is None or count == 1:
        return [items[start:stop] for start, stop in pairwise([0, *accumulate(quotas)])]
    weights = [sum(costs[item.start : item.stop]) for item in items]
    bins = _assign_greedily(weights, quotas)
    even_out(bins, weights, [0] * count)
    return [[items[index] for index in sorted(share)] for share in bins]


def cut_shares(
    shares: list[list[Item]], config: TaskConfig, costs: Costs | None
) -> list[list[list[int]]]:
    """Cut every share into equally many micro-batches, of which the last may be empty."""
    if config.max_tokens and costs:
        return _cut_by_tokens(shares, costs, config.max_tokens)
    micro = config.micro_batch_size or config.batch_size
    count = -(-max(map(len, shares)) // micro)
    return [_cut_by_items(share, micro, count) for share in shares]


def pad_share(share: list[Item], items: list[Item], size: int) -> list[Item]:
    """Pad a share to `size` items with repeats, in which `~row` stands for a repeat of `row`."""
    repeats = islice(cycle(share or items), size - len(share))
    return share + [range(~item.start, ~item.stop, -1) for item in repeats]


def _cut_by_items(share: list[Item], micro: int, count: int) -> list[list[int]]:
    """Fill `count` micro-batches in order, leaving an item for each later one while they last."""
    batches, start = [], 0
    for later in reversed(range(count)):
        size = max(1, min(micro, len(share) - start - later))
        batches.append(list(chain(*share[start : start + size])))
        start += size
    return batches


def _cut_by_tokens(shares: list[list[Item]], costs: Costs, limit: int) -> list[list[list[int]]]:
    """Cut every share into as many micro-batches as the fullest needs to stay within `limit`."""
    rows = [list(chain(*share)) for share in shares]
    weights = [[costs[max(row, ~row)] for row in share] for share in rows]
    count = max(len(_fill_bins(share, limit, 0)) for share in weights)
    return [
        [[share[index] for index in batch] for batch in _fill_bins(share_weights, limit, count)]
        for share, share_weights in zip(rows, weights, strict=True)
    ]


def even_out(bins: list[list[int]], weights: Costs, targets: Costs, tolerance: float = 0) -> None:
    """Swap items between bins, greedily, so that all exceed their targets by about the same.

    Each bin is a list of indices into `weights`. A difference within `tolerance` is left.
    """
    pairs = zip(bins, targets, strict=True)
    loads = [sum(weights[index] for index in items) - target for items, target in pairs]
    used = [at for at, items in enumerate(bins) if items]
    sizes = np.array(weights, float)
    for _ in range(_MAX_SWAPS):
        heavy, light = max(used, key=loads.__getitem__), min(used, key=loads.__getitem__)
        if (gap := loads[heavy] - loads[light]) <= tolerance:
            break
        # For each item of the heavy bin, the light bin's item that comes nearest to evening them.
        bins[light].sort(key=weights.__getitem__)
        out, back = sizes[bins[heavy]], sizes[bins[light]]
        partners = np.minimum(back.searchsorted(out - gap / 2), len(back) - 1)
        moved = out - back[partners]
        best = int(np.abs(moved - gap / 2).argmin())
        if not 0 < moved[best] < gap:
            break
        other = int(partners[best])
        bins[heavy][best], bins[light][other] = bins[light][other], bins[heavy][best]
        loads[heavy] -= moved.item(best)
        loads[light] += moved.item(best)


def _fill_bins(weights: Costs, limit: int, count: int) -> list[list[int]]:
    """Bins of at most `limit`: `count` even ones, or as few as first-fit finds if that is more.

    Each bin is a list of indices into `weights`, in ascending order. Bins stay empty only where
    there are fewer items than bins, and then come last.
    """
    bins = _assign_greedily(weights, [len(weights)] * count)
    if not count or any(sum(weights[index] for index in items) > limit for items in bins):
        bins = _first_fit(weights, limit)
        while len(bins) < count:
            fullest = max(bins, key=len)
            bins.append([fullest.pop()] if len(fullest) > 1 else [])
    return sorted(map(sorted, bins), key=lambda items: items or [len(weights)])


def _heaviest_first(weights: Costs) -> list[int]:
    return sorted(range(len(weights)), key=weights.__getitem__, reverse=True)


def _assign_greedily(weights: Costs, quotas: list[int]) -> list[list[int]]:
    """Put each item, heaviest first, into the lightest bin that is below its quota."""
    bins: list[list[int]] = [[] for _ in quotas]
    open_bins: list[tuple[float, int, int]] = [(0, 0, at) for at, n in enumerate(quotas) if n]
    for index in _heaviest_first(weights) if open_bins else ():
        load, items, at = heapq.heappop(open_bins)
        bins[at].append(index)
        if items + 1 < quotas[at]:
            heapq.heappush(open_bins, (load + weights[index], items + 1, at))
    return bins


def _first_fit(weights: Costs, limit: int) -> list[list[int]]:
    bins: list[list[int]] = []
    room = np.full(len(weights), limit, float)
    for index in _heaviest_first(weights):
        at = int((room[: len(bins) + 1] >= weights[index]).argmax())
        if at == len(bins):
            bins.append([])
        bins[at].append(index)
        room[at] -= weights[index]
    return bins

"""Splits a step into one share per rank, and every share into equally many micro-batches.

Rows are named by their index in the sampler's selection. An item is what `batch_size` counts: a
row, or a group, which stays in one share.
"""

import heapq
from itertools import accumulate, chain, cycle, islice, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from tqasync._wire import TaskConfig

Item: TypeAlias = range

_MAX_SWAPS = 64


class Packed(NamedTuple):
    """The arrangement of a step's rows."""

    order: list[int] | slice
    """Share after share, and micro-batch after micro-batch."""

    padding: list[int]
    """The positions in `order` that only repeat a row."""

    shares: list[list[int]]
    """The sizes of each share's micro-batches, in rows."""


def pack(
    rows: int, config: TaskConfig, sizes: list[int] | None, lengths: list[int] | None
) -> Packed:
    """Arrange a step of `rows` rows, given the `sizes` of its groups and its rows' `lengths`."""
    micro = config.micro_batch_size or config.batch_size
    if rows == config.step_size and sizes is None and lengths is None:
        return Packed(slice(None), [], [[micro] * (config.batch_size // micro)] * config.shares)

    items = [range(*span) for span in pairwise([0, *accumulate(sizes or [1] * rows)])]
    shares = _split_shares(items, config.shares, lengths)
    if config.tail == "pad":
        shares = [_pad_share(share, items, config.batch_size) for share in shares]
    if config.max_tokens and lengths:
        cuts = _cut_by_tokens(shares, lengths, config.max_tokens)
    else:
        count = -(-max(map(len, shares)) // micro)
        cuts = [_cut_by_items(share, micro, count) for share in shares]

    order: list[int] = []
    padding: list[int] = []
    for cut in cuts:
        own = [row for row in chain(*cut) if row >= 0] or range(rows)
        spare = min(own, key=lengths.__getitem__) if lengths else own[0]
        for batch in cut:
            batch += [] if batch else [~spare]
            padding += [len(order) + at for at, row in enumerate(batch) if row < 0]
            order += [~row if row < 0 else row for row in batch]
    return Packed(order, padding, [list(map(len, cut)) for cut in cuts])


def _split_shares(items: list[Item], count: int, lengths: list[int] | None) -> list[list[Item]]:
    """Split items into `count` shares, whose numbers of items differ by at most one."""
    quotas = [len(items) // count + (index < len(items) % count) for index in range(count)]
    if lengths is None or count == 1:
        return [items[start:stop] for start, stop in pairwise([0, *accumulate(quotas)])]
    weights = [sum(lengths[item.start : item.stop]) for item in items]
    return [[items[index] for index in share] for share in _balance_bins(weights, quotas)]


def _pad_share(share: list[Item], items: list[Item], size: int) -> list[Item]:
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


def _cut_by_tokens(
    shares: list[list[Item]], lengths: list[int], limit: int
) -> list[list[list[int]]]:
    """Cut every share into as many micro-batches as the fullest needs to stay within `limit`."""
    rows = [list(chain(*share)) for share in shares]
    weights = [[lengths[max(row, ~row)] for row in share] for share in rows]
    count = max(len(_fill_bins(share, limit, 0)) for share in weights)
    return [
        [[share[index] for index in batch] for batch in _fill_bins(share_weights, limit, count)]
        for share, share_weights in zip(rows, weights, strict=True)
    ]


def _balance_bins(weights: list[int], quotas: list[int]) -> list[list[int]]:
    """Give bin i exactly `quotas[i]` items, and keep the heaviest bin light by greedy swaps.

    Each bin is a list of indices into `weights`, in ascending order.
    """
    bins = _assign_greedily(weights, quotas)
    loads = [sum(weights[index] for index in items) for items in bins]
    used = [at for at, quota in enumerate(quotas) if quota]
    sizes = np.array(weights)
    for _ in range(_MAX_SWAPS):
        heavy, light = max(used, key=loads.__getitem__), min(used, key=loads.__getitem__)
        gap = loads[heavy] - loads[light]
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
        loads[heavy] -= int(moved[best])
        loads[light] += int(moved[best])
    return [sorted(items) for items in bins]


def _fill_bins(weights: list[int], limit: int, count: int) -> list[list[int]]:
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


def _heaviest_first(weights: list[int]) -> list[int]:
    return sorted(range(len(weights)), key=weights.__getitem__, reverse=True)


def _assign_greedily(weights: list[int], quotas: list[int]) -> list[list[int]]:
    """Put each item, heaviest first, into the lightest bin that is below its quota."""
    bins: list[list[int]] = [[] for _ in quotas]
    open_bins = [(0, 0, at) for at, quota in enumerate(quotas) if quota]
    for index in _heaviest_first(weights) if open_bins else ():
        load, items, at = heapq.heappop(open_bins)
        bins[at].append(index)
        if items + 1 < quotas[at]:
            heapq.heappush(open_bins, (load + weights[index], items + 1, at))
    return bins


def _first_fit(weights: list[int], limit: int) -> list[list[int]]:
    bins: list[list[int]] = []
    room = np.full(len(weights), limit)
    for index in _heaviest_first(weights):
        at = int((room[: len(bins) + 1] >= weights[index]).argmax())
        if at == len(bins):
            bins.append([])
        bins[at].append(index)
        room[at] -= weights[index]
    return bins

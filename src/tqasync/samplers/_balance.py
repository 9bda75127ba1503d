"""Shares weights out evenly. Both functions return lists of indexes, each in rising order."""

import heapq

import numpy as np

_SWAPS = 64


def spread(weights: list[int], quotas: list[int]) -> list[list[int]]:
    """Give bin i exactly `quotas[i]` items, and the heaviest bin as little weight as is easy."""
    bins = _lightest_first(weights, quotas)
    loads = [sum(weights[index] for index in items) for items in bins]
    used = [at for at, quota in enumerate(quotas) if quota]
    sizes = np.array(weights)
    for _ in range(_SWAPS):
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


def fill(weights: list[int], limit: int, count: int) -> list[list[int]]:
    """Bins of at most `limit`: `count` even ones, or as few as first-fit finds if that is more.

    Bins stay empty only where there are fewer items than bins, and then come last.
    """
    bins = _lightest_first(weights, [len(weights)] * count)
    if not count or any(sum(weights[index] for index in items) > limit for items in bins):
        bins = _first_fit(weights, limit)
        while len(bins) < count:
            fullest = max(bins, key=len)
            bins.append([fullest.pop()] if len(fullest) > 1 else [])
    return sorted(map(sorted, bins), key=lambda items: items or [len(weights)])


def _heaviest_first(weights: list[int]) -> list[int]:
    return sorted(range(len(weights)), key=weights.__getitem__, reverse=True)


def _lightest_first(weights: list[int], quotas: list[int]) -> list[list[int]]:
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

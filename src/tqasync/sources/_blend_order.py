"""Computes and caches the order in which a blend draws its sources.

It follows Megatron's rule: draw t takes the source with the largest
`weight * max(t, 1) - drawn so far`.
"""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tqasync.sources._base import Indices
from tqasync.sources._cache import CacheEntry, IndexCache
from tqasync.sources._indexing import group_indices

# Blocks start small, so that the first batch is quick, and double up to a limit.
_FIRST_BLOCK = 1 << 10
_DOUBLINGS = 8
_LARGEST_BLOCK = _FIRST_BLOCK << _DOUBLINGS
_RECENT_BLOCKS = 3

QUICK_DRAWS = 16 * _FIRST_BLOCK
"""The draws that can be computed in some tens of milliseconds."""

_SEGMENT = 2048
_MIN_SEGMENTS = 8
_PARALLEL_ATTEMPTS = 3


class _Block(NamedTuple):
    """One block of consecutive draws."""

    before: Indices
    """How often each source was drawn before the block."""
    picks: NDArray[Any]
    ordinals: NDArray[np.int32]
    """How often each draw's source was drawn earlier in the block."""


class BlendOrder:
    """The endless sequence in which one set of weights draws its sources.

    It is computed in blocks of draws, only as far as it is read. The index cache stores each block
    after the first, and the latest few stay in memory.
    """

    def __init__(self, weights: NDArray[np.float64], cache: IndexCache) -> None:
        self.weights = weights
        self._cache = cache
        self._dtype = np.dtype("<u2" if len(weights) <= 1 << 16 else "<u4")
        self._recent: dict[int, _Block] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BlendOrder, (self.weights, self._cache)

    def locate(self, draws: Indices) -> tuple[Indices, Indices]:
        """Each draw's source, and its ordinal: how often that source was drawn before."""
        sources, ordinals = np.empty((2, len(draws)), np.int64)
        for number, indices in group_indices(_block_of(draws)):
            block, within = self._block(number), draws[indices] - _start_of(number)
            sources[indices] = picks = block.picks[within]
            ordinals[indices] = block.before[picks] + block.ordinals[within]
        return sources, ordinals

    def counts(self, stop: int) -> Indices:
        """How often each source is drawn before draw `stop`."""
        number = int(_block_of(np.array(stop)))
        block = self._block(number)
        return self._counts_after(block.before, block.picks[: stop - _start_of(number)])

    def counts_at_least(self, stop: int) -> Indices:
        """A lower bound on `counts` that needs no index, short by at most the number of sources."""
        if stop < QUICK_DRAWS:
            return self.counts(stop)
        # No source is a whole draw ahead of its quota, so none lags by more than all the others.
        return (self.weights * stop - len(self.weights)).clip(0).astype(np.int64)

    def safe_draws(self, rows: Indices) -> int:
        """How many draws cannot use up any source's `rows`, as none is drawn ahead of its quota."""
        drawn = self.weights > 0
        return max(int((rows[drawn] / self.weights[drawn]).min()) - 2, 0)

    def reach(self, rows: Indices, stop: int) -> int:
        """The first draw that finds its source's `rows` used up, or `stop` if that is less."""
        start = self.safe_draws(rows)
        while start < stop:
            end = min(stop, _start_of(int(_block_of(np.array(start))) + 1))
            sources, ordinals = self.locate(np.arange(start, end))
            if len(beyond := np.flatnonzero(ordinals >= rows[sources])):
                return start + int(beyond[0])
            start = end
        return stop

    def _block(self, number: int) -> _Block:
        if (block := self._recent.get(number)) is None:
            before, picks = self._load(number)
            order, totals = picks.argsort(kind="stable"), self._counts_after(0 * before, picks)
            ordinals = np.empty(len(picks), np.int32)
            ordinals[order] = np.arange(len(picks)) - np.repeat(totals.cumsum() - totals, totals)
            block = _Block(before, picks, ordinals)
            # A new dict, since other threads may be reading the old one.
            self._recent = dict([*self._recent.items(), (number, block)][-_RECENT_BLOCKS:])
        return block

    def _load(self, number: int) -> tuple[Indices, NDArray[Any]]:
        """Load a block, building on from the last one that any process has cached.

        Block 0 is not worth a file.
        """
        known, entry = number, None
        while known and not (entry := self._cache.find("blend", self._key(known))):
            known -= 1
        if entry:
            before, picks = self._read(entry)
        else:
            before = np.zeros(len(self.weights), np.int64)
            picks = self._draw(0, before)
        for following in range(known + 1, number + 1):
            build = partial(self._build, following, self._counts_after(before, picks))
            before, picks = self._read(self._cache.entry("blend", self._key(following), build))
        return before, picks

    def _key(self, number: int) -> list[Any]:
        return [self.weights.tolist(), number]

    def _build(self, number: int, before: Indices, folder: Path) -> dict[str, Any]:
        self._draw(number, before).tofile(folder / "picks")
        return {"before": before.tolist()}

    def _read(self, entry: CacheEntry) -> tuple[Indices, NDArray[Any]]:
        return np.array(entry.metadata["before"]), np.fromfile(entry.folder / "picks", self._dtype)

    def _draw(self, number: int, before: Indices) -> NDArray[Any]:
        drawn = np.flatnonzero(self.weights)  # a weight of zero would still win a tie at zero
        size = _start_of(number + 1) - _start_of(number)
        return drawn[draw_sources(self.weights[drawn], before[drawn], size)].astype(self._dtype)

    def _counts_after(self, before: Indices, picks: NDArray[Any]) -> Indices:
        return before + np.bincount(picks, minlength=len(self.weights))


def _start_of(number: int) -> int:
    if number > _DOUBLINGS:
        return (number - _DOUBLINGS) * _LARGEST_BLOCK
    return _FIRST_BLOCK << (number - 1) if number else 0


def _block_of(draws: Indices) -> Indices:
    early = np.frexp(draws // _FIRST_BLOCK)[1]  # the number of bits
    return np.where(draws < _LARGEST_BLOCK, early, _DOUBLINGS + draws // _LARGEST_BLOCK)


def draw_sources(weights: NDArray[np.float64], counts: NDArray[Any], draws: int) -> Indices:
    """The sources of the draws that follow those in `counts`. Every weight is positive.

    Each draw depends on all before it, which leaves NumPy little to do at once. But the rule
    converges: from nearly right counts it soon reaches the right ones. So segments of draws are
    computed in parallel from guessed counts, and a segment is kept only if it started from exactly
    where the previous one ended.
    """
    segments, rest = divmod(draws, _SEGMENT)
    if segments < _MIN_SEGMENTS or rest:
        return _draw_serially(weights, counts.astype(np.float64), draws)
    starts = _guess_counts(weights, counts.sum() + _SEGMENT * np.arange(segments))
    starts[0] = counts
    picks, ends = _draw_in_parallel(weights, starts)
    for _ in range(_PARALLEL_ATTEMPTS - 1):
        wrong = 1 + np.flatnonzero((starts[1:] != ends[:-1]).any(axis=1))
        if len(wrong) < _MIN_SEGMENTS:
            break
        starts[wrong] = ends[wrong - 1]
        picks[wrong], ends[wrong] = _draw_in_parallel(weights, starts[wrong])
    for segment in range(1, segments):
        if (starts[segment] != ends[segment - 1]).any():
            ends[segment] = ends[segment - 1]
            picks[segment] = _draw_serially(weights, ends[segment], _SEGMENT)
    return picks.reshape(-1)


def _draw_serially(
    weights: NDArray[np.float64], counts: NDArray[np.float64], draws: int
) -> Indices:
    """Apply the rule one draw at a time, updating `counts` in place."""
    picks, first = [], int(counts.sum())
    for start in range(first, first + draws, 256):
        times = np.arange(start, min(start + 256, first + draws)).clip(1)
        for quota in times[:, None] * weights:
            picks.append(pick := (quota - counts).argmax())
            counts[pick] += 1
    return np.array(picks, np.int64)


def _draw_in_parallel(
    weights: NDArray[np.float64], starts: NDArray[np.float64]
) -> tuple[Indices, NDArray[np.float64]]:
    """Draw a segment from each row of `starts`. Returns the picks and the final counts."""
    counts, deficits = starts.copy(), np.empty_like(starts)
    times = (starts.sum(axis=1) + np.arange(_SEGMENT)[:, None]).clip(1)[..., None]
    picks = np.empty((_SEGMENT, len(starts)), np.int64)
    flat, rows = counts.reshape(-1), np.arange(len(starts)) * len(weights)
    for now, chosen in zip(times, picks, strict=True):
        np.subtract(np.multiply(now, weights, deficits), counts, deficits).argmax(1, chosen)
        flat[rows + chosen] += 1
    return picks.T.copy(), counts


def _guess_counts(weights: NDArray[np.float64], times: Indices) -> NDArray[np.float64]:
    """Counts that add up to each time: each source's quota, rounded by largest remainder."""
    counts, left = np.divmod(times[:, None] * weights, 1)
    rank = (-left).argsort(axis=1, kind="stable").argsort(axis=1)
    guess: NDArray[np.float64] = counts + (rank < (times - counts.sum(axis=1))[:, None])
    return guess

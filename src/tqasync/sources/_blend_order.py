"""The endless order in which some weights draw their sources, built as far as it is read."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tqasync.sources import _blend_rule as blend_rule
from tqasync.sources._base import Rows
from tqasync.sources._cache import CacheEntry, IndexCache
from tqasync.sources._routing import grouped

# Chunks start small, so that the first batch is quick, and double up to a limit.
_FIRST = 1 << 10
_DOUBLINGS = 8
_LARGEST = _FIRST << _DOUBLINGS
_KEPT = 3

QUICK = 16 * _FIRST
"""So many draws take some tens of milliseconds."""


class _Stretch(NamedTuple):
    """One chunk of draws."""

    before: Rows
    """How often each source was drawn before it."""
    picks: NDArray[Any]
    turns: NDArray[np.int32]
    """How often each draw's source was drawn earlier within it."""


class BlendOrder:
    def __init__(self, weights: NDArray[np.float64], cache: IndexCache) -> None:
        self.weights = weights
        self._cache = cache
        self._dtype = np.dtype("<u2" if len(weights) <= 1 << 16 else "<u4")
        self._kept: dict[int, _Stretch] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BlendOrder, (self.weights, self._cache)

    def locate(self, draws: Rows) -> tuple[Rows, Rows]:
        """Each draw's source, and how often that was drawn before."""
        sources, turns = np.empty((2, len(draws)), np.int64)
        for number, places in grouped(_chunk_of(draws)):
            stretch, within = self._stretch(number), draws[places] - _start_of(number)
            sources[places] = picks = stretch.picks[within]
            turns[places] = stretch.before[picks] + stretch.turns[within]
        return sources, turns

    def counts(self, stop: int) -> Rows:
        """How often each source is drawn before draw `stop`."""
        number = int(_chunk_of(np.array(stop)))
        stretch = self._stretch(number)
        return self._after(stretch.before, stretch.picks[: stop - _start_of(number)])

    def counts_at_least(self, stop: int) -> Rows:
        """No more than `counts`, and short by at most the number of sources, without the index."""
        if stop < QUICK:
            return self.counts(stop)
        # No source is a whole draw ahead of its due, so none is behind by more than all the others.
        return (self.weights * stop - len(self.weights)).clip(0).astype(np.int64)

    def surely(self, rows: Rows) -> int:
        """So many draws cannot use up any source's `rows`, since none is drawn ahead of its due."""
        drawn = self.weights > 0
        return max(int((rows[drawn] / self.weights[drawn]).min()) - 2, 0)

    def reach(self, rows: Rows, stop: int) -> int:
        """The first draw that finds its source's `rows` used up, or `stop` if that is less."""
        start = self.surely(rows)
        while start < stop:
            end = min(stop, _start_of(int(_chunk_of(np.array(start))) + 1))
            sources, turns = self.locate(np.arange(start, end))
            if len(beyond := np.flatnonzero(turns >= rows[sources])):
                return start + int(beyond[0])
            start = end
        return stop

    def _stretch(self, number: int) -> _Stretch:
        if (stretch := self._kept.get(number)) is None:
            before, picks = self._load(number)
            order, totals = picks.argsort(kind="stable"), self._after(0 * before, picks)
            turns = np.empty(len(picks), np.int32)
            turns[order] = np.arange(len(picks)) - np.repeat(totals.cumsum() - totals, totals)
            stretch = _Stretch(before, picks, turns)
            # A new dict, since other threads may be reading the old one.
            self._kept = dict([*self._kept.items(), (number, stretch)][-_KEPT:])
        return stretch

    def _load(self, number: int) -> tuple[Rows, NDArray[Any]]:
        """Go on from the last chunk that any process has built. The first is not worth a file."""
        known, entry = number, None
        while known and not (entry := self._cache.find("blend", self._key(known))):
            known -= 1
        if entry:
            before, picks = self._read(entry)
        else:
            before = np.zeros(len(self.weights), np.int64)
            picks = self._draw(0, before)
        for following in range(known + 1, number + 1):
            build = partial(self._build, following, self._after(before, picks))
            before, picks = self._read(self._cache.entry("blend", self._key(following), build))
        return before, picks

    def _key(self, number: int) -> list[Any]:
        return [self.weights.tolist(), number]

    def _build(self, number: int, before: Rows, folder: Path) -> dict[str, Any]:
        self._draw(number, before).tofile(folder / "picks")
        return {"before": before.tolist()}

    def _read(self, entry: CacheEntry) -> tuple[Rows, NDArray[Any]]:
        return np.array(entry.facts["before"]), np.fromfile(entry.folder / "picks", self._dtype)

    def _draw(self, number: int, before: Rows) -> NDArray[Any]:
        drawn = np.flatnonzero(self.weights)  # a weight of zero would still win a tie at zero
        size = _start_of(number + 1) - _start_of(number)
        return drawn[blend_rule.draw(self.weights[drawn], before[drawn], size)].astype(self._dtype)

    def _after(self, before: Rows, picks: NDArray[Any]) -> Rows:
        return before + np.bincount(picks, minlength=len(self.weights))


def _start_of(number: int) -> int:
    if number > _DOUBLINGS:
        return (number - _DOUBLINGS) * _LARGEST
    return _FIRST << (number - 1) if number else 0


def _chunk_of(draws: Rows) -> Rows:
    early = np.frexp(draws // _FIRST)[1]  # the number of bits
    return np.where(draws < _LARGEST, early, _DOUBLINGS + draws // _LARGEST)

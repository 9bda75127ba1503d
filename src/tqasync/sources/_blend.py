"""Several sources as one, mixed by weight."""

import copy
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tqasync import _checks as checks
from tqasync.errors import ConfigError
from tqasync.sources._base import Chunk, IndexedSource, Order, Rows
from tqasync.sources._blend_order import QUICK, BlendOrder
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._merging import Form, forms_of, merge
from tqasync.sources._permutation import Permutation, Windowed, derive
from tqasync.sources._resolve import as_indexed
from tqasync.sources._routing import grouped, located
from tqasync.sources._weights import normalised, number

_RUN = 4096  # a part of a blend is shuffled by runs of this many draws
_WINDOW = 4


class _Phase(NamedTuple):
    """The draws from `start` on, until the weights change."""

    start: int
    draws: BlendOrder
    before: Rows
    """How often each source was drawn in earlier phases."""


class Blend(IndexedSource):
    """Draw t takes the source with the largest `weight * max(t, 1) - drawn so far`.

    Without weights, each source is used once in full. With weights, the blend ends at the first
    draw that finds its source used up; with `size` too, that source starts again. A row's tag
    `source` is the index of its source.
    """

    def __init__(
        self,
        sources: Iterable[Any],
        weights: Iterable[float] | None = None,
        size: int | None = None,
        *,
        cache_dir: Folder = None,
    ) -> None:
        if isinstance(sources, Mapping | IndexedSource) or not (
            listed := checks.list_of("sources", sources)
        ):
            raise ConfigError("a blend needs a list of sources, with at least one in it")
        shares = None if weights is None else _weights(weights, len(listed))
        self._size = checks.integer_or_none("size", size)
        self._cache = IndexCache(cache_dir)
        self.sources = tuple(as_indexed(source, "a blend") for source in listed)
        self._rows: Rows = np.array([len(source) for source in self.sources], np.int64)
        self._whole = weights is None and size is None
        self._length = int(self._rows.sum()) if self._whole else self._size
        if shares is None and not self._rows.any():
            raise ConfigError("every source of the blend is empty")
        shares = self._rows / self._rows.sum() if shares is None else shares
        self._phases = [self._phase(0, shares, np.zeros_like(self._rows))]
        self._forms: dict[str, Form] | None = None
        self._shuffle: _Shuffle | None = None
        self._inherited: list[tuple[Rows, Rows]] = []

    @classmethod
    def from_list(
        cls, items: Iterable[Any], size: int | None = None, *, cache_dir: Folder = None
    ) -> Self:
        """Read Megatron's `--data-path`: `["30", "a", "70", "b"]`, or paths alone."""
        listed = [
            it.strip() if isinstance(it, str) else it for it in checks.list_of("items", items)
        ]
        numeric = [number(item) is not None for item in listed]
        if not any(numeric):
            return cls(listed, None, size, cache_dir=cache_dir)
        if len(listed) % 2 or not all(numeric[::2]) or any(numeric[1::2]):
            raise ConfigError(
                f"the blend {listed} has weights for only some of its sources: "
                "put one before each source, or before none"
            )
        return cls(listed[1::2], map(float, listed[::2]), size, cache_dir=cache_dir)

    def reweight(self, weights: Iterable[float], *, at: int) -> Self:
        """A blend like this one before draw `at`, where the rule starts anew with these weights.

        Each source goes on from the row that it had reached.
        """
        shares, at = _weights(weights, len(self.sources)), checks.integer("at", at, least=0)
        if self.reach(at) < at:
            raise ConfigError(f"at={at} is past the end of the blend, which has {len(self)} draws")
        earlier = [phase for phase in self._phases if phase.start < at]
        last = earlier[-1] if earlier else self._phases[0]
        blend = copy.copy(self)
        before = last.before + last.draws.counts(at - last.start)
        blend._phases = [*earlier, self._phase(at, shares, before)]
        blend._whole, blend._length, blend._forms = False, self._size, None
        blend._inherited = self._spans()
        return blend

    def __len__(self) -> int:
        if self._length is None:
            self._length = self.reach(sys.maxsize)
        return self._length

    def quick_length(self) -> int | None:
        _, draws, before = self._phases[-1]
        open_ended = self._size is None and not self._whole
        if open_ended and draws.surely(self._rows - before) > QUICK:
            return None
        return len(self)

    def reach(self, stop: int) -> int:
        if self._length is not None:
            return min(stop, self._length)
        start, draws, before = self._phases[-1]
        return start + draws.reach(self._rows - before, stop - start)

    def row(self, position: int) -> Any:
        (source,), turns = self._locate(np.array([position]))
        return self.sources[source].row(int(self._rows_of(source, turns)[0]))

    def read(self, rows: Rows) -> Chunk:
        forms, (sources, turns) = self._common_forms(), self._locate(rows)
        groups = list(grouped(sources))
        chunks = [self.sources[it].read(self._rows_of(it, turns[places])) for it, places in groups]
        merged = merge(chunks, [places for _, places in groups], forms)
        return Chunk(merged.columns, [{"source": it} for it in sources.tolist()], len(rows))

    def shuffled(self, seed: int) -> IndexedSource:
        """Each source's rows are shuffled, and the draws stay, so every batch keeps the mix."""
        blend = copy.copy(self)
        blend._shuffle = _Shuffle(seed, self._spans(), {})
        return blend

    def order(self, seed: int, start: int, stop: int) -> Order:
        edges = np.append(np.arange(0, stop - start, _RUN), stop - start)
        runs = Permutation(len(edges) - 1, derive(seed, -1))(np.arange(len(edges) - 1))
        return Windowed(edges[runs], np.diff(edges)[runs], _WINDOW, seed)

    def _phase(self, start: int, weights: NDArray[np.float64], before: Rows) -> _Phase:
        for index in np.flatnonzero((weights > 0) & (self._rows == 0)).tolist():
            raise ConfigError(f"{self._name(index)} has a weight but no rows: give it weight 0")
        return _Phase(start, BlendOrder(weights, self._cache), before)

    def _locate(self, draws: Rows) -> tuple[Rows, Rows]:
        """Each draw's source, and how often that was drawn before."""
        sources, turns = np.empty((2, len(draws)), np.int64)
        for index, places, within in located(np.array([it.start for it in self._phases]), draws):
            phase = self._phases[index]
            sources[places], own = phase.draws.locate(within)
            turns[places] = phase.before[sources[places]] + own
        return sources, turns

    def _rows_of(self, source: int, turns: Rows) -> Rows:
        laps, rows = np.divmod(turns, self._rows[source])
        if self._shuffle:
            for lap, places in grouped(laps):
                rows[places] = self._shuffle.apply(source, self.sources[source], lap, rows[places])
        return rows

    def _spans(self) -> list[tuple[Rows, Rows]]:
        """What a shuffle mixes. After `reweight` it must not bring back rows that were drawn."""
        start = np.max([self._phases[-1].before, *(stop for _, stop in self._inherited)], axis=0)
        used = self._rows if self._whole else self._surely_used()
        return [*self._inherited, (start, np.maximum(start, used))]

    def _surely_used(self) -> Rows:
        start, draws, before = self._phases[-1]
        length = self.quick_length()
        stop = draws.surely(self._rows - before) if length is None else length - start
        return before + draws.counts_at_least(stop)

    def _common_forms(self) -> dict[str, Form]:
        if self._forms is None:
            drawn = np.flatnonzero(sum(phase.draws.weights for phase in self._phases)).tolist()
            samples = [self.sources[index].read(np.zeros(1, np.int64)) for index in drawn]
            self._forms = forms_of(samples, list(map(self._name, drawn)))
        return self._forms

    def _name(self, index: int) -> str:
        return f"source {index} of the blend ({self.sources[index]!r})"

    def __repr__(self) -> str:
        return f"a blend of {len(self.sources)} sources"


class _Shuffle(NamedTuple):
    """A new order for each lap through a source, of only those rows that the blend uses."""

    seed: int
    spans: list[tuple[Rows, Rows]]
    """Each source's turns from the first to the second are shuffled among themselves."""
    latest: dict[tuple[int, int], tuple[int, Order]]

    def apply(self, index: int, source: IndexedSource, lap: int, rows: Rows) -> Rows:
        size = len(source)
        for span, ends in enumerate(self.spans):
            start, stop = (min(max(int(end[index]) - lap * size, 0), size) for end in ends)
            if (inside := (start <= rows) & (rows < stop)).any():
                known = self.latest.get((index, span))
                if known is None or known[0] != lap:
                    order = source.order(derive(self.seed, index, lap), start, stop)
                    known = self.latest[index, span] = lap, order
                rows[inside] = start + known[1](rows[inside] - start)
        return rows


def _weights(weights: Iterable[float], sources: int) -> NDArray[np.float64]:
    shares = normalised("weights", weights)
    if len(shares) != sources:
        raise ConfigError(f"a blend of {sources} sources needs as many weights, not {len(shares)}")
    return shares

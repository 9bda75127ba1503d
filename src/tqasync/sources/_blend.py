"""`Blend`, which mixes several sources into one by weight, and the checks of such weights."""

import copy
import logging
import math
import sys
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tqasync import _checks as checks
from tqasync.errors import ConfigError
from tqasync.sources._base import Chunk, IndexedSource, Indices, Reordering
from tqasync.sources._blend_order import QUICK_DRAWS, BlendOrder
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._fields import Forms, forms_of, merge
from tqasync.sources._indexing import Permutation, Windowed, derive_seed, group_indices, route_rows
from tqasync.sources._records import keys_of, with_keys
from tqasync.sources._resolve import as_indexed

logger = logging.getLogger("tqasync.sources.files")

_RUN_DRAWS = 4096  # a part of a blend is shuffled by runs of this many draws
_WINDOW_RUNS = 4


class _Phase(NamedTuple):
    """The draws from `start` on, until the weights change."""

    start: int
    draws: BlendOrder
    before: Indices
    """How often each source was drawn in earlier phases."""


class Blend(IndexedSource):
    """A source that draws its rows from several others, by Megatron's rule.

    Draw t takes the source with the largest `weight * max(t, 1) - drawn so far`.
    A row's tag `source` is the index of its source in the attribute `sources`. A column that some
    sources lack is None in their rows.

    Args:
        sources: A list of anything that can be counted and indexed: lists, map-style datasets,
            files, or other indexed sources. Files are indexed now, to count their rows.
        weights: A proportion for each source; by default, their lengths. A source of weight zero is
            never drawn.
        size: The number of draws. A source that is used up starts again. Without `size`, the blend
            ends at the first draw that finds its source used up; or, without weights too, once each
            source has been used in full.
        cache_dir: The folder for the order of draws. By default `TQASYNC_CACHE_DIR`, or else
            `tqasync` in the user's cache folder.

    Raises:
        ConfigError: There is no source, or one cannot be indexed; the weights are not one finite
            number from zero up for each source, or are all zero; a source has a weight but no rows;
            or `size` is no positive integer.
        SchemaError: A source's files are malformed.
    """

    # What the first rows of the drawn sources have, found when it is first needed:
    _keys: tuple[str, ...] | None = None
    _sampled: Forms | None = None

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
        fractions = None if weights is None else _check_weights(weights, len(listed))
        self._size = checks.integer_or_none("size", size)
        self._cache = IndexCache(cache_dir)
        self.sources = tuple(as_indexed(source, "a blend") for source in listed)
        self._rows: Indices = np.array([len(source) for source in self.sources], np.int64)
        self._whole = weights is None and size is None
        self._length = int(self._rows.sum()) if self._whole else self._size
        if fractions is None and not self._rows.any():
            raise ConfigError("every source of the blend is empty")
        if fractions is None:
            fractions = self._rows / self._rows.sum()
            for index in np.flatnonzero(self._rows == 0).tolist():
                logger.warning("%s is empty, so it is never drawn", self._describe(index))
        self._phases = [self._new_phase(0, fractions, np.zeros_like(self._rows))]
        self._shuffle: _Shuffle | None = None
        self._inherited: list[tuple[Indices, Indices]] = []

    @classmethod
    def from_list(
        cls, items: Iterable[Any], size: int | None = None, *, cache_dir: Folder = None
    ) -> Self:
        """Read Megatron's `--data-path`: `["30", "a", "70", "b"]`, or paths alone.

        Args:
            items: Sources, with a weight before each of them or before none.
            size: As for `Blend`.
            cache_dir: As for `Blend`.

        Raises:
            ConfigError: Only some sources have a weight, or as for `Blend`.
        """
        listed = [
            item.strip() if isinstance(item, str) else item
            for item in checks.list_of("items", items)
        ]
        numeric = [parse_number(item) is not None for item in listed]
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

        Each source continues from the row that it had reached.

        Args:
            weights: A proportion for each source.
            at: The first draw that follows them, counted from 0.

        Raises:
            ConfigError: `at` is negative or past the end, or `Blend` would refuse the weights.
        """
        fractions = _check_weights(weights, len(self.sources))
        at = checks.integer("at", at, least=0)
        if self.reach(at) < at:
            raise ConfigError(f"at={at} is past the end of the blend, which has {len(self)} draws")
        earlier = [phase for phase in self._phases if phase.start < at]
        last = earlier[-1] if earlier else self._phases[0]
        blend = copy.copy(self)
        before = last.before + last.draws.counts(at - last.start)
        blend._phases = [*earlier, self._new_phase(at, fractions, before)]
        blend._whole, blend._length = False, self._size
        blend._keys = blend._sampled = None
        blend._inherited = self._spans()
        return blend

    def __len__(self) -> int:
        if self._length is None:
            self._length = self.reach(sys.maxsize)
        return self._length

    def quick_length(self) -> int | None:
        _, draws, before = self._phases[-1]
        open_ended = self._size is None and not self._whole
        if open_ended and draws.safe_draws(self._rows - before) > QUICK_DRAWS:
            return None
        return len(self)

    def reach(self, stop: int) -> int:
        if self._length is not None:
            return min(stop, self._length)
        start, draws, before = self._phases[-1]
        return start + draws.reach(self._rows - before, stop - start)

    def row(self, position: int) -> Any:
        (source,), ordinals = self._locate(np.array([position]))
        if self._keys is None:
            self._keys = keys_of(each.row(0) for each in self._drawn_sources())
        row = self.sources[source].row(int(self._rows_of(source, ordinals)[0]))
        return with_keys(row, self._keys)

    def read(self, rows: Indices) -> Chunk:
        if self._sampled is None:
            first = np.zeros(1, np.int64)
            self._sampled = forms_of([source.read(first) for source in self._drawn_sources()])
        sources, ordinals = self._locate(rows)
        by_source = list(group_indices(sources))
        chunks = [
            self.sources[index].read(self._rows_of(index, ordinals[indices]))
            for index, indices in by_source
        ]
        merged = merge(chunks, [indices for _, indices in by_source], self._sampled)
        tags = [{"source": source} for source in sources.tolist()]
        return replace(merged, tags=tags, provisional=True)  # since first rows are only a sample

    def shuffled(self, seed: int) -> IndexedSource:
        """Each source's rows are shuffled, and the draws stay, so every batch keeps the mix."""
        blend = copy.copy(self)
        blend._shuffle = _Shuffle(seed, self._spans(), {})
        return blend

    def order(self, seed: int, start: int, stop: int) -> Reordering:
        edges = np.append(np.arange(0, stop - start, _RUN_DRAWS), stop - start)
        runs = Permutation(len(edges) - 1, derive_seed(seed, -1))(np.arange(len(edges) - 1))
        return Windowed(edges[runs], np.diff(edges)[runs], _WINDOW_RUNS, seed)

    def with_text(self, names: Set[str]) -> IndexedSource:
        blend = copy.copy(self)
        blend.sources = tuple(source.with_text(names) for source in self.sources)
        blend._sampled = None
        return blend

    def _new_phase(self, start: int, weights: NDArray[np.float64], before: Indices) -> _Phase:
        for index in np.flatnonzero((weights > 0) & (self._rows == 0)).tolist():
            raise ConfigError(f"{self._describe(index)} has a weight but no rows: give it weight 0")
        return _Phase(start, BlendOrder(weights, self._cache), before)

    def _locate(self, draws: Indices) -> tuple[Indices, Indices]:
        """Each draw's source, and its ordinal: how often that source was drawn before."""
        sources, ordinals = np.empty((2, len(draws)), np.int64)
        starts = np.array([phase.start for phase in self._phases])
        for index, indices, within in route_rows(starts, draws):
            phase = self._phases[index]
            sources[indices], own = phase.draws.locate(within)
            ordinals[indices] = phase.before[sources[indices]] + own
        return sources, ordinals

    def _rows_of(self, source: int, ordinals: Indices) -> Indices:
        """The rows of a source that its draws with these ordinals read."""
        repetitions, rows = np.divmod(ordinals, self._rows[source])
        if self._shuffle:
            for repetition, at in group_indices(repetitions):
                rows[at] = self._shuffle.apply(source, self.sources[source], repetition, rows[at])
        return rows

    def _spans(self) -> list[tuple[Indices, Indices]]:
        """The ranges of each source's ordinals that a shuffle mixes.

        After `reweight`, a shuffle must not bring back rows that were drawn.
        """
        start = np.max([self._phases[-1].before, *(stop for _, stop in self._inherited)], axis=0)
        used = self._rows if self._whole else self._min_counts()
        return [*self._inherited, (start, np.maximum(start, used))]

    def _min_counts(self) -> Indices:
        """A lower bound on how often the whole blend draws each source."""
        start, draws, before = self._phases[-1]
        length = self.quick_length()
        stop = draws.safe_draws(self._rows - before) if length is None else length - start
        return before + draws.counts_at_least(stop)

    def _drawn_sources(self) -> list[IndexedSource]:
        drawn = np.flatnonzero(sum(phase.draws.weights for phase in self._phases))
        return [self.sources[index] for index in drawn.tolist()]

    def _describe(self, index: int) -> str:
        return f"source {index} of the blend ({self.sources[index]!r})"

    def __repr__(self) -> str:
        return f"a blend of {len(self.sources)} sources"


class _Shuffle(NamedTuple):
    """A new order for each repetition of a source, of only those rows that the blend uses."""

    seed: int
    spans: list[tuple[Indices, Indices]]
    """Each source's ordinals from the first array to the second are shuffled among themselves."""
    latest: dict[tuple[int, int], tuple[int, Reordering]]

    def apply(self, index: int, source: IndexedSource, repetition: int, rows: Indices) -> Indices:
        size = len(source)
        for span, ends in enumerate(self.spans):
            start, stop = (min(max(int(end[index]) - repetition * size, 0), size) for end in ends)
            if (inside := (start <= rows) & (rows < stop)).any():
                known = self.latest.get((index, span))
                if known is None or known[0] != repetition:
                    order = source.order(derive_seed(self.seed, index, repetition), start, stop)
                    known = self.latest[index, span] = repetition, order
                rows[inside] = start + known[1](rows[inside] - start)
        return rows


def _check_weights(weights: Iterable[float], sources: int) -> NDArray[np.float64]:
    scaled = normalise("weights", weights)
    if len(scaled) != sources:
        raise ConfigError(f"a blend of {sources} sources needs as many weights, not {len(scaled)}")
    return scaled


def parse_number(value: Any) -> float | None:
    """The number that a value is or spells, or None."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def normalise(what: str, values: Iterable[Any]) -> NDArray[np.float64]:
    """Check a blend's weights or a split's shares, and scale them to add up to 1."""
    if isinstance(values, Mapping):
        raise ConfigError(f"{what} must be a list of numbers, not {values!r}")
    given = checks.list_of(what, values)
    for value in given:
        if (found := parse_number(value)) is None or not 0 <= found < math.inf:
            raise ConfigError(
                f"{what} must be finite numbers, none of them negative, but {given} has {value!r}"
            )
    fractions = np.array([float(value) for value in given], np.float64)
    if not fractions.any():
        raise ConfigError(f"{what} are all zero in {given}: make at least one positive")
    fractions /= fractions.sum()
    return fractions

"""`Blend`, which mixes several sources into one by weight."""

import copy
import logging
import sys
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tqasync import _checks as checks
from tqasync.errors import ConfigError
from tqasync.sources._base import Chunk, IndexedSource, Indices, Reordering, Slice
from tqasync.sources._blend_order import QUICK_DRAWS, BlendOrder
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._fields import Forms, forms_of, merge
from tqasync.sources._fingerprint import Fingerprinter
from tqasync.sources._indexing import Permutation, Windowed, derive_seed, group_indices, route_rows
from tqasync.sources._records import keys_of, with_keys
from tqasync.sources._resolve import as_indexed
from tqasync.sources._shares import Extent, Share, normalise, overlap, parse_number

logger = logging.getLogger("tqasync.sources.files")

_RUN_DRAWS = 4096  # a part of a blend is shuffled by runs of this many draws
_WINDOW_RUNS = 4


class _Phase(NamedTuple):
    """The draws from `start` on, until the weights change."""

    start: int
    draws: BlendOrder
    before: Indices
    """How often each source was drawn in earlier phases."""


class PhaseStart(NamedTuple):
    """All that a phase depends on, as plain values that can be sent with each batch."""

    draw: int
    weights: tuple[float, ...]
    before: tuple[int, ...]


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

    _length: int | None

    # What the first rows of the drawn sources have, found when it is first needed:
    _keys: tuple[str, ...] | None = None
    _sampled: Forms | None = None

    # Defaults that old pickles need too:
    _by_length = False
    """Whether the first weights are the sources' lengths because none were given."""
    _legacy = False
    _origin: "tuple[Blend, Share] | None" = None
    """The blend and the share that this one is the `part` for."""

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
        size = checks.integer_or_none("size", size)
        self._cache = IndexCache(cache_dir)
        distinct = {id(source): source for source in listed}
        indexed = {key: as_indexed(source, "a blend") for key, source in distinct.items()}
        self._by_length = weights is None
        self._shuffle: _Shuffle | None = None
        self._set_sources([indexed[id(source)] for source in listed], fractions, size)
        if self._by_length:
            for index in np.flatnonzero(self._rows == 0).tolist():
                logger.warning("%s is empty, so it is never drawn", self._describe(index))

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
        return cls(*parse_list("items", items), size, cache_dir=cache_dir)

    def reweight(self, weights: Iterable[float], *, at: int) -> Self:
        """A blend like this one before draw `at`, where the rule starts anew with these weights.

        Each source continues from the row that it had reached.

        Args:
            weights: A proportion for each source.
            at: The first draw that follows them, counted from 0.

        Raises:
            ConfigError: `at` is negative or past the end, or `Blend` would refuse the weights.
        """
        fractions = self.check_weights(weights)
        at = checks.integer("at", at, least=0)
        if self.reach(at) < at:
            raise ConfigError(f"at={at} is past the end of the blend, which has {len(self)} draws")
        return self._reweighted(fractions, at)

    def check_weights(self, weights: Iterable[float]) -> tuple[float, ...]:
        """Refuse weights that this blend cannot have, and scale the others to add up to 1."""
        fractions = _check_weights(weights, len(self.sources))
        self._require_rows(fractions)
        return tuple(fractions.tolist())

    def phase_start(self, weights: Iterable[float], at: int) -> PhaseStart:
        """The start of a phase with these checked weights, at draw `at`."""
        return PhaseStart(at, tuple(weights), tuple(self._counts(at).tolist()))

    def from_phase(self, start: PhaseStart) -> Self:
        """A blend whose draws from `start` on are that phase's, whatever reweights led there."""
        at, weights, before = start
        earlier = [phase for phase in self._phases if phase.start < at]
        blend = copy.copy(self)
        blend._phases = [*earlier, self._new_phase(at, np.array(weights), np.array(before))]
        blend._whole, blend._length = False, self._size
        blend._keys = blend._sampled = blend._origin = None
        blend._by_length = self._by_length and at > 0
        return blend

    def has_size(self) -> bool:
        """Whether `size` was given, so that no weights change the length."""
        return self._size is not None

    def _reweighted(self, weights: Iterable[float], at: int) -> Self:
        blend = self.from_phase(self.phase_start(weights, at))
        blend._inherited = self._legacy_spans()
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
        if self._legacy:
            blend = copy.copy(self)
            blend._shuffle = _Shuffle(seed, self._legacy_spans(), {})
            return blend
        blend = self._with_resampled_sources(seed, self._rows)
        blend._shuffle = _Shuffle.of_all_rows(seed, len(self.sources))
        return blend

    def resampled(self, seed: int, stop: int) -> IndexedSource:
        if self._legacy or self._shuffle:
            return self
        held_out = None if stop == len(self) else (self._counts(stop), self._counts(len(self)))
        blend = self._with_resampled_sources(seed, held_out[0] if held_out else self._rows)
        if len(self) != self._rows[self._drawn()].sum() or self._restarts_a_source():
            blend._shuffle = _Shuffle.of_all_rows(seed, len(self.sources), held_out)
        return blend

    def may_resample(self) -> bool:
        return not (self._legacy or self._shuffle)

    def order(self, seed: int, start: int, stop: int) -> Reordering:
        edges = np.append(np.arange(0, stop - start, _RUN_DRAWS), stop - start)
        runs = Permutation(len(edges) - 1, derive_seed(seed, -1))(np.arange(len(edges) - 1))
        return Windowed(edges[runs], np.diff(edges)[runs], _WINDOW_RUNS, seed)

    def with_text(self, names: Set[str]) -> Self:
        blend = copy.copy(self)
        blend.sources = tuple(source.with_text(names) for source in self.sources)
        blend._origin = self._origin and (self._origin[0].with_text(names), self._origin[1])
        blend._sampled = None
        return blend

    def fingerprint(self, into: Fingerprinter) -> None:
        phases = [
            f"[{', '.join(f'{weight:.12g}' for weight in draws.weights)}]"
            + (f" from draw {start}" if start else "")
            for start, draws, _ in self._phases
        ]
        into.add("weights", " and ".join(phases))
        into.add("shuffle seed", self._shuffle and self._shuffle.seed)
        for index in np.flatnonzero(self._rows).tolist():  # a feed may give any of them a weight
            inner = into.within(f"source {index}", peers=len(self.sources))
            self.sources[index].fingerprint(inner)
            inner.add("length", self._rows[index])  # last, as errors name causes before effects

    def extents(self, start: int, stop: int) -> list[Extent]:
        if self._shuffle or (start, stop) == (0, len(self)):
            starts, stops = 0 * self._rows, self._rows * self._drawn()
        else:
            starts, stops = self._counts(start), self._counts(stop)
        ranges = zip(self.sources, starts.tolist(), stops.tolist(), strict=True)
        return [extent for source, *ends in ranges if ends[1] for extent in source.extents(*ends)]

    def repeats_rows(self) -> bool:
        drawn = self._drawn_sources()
        return (
            self._restarts_a_source()
            or any(source.repeats_rows() for source in drawn)
            or overlap(source.extents(0, len(source)) for source in drawn)
        )

    def part(self, share: Share) -> IndexedSource:
        """A blend of this share of every source, with this share of the size and of each phase."""
        sources = [source.part(share) if len(source) else source for source in self.sources]
        starts = [len(share.of(phase.start)) for phase in self._phases]
        size = self._size and len(share.of(self._size))
        has_rows = np.array([len(source) > 0 for source in sources])
        if size == 0 or not all(phase.draws.weights[has_rows].any() for phase in self._phases):
            return Slice(self, 0, 0)
        for index in np.flatnonzero(self._drawn() & ~has_rows).tolist():
            logger.warning(
                "%s has only %d rows, so the %s part has none of them",
                self._describe(index),
                self._rows[index],
                share.name,
            )
        blend = self._rebuilt(sources, size, starts)
        blend._origin = self, share
        return blend

    def legacy_order(self) -> IndexedSource:
        if self._origin:
            whole, share = self._origin
            return Slice.of(whole.legacy_order(), share)
        sources = [source.legacy_order() for source in self.sources]
        if [len(source) for source in sources] == self._rows.tolist():
            blend = copy.copy(self)
            blend.sources = tuple(sources)
        else:
            blend = self._rebuilt(sources, self._size, [phase.start for phase in self._phases])
        blend._legacy = True
        return blend

    def legacy_order_leaks(self) -> bool:
        if self._origin:
            whole, share = self._origin
            is_all = len(share.of(len(whole))) == len(whole)
            return (whole.repeats_rows() and not is_all) or whole.legacy_order_leaks()
        return any(source.legacy_order_leaks() for source in self._drawn_sources())

    def _set_sources(
        self, sources: list[IndexedSource], weights: NDArray[np.float64] | None, size: int | None
    ) -> None:
        """Take these sources, and draw them from the start by one set of weights."""
        self.sources, self._size = tuple(sources), size
        self._rows: Indices = np.array([len(source) for source in sources], np.int64)
        self._whole = weights is None and self._size is None
        self._length = int(self._rows.sum()) if self._whole else self._size
        if weights is None:
            if not self._rows.any():
                raise ConfigError("every source of the blend is empty")
            weights = self._rows / self._rows.sum()
        self._phases = [self._new_phase(0, weights, np.zeros_like(self._rows))]
        self._inherited: list[tuple[Indices, Indices]] = []

    def _rebuilt(self, sources: list[IndexedSource], size: int | None, starts: list[int]) -> Self:
        """A blend of other sources by the same weights, whose phases begin at `starts`."""
        has_rows = np.array([len(source) > 0 for source in sources])
        weights = [
            given if has_rows[given > 0].all() else normalise("weights", given * has_rows)
            for given in (phase.draws.weights for phase in self._phases)
        ]
        blend = copy.copy(self)
        blend._keys = blend._sampled = None
        blend._shuffle = self._shuffle and _Shuffle.of_all_rows(self._shuffle.seed, len(sources))
        blend._set_sources(sources, None if self._by_length or self._whole else weights[0], size)
        for later, start in zip(weights[1:], starts[1:], strict=True):
            blend = blend._reweighted(later, blend.reach(start))
        return blend

    def _with_resampled_sources(self, seed: int, stops: Indices) -> Self:
        blend = copy.copy(self)
        blend.sources = tuple(
            source.resampled(derive_seed(seed, index, -1), stop) if stop else source
            for index, (source, stop) in enumerate(zip(self.sources, stops.tolist(), strict=True))
        )
        return blend

    def _restarts_a_source(self) -> bool:
        """Whether a source is used up and starts again. The quotas mostly tell, with no index."""
        if self._size is None:
            return False
        start, draws, before = self._phases[-1]
        if (self._min_counts() > self._rows).any():
            return True
        return draws.reach(self._rows - before, self._size - start) < self._size - start

    def _counts(self, stop: int) -> Indices:
        """How often each source is drawn before draw `stop`."""
        start, draws, before = [phase for phase in self._phases if phase.start <= stop][-1]
        return before + draws.counts(stop - start)

    def _new_phase(self, start: int, weights: NDArray[np.float64], before: Indices) -> _Phase:
        self._require_rows(weights)
        return _Phase(start, BlendOrder(weights, self._cache), before)

    def _require_rows(self, weights: NDArray[np.float64]) -> None:
        for index in np.flatnonzero((weights > 0) & (self._rows == 0)).tolist():
            raise ConfigError(f"{self._describe(index)} has a weight but no rows: give it weight 0")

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

    def _legacy_spans(self) -> list[tuple[Indices, Indices]]:
        """The ranges of each source's ordinals that a shuffle of `legacy_order` mixes.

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

    def _drawn(self) -> NDArray[np.bool_]:
        """Whether each source has a weight in some phase."""
        return np.asarray(np.any([phase.draws.weights for phase in self._phases], axis=0))

    def _drawn_sources(self) -> list[IndexedSource]:
        return list(compress(self.sources, self._drawn()))

    def _describe(self, index: int) -> str:
        return f"source {index} of the blend ({self.sources[index]!r})"

    def __repr__(self) -> str:
        return f"a blend of {len(self.sources)} sources"


class _Shuffle(NamedTuple):
    """A new order for each repetition of a source."""

    seed: int
    spans: list[tuple[Indices, Indices]]
    """Each source's ordinals from the first array to the second are shuffled among themselves."""
    latest: dict[tuple[int, int], tuple[int, Reordering]]
    held_out: tuple[Indices, Indices] | None = None
    """Each source's rows from the first array to the second stay in place."""

    @classmethod
    def of_all_rows(
        cls, seed: int, sources: int, held_out: tuple[Indices, Indices] | None = None
    ) -> Self:
        span = np.zeros(sources, np.int64), np.full(sources, sys.maxsize)
        return cls(seed, [span], {}, held_out)

    def apply(self, index: int, source: IndexedSource, repetition: int, rows: Indices) -> Indices:
        """The rows that take the places of `rows` in one repetition of source `index`."""
        if self.held_out is None:
            return self._permute(index, source, repetition, rows)
        # Permuting again until a row is none of those held out gives a permutation of the others.
        start, stop = (ends[index] for ends in self.held_out)
        moving = (rows < start) | (rows >= stop)
        while moving.any():
            rows[moving] = self._permute(index, source, repetition, rows[moving])
            moving &= (start <= rows) & (rows < stop)
        return rows

    def _permute(
        self, index: int, source: IndexedSource, repetition: int, rows: Indices
    ) -> Indices:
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


def parse_list(what: str, items: Any) -> tuple[list[Any], list[float] | None]:
    """The sources in Megatron's `--data-path`, and their weights if it has any."""
    listed = [
        item.strip() if isinstance(item, str) else item for item in checks.list_of(what, items)
    ]
    numeric = [parse_number(item) is not None for item in listed]
    if not any(numeric):
        return listed, None
    if len(listed) % 2 or not all(numeric[::2]) or any(numeric[1::2]):
        raise ConfigError(
            f"the blend {listed} has weights for only some of its sources: "
            "put one before each source, or before none"
        )
    return listed[1::2], [float(item) for item in listed[::2]]


def _check_weights(weights: Iterable[float], sources: int) -> NDArray[np.float64]:
    scaled = normalise("weights", weights)
    if len(scaled) != sources:
        raise ConfigError(f"a blend of {sources} sources needs as many weights, not {len(scaled)}")
    return scaled

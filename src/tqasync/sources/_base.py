"""The base classes of sources, indexed and sequential, and the chunks of rows that both give."""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Set
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from tqasync.sources._fingerprint import Fingerprinter, spread
from tqasync.sources._indexing import Indices as Indices
from tqasync.sources._indexing import Permutation
from tqasync.sources._shares import Extent, Share

Reordering: TypeAlias = Callable[[Indices], Indices]
"""Maps indices in a shuffled source to those in the original."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """Rows read from a source, whose `columns` and `tags` can be passed to `put` unchanged."""

    columns: dict[str, Any]
    tags: list[dict[str, Any]] | None
    rows: int
    provisional: bool = False
    """Whether its types come from these rows alone, so that later chunks may need wider ones."""


class IndexedSource(ABC):
    """A source that can be read in any order, from any thread or any process with a copy.

    The first use, `len` included, may build an index, and so block for long.
    """

    _store: str | None = None
    """Names the table that this source was made from, which other sources may read too."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Indices) -> Chunk:
        """Read these rows, of which there is at least one, in this order."""

    def __getitem__(self, t: int) -> Any:
        """One row, as a dict."""
        t = operator.index(t)
        position = t + len(self) if t < 0 else t
        if position < 0 or self.reach(position + 1) <= position:
            raise IndexError(f"{self!r} has {len(self)} rows, and so no row {t}")
        return self.row(position)

    def __iter__(self) -> Iterator[Any]:
        return map(self.row, range(len(self)))

    def row(self, position: int) -> Any:
        columns = self.read(np.array([position], np.int64)).columns
        return {name: column[0] for name, column in columns.items()}

    def quick_length(self) -> int | None:
        """`len`, or None where that would put off the first row. Every copy answers alike."""
        return len(self)

    def reach(self, stop: int) -> int:
        """`min(stop, len(self))`, which a source may know long before it knows its length."""
        return min(stop, len(self))

    def shuffled(self, seed: int) -> "IndexedSource":
        """The source in an order that depends on the seed alone."""
        return Reordered(self.resampled(seed, len(self)), self.order(seed, 0, len(self)))

    def resampled(self, seed: int, stop: int) -> "IndexedSource":
        """The source with its rows before `stop` chosen anew, if it uses only some of its data.

        The rows from `stop` on stay as they are, and none of them is chosen.
        """
        return self

    def may_resample(self) -> bool:
        """Whether `resampled` may choose rows that the source does not have in order."""
        return False

    def order(self, seed: int, start: int, stop: int) -> Reordering:
        """A shuffle of the rows from `start` to `stop`, counted from 0, that is cheap to read."""
        return Permutation(stop - start, seed)

    def with_text(self, names: Set[str]) -> "IndexedSource":
        """The same rows, with no numbers parsed from the text of these columns.

        That changes a CSV file's cells and the values of `key=value` folders, which have no type.
        """
        return self

    def fingerprint(self, into: Fingerprinter) -> None:
        """Add what tells this source from one with other rows. By default, a sample of them."""
        into.add_table(len(self), lambda rows: self.read(np.array(rows, np.int64)).columns)

    def extents(self, start: int, stop: int) -> list[Extent]:
        """Where the rows from `start` to `stop` are stored. It may cover more than them."""
        return [Extent(self._store or id(self), range(start, stop))]

    def repeats_rows(self) -> bool:
        """Whether some stored rows come more than once, so that two slices could share them."""
        return False

    def part(self, share: Share) -> "IndexedSource":
        """A share of the stored rows, none of which is in the part for another share."""
        return Slice.of(self, share)

    def legacy_order(self) -> "IndexedSource":
        """The source as the first release ordered it, to finish an epoch that began there.

        That release split every blend by its draws, and shuffled only the rows that a blend uses in
        order. So the length, too, may differ by a few rows.
        """
        return self

    def legacy_order_leaks(self) -> bool:
        """Whether `legacy_order` is or holds a part that shares rows with another of its split."""
        return False


class SequentialSource(ABC):
    """A source that is read from start to end, in the process that has it."""

    repeatable: bool
    """Whether `chunks` can be called again. An iterator is used up by its first pass."""

    @abstractmethod
    def chunks(self, size: int) -> AsyncGenerator[Chunk, None]:
        """Read one pass in chunks of `size` rows and a smaller last one, never blocking the loop.

        Close the generator, as with `contextlib.aclosing`, to leave a pass early.
        """

    @abstractmethod
    def shuffled(self, seed: int) -> "SequentialSource":
        """The same rows, mixed within a bounded window."""


class Reordered(IndexedSource):
    """A view of a source with its rows in another order."""

    def __init__(self, source: IndexedSource, order: Reordering) -> None:
        self._source = source
        self._order = order

    def __len__(self) -> int:
        return len(self._source)

    def read(self, rows: Indices) -> Chunk:
        return self._source.read(self._order(rows))

    def with_text(self, names: Set[str]) -> IndexedSource:
        return Reordered(self._source.with_text(names), self._order)

    def fingerprint(self, into: Fingerprinter) -> None:
        into.add_hash("order of rows", self._order(np.array(spread(len(self), 64), np.int64)))
        self._source.fingerprint(into.within("the shuffled source"))

    def __repr__(self) -> str:
        return f"{self._source!r}, shuffled"


class Slice(IndexedSource):
    """A view of a source's rows from `start` to `stop`."""

    # Defaults that old pickles need too:
    _share: Share | None = None
    _keeps_rows = False
    """Whether it is never resampled, since other parts may have the rows that its source leaves."""

    def __init__(
        self, source: IndexedSource, start: int, stop: int, share: Share | None = None
    ) -> None:
        self._source = source
        self._start = start
        self._stop = stop
        self._share = share

    @classmethod
    def of(cls, source: IndexedSource, share: Share) -> Self:
        rows = share.of(len(source))
        return cls(source, rows.start, rows.stop, share)

    def __len__(self) -> int:
        return self._stop - self._start

    def row(self, position: int) -> Any:
        return self._source.row(self._start + position)

    def read(self, rows: Indices) -> Chunk:
        return self._source.read(self._start + rows)

    def resampled(self, seed: int, stop: int) -> IndexedSource:
        return self._over(self._source.resampled(seed, stop)) if self.may_resample() else self

    def may_resample(self) -> bool:
        """Only the first part of a split takes rows that no part has, so that no two share one."""
        return not (self._start or self._keeps_rows) and self._source.may_resample()

    def part(self, share: Share) -> IndexedSource:
        part = Slice.of(self, share)
        part._keeps_rows = True
        return part

    def order(self, seed: int, start: int, stop: int) -> Reordering:
        return self._source.order(seed, self._start + start, self._start + stop)

    def with_text(self, names: Set[str]) -> IndexedSource:
        return self._over(self._source.with_text(names))

    def fingerprint(self, into: Fingerprinter) -> None:
        into.add("range", f"{self._start} to {self._stop}")
        self._source.fingerprint(into.within("the split source"))

    def extents(self, start: int, stop: int) -> list[Extent]:
        if (start, stop) == (0, len(self)) and self.may_resample():
            stop = len(self._source)
        return self._source.extents(self._start + start, self._start + stop)

    def legacy_order(self) -> IndexedSource:
        source = self._source.legacy_order()
        return Slice.of(source, self._share) if self._share else self._over(source)

    def legacy_order_leaks(self) -> bool:
        return self._source.legacy_order_leaks()

    def _over(self, source: IndexedSource) -> "Slice":
        view = copy.copy(self)
        view._source = source
        return view

    def __repr__(self) -> str:
        return f"{self._source!r}[{self._start}:{self._stop}]"

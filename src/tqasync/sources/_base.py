"""The two kinds of source, and the chunks of rows that both give."""

import operator
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tqasync.sources._permutation import Permutation

Rows: TypeAlias = NDArray[np.int64]
Order: TypeAlias = Callable[[Rows], Rows]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Some rows. `put` takes `columns` and `tags` as they are."""

    columns: dict[str, Any]
    tags: list[dict[str, Any]] | None
    rows: int


class IndexedSource(ABC):
    """Rows that can be read in any order, from any thread, and by whichever process holds a copy.

    The first use, `len` included, may build an index, and so block for long.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Rows) -> Chunk:
        """These rows, of which there is at least one, in this order."""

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
        """The same rows, in an order that depends on the seed alone."""
        return Reordered(self, self.order(seed, 0, len(self)))

    def order(self, seed: int, start: int, stop: int) -> Order:
        """A shuffle of the rows from `start` to `stop`, counted from 0, that is cheap to read."""
        return Permutation(stop - start, seed)


class SequentialSource(ABC):
    """Rows that come one after another, in the process that has the source."""

    repeatable: bool
    """Whether `chunks` can be called again. An iterator is used up by its first pass."""

    @abstractmethod
    def chunks(self, size: int) -> AsyncGenerator[Chunk, None]:
        """A pass, in chunks of `size` rows and a smaller last one. It never blocks the loop.

        Close it, as with `contextlib.aclosing`, to leave a pass early.
        """

    @abstractmethod
    def shuffled(self, seed: int) -> "SequentialSource":
        """The same rows, mixed within a bounded window."""


class Reordered(IndexedSource):
    def __init__(self, source: IndexedSource, order: Order) -> None:
        self._source = source
        self._order = order

    def __len__(self) -> int:
        return len(self._source)

    def read(self, rows: Rows) -> Chunk:
        return self._source.read(self._order(rows))

    def __repr__(self) -> str:
        return f"{self._source!r}, shuffled"

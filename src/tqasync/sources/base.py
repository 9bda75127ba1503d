"""The two kinds of source, and the chunks of rows that both give."""

import operator
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tqasync.sources.permutation import Permutation

Rows: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Some rows. `put` takes `columns` and `tags` as they are."""

    columns: dict[str, Any]
    tags: list[dict[str, Any]] | None
    rows: int


class Indexed(ABC):
    """Rows that can be read in any order, from any thread, and by whichever process holds a copy.

    The first use, `len` included, may build an index, and so block for long.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Rows) -> Chunk:
        """These rows, of which there is at least one, in this order. The caller owns the values."""

    def __getitem__(self, t: int) -> dict[str, Any]:
        return _first_row(self.read(np.array([self._position(t)], np.int64)).columns)

    def shuffled(self, seed: int) -> "Indexed":
        """The same rows, in an order that depends on the seed alone."""
        return Reordered(self, Permutation(len(self), seed))

    def _position(self, t: int) -> int:
        size, t = len(self), operator.index(t)
        if not -size <= t < size:
            raise IndexError(f"{self!r} has {size} rows, and so no row {t}")
        return t % size


class Sequential(ABC):
    """Rows that come one after another, in the process that has the source."""

    repeatable: bool
    """Whether `chunks` can be called again. An iterator is used up by its first pass."""

    @abstractmethod
    def chunks(self, size: int) -> AsyncGenerator[Chunk, None]:
        """A pass, in chunks of `size` rows and a smaller last one. It never blocks the loop.

        Close it, as with `contextlib.aclosing`, to leave a pass early.
        """

    @abstractmethod
    def shuffled(self, seed: int) -> "Sequential":
        """The same rows, mixed within a bounded window."""


class Reordered(Indexed):
    def __init__(self, source: Indexed, order: Permutation) -> None:
        self._source = source
        self._order = order

    def __len__(self) -> int:
        return len(self._source)

    def read(self, rows: Rows) -> Chunk:
        return self._source.read(self._order(rows))

    def __repr__(self) -> str:
        return f"{self._source!r}, shuffled"


def _first_row(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _first_row(column) if isinstance(column, Mapping) else column[0]
        for name, column in columns.items()
    }

"""`split`, which cuts a source into parts for training, validation and testing."""

import re
from collections.abc import Iterable, Set
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tqasync.errors import ConfigError
from tqasync.sources._base import Chunk, IndexedSource, Indices, Reordering
from tqasync.sources._blend import normalise
from tqasync.sources._resolve import as_indexed


class Split(NamedTuple):
    """The parts that `split` returns. One whose share is zero is None."""

    # `Any` in place of None, which only the caller's own zero gives, so that none need test for it.
    train: IndexedSource | Any
    valid: IndexedSource | Any
    test: IndexedSource | Any


def split(source: Any, shares: str | Iterable[float]) -> Split:
    """Cut a source into consecutive parts for training, validation and testing.

    Args:
        source: Anything that can be counted and indexed: a list, a map-style dataset, files, or
            another indexed source.
        shares: Up to three proportions, as a list or as a string such as "98,1,1".

    Returns:
        The named tuple `(train, valid, test)`. A part whose share is zero or left out is None.

    Raises:
        ConfigError: The source is empty or cannot be indexed; the shares are over three, all zero,
            or not all finite numbers from zero up; or a share above zero comes out with no row.
        SchemaError: The source's files are malformed. They are indexed now, to count their rows.
    """
    given = re.split(r"\s*[,/]\s*|\s+", shares.strip()) if isinstance(shares, str) else shares
    parts = normalise("a split's shares", given).tolist()
    if len(parts) > len(Split._fields):
        raise ConfigError(f"a split has three shares at most (train, valid, test), not {shares!r}")
    parts += [0.0] * (len(Split._fields) - len(parts))
    whole = as_indexed(source, "a split")
    if not len(whole):
        raise ConfigError(f"{whole!r} is empty, so it cannot be split")
    cuts = [0, *(round(fraction * len(whole)) for fraction in accumulate(parts))]
    slices = []
    for name, fraction, (start, stop) in zip(Split._fields, parts, pairwise(cuts), strict=True):
        if fraction and start == stop:
            raise ConfigError(
                f"the {name} share of {shares!r} comes out empty, as {whole!r} has only "
                f"{len(whole)} rows: make it larger, or 0"
            )
        slices.append(Slice(whole, start, stop) if fraction else None)
    return Split(*slices)


class Slice(IndexedSource):
    """A view of a source's rows from `start` to `stop`."""

    def __init__(self, source: IndexedSource, start: int, stop: int) -> None:
        self._source = source
        self._start = start
        self._stop = stop

    def __len__(self) -> int:
        return self._stop - self._start

    def row(self, position: int) -> Any:
        return self._source.row(self._start + position)

    def read(self, rows: Indices) -> Chunk:
        return self._source.read(self._start + rows)

    def order(self, seed: int, start: int, stop: int) -> Reordering:
        return self._source.order(seed, self._start + start, self._start + stop)

    def with_text(self, names: Set[str]) -> IndexedSource:
        return Slice(self._source.with_text(names), self._start, self._stop)

    def __repr__(self) -> str:
        return f"{self._source!r}[{self._start}:{self._stop}]"

"""The rows and the blobs as they were at one moment, for a snapshot that is encoded over many.

Taking one is a plain copy of memory. All that is done row by row waits for the encoder. The methods
that return `Any` give a `Deferred`, which stands in a snapshot for a value of the declared type.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqasync._controller.persistence.snapshot import SavedBlobs
from tqasync._controller.state.blobs import BlobRecord, BlobRefCounts, Usage
from tqasync._controller.state.incremental_work import slices
from tqasync._controller.state.table import Table
from tqasync._formats.encoding import Deferred, encode_in_pieces


class RowsCopy:
    """Take every column that is wanted before the table changes."""

    def __init__(self, table: Table) -> None:
        self._alive = table.alive[: table.end].copy()
        self._rows = table.rows
        # A table never changes the id in a slot: it moves its rows to new arrays.
        self.ids: Any = Deferred.array(table.ids.dtype, (table.rows,), self._parts(table.ids))

    def array(self, column: NDArray[Any]) -> Any:
        shape = (self._rows, *column.shape[1:])
        return Deferred.array(column.dtype, shape, self._parts(column[: len(self._alive)].copy()))

    def items(
        self, column: NDArray[Any] | None, convert: Callable[[Iterable[Any]], list[Any]] = list
    ) -> Any:
        if column is None:
            return None
        return Deferred.items(
            self._rows, map(convert, self._drain(column[: len(self._alive)].copy()))
        )

    def _parts(self, column: NDArray[Any]) -> Iterator[NDArray[Any]]:
        for part in slices(len(self._alive)):
            yield column[part].compress(self._alive[part], axis=0)

    def _drain(self, objects: NDArray[Any]) -> Iterator[list[Any]]:
        """Letting go of a million objects takes too long for one turn."""
        for part in slices(len(objects)):
            yield objects[part][self._alive[part]].tolist()
            objects[part] = None


class BlobsCopy:
    def __init__(self, blobs: BlobRefCounts) -> None:
        self.entries = blobs.by_number()
        self.numbers: defaultdict[Usage, list[int]] = defaultdict(list)
        """Those of each partition. It is complete once any of its `Deferred`s has been encoded."""

        self._sorting = self._sort()

    def of(self, usage: Usage) -> Any:
        def pieces() -> Iterator[bytes]:
            numbers = self.numbers[usage]
            yield from encode_in_pieces(
                SavedBlobs(
                    numbers=np.array(numbers, np.int64),
                    names=self._names(numbers),
                    counted=self._sizes(numbers, lambda it: it.counted),
                    extents=self._sizes(numbers, lambda it: it.extent),
                )
            )

        return self._once_sorted(pieces())

    def names_outside(self, usages: set[Usage]) -> Any:
        def pieces() -> Iterator[bytes]:
            others = (numbers for usage, numbers in self.numbers.items() if usage not in usages)
            yield from self._names([number for some in others for number in some]).pieces

        return self._once_sorted(pieces())

    def parts(self, numbers: list[int]) -> Iterator[list[BlobRecord]]:
        for part in slices(len(numbers)):
            yield [entry for number in numbers[part] if (entry := self.entries[number])]

    def _names(self, numbers: list[int]) -> Any:
        return Deferred.items(
            len(numbers), ([it.name for it in part] for part in self.parts(numbers))
        )

    def _sizes(self, numbers: list[int], size: Callable[[BlobRecord], int]) -> Any:
        parts = (np.fromiter(map(size, part), np.int64) for part in self.parts(numbers))
        return Deferred.array(np.dtype(np.int64), (len(numbers),), parts)

    def _once_sorted(self, pieces: Iterator[bytes]) -> Deferred:
        return Deferred(piece for some in (self._sorting, pieces) for piece in some)

    def _sort(self) -> Iterator[bytes]:
        """Its empty pieces are where the encoder may pause."""
        for part in slices(len(self.entries)):
            for number, entry in enumerate(self.entries[part], part.start):
                if entry:
                    self.numbers[entry.usage].append(number)
            yield b""

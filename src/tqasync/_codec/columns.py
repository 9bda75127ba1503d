"""Column classes that carry their kind and dtype, whatever rows they hold. They need no torch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tqasync._schema import Field


class ObjectColumn(list[Any]):
    """Values that a new field holds as objects, even where all of them are numbers."""


class OptionalColumn(ObjectColumn):
    """The values of a key that only some rows have, with None for the others.

    Rows of the partition that came without the field, or will, are then None there too. A row
    that is `absent` lacks the key, so a value that it already has in the queue is kept.
    """

    def __init__(self, values: Iterable[Any], absent: Iterable[int] = ()) -> None:
        super().__init__(values)
        self.absent = list(absent)


class PartialTable(dict[str, Any]):
    """Columns whose values at some rows are only defaults, for rows that do not have the field."""

    def __init__(self, columns: Mapping[str, Any], absent: dict[str, list[int]]) -> None:
        super().__init__(columns)
        self.absent = absent


class StackedColumn(list[Any]):
    """The tensors that the rows of a lazy stack have under one key. Their shapes may differ.

    A source's arrays also come this way, with the `axis` on which its rows are known to vary.
    """

    def __init__(self, rows: Iterable[Any], axis: int | None = None) -> None:
        super().__init__(rows)
        self.axis = axis


class NumberColumn(list[Any]):
    """Python numbers, or lists of them, with the dtype and the row's shape that their source needs.

    `field` may have a placeholder where `dtype` is resolved, for a blend to join with others.
    """

    def __init__(self, values: Iterable[Any], field: Field, dtype: str) -> None:
        super().__init__(values)
        self.field = field
        self.dtype = dtype
        self.shape = field.shape


class RaggedColumn(Sequence[NDArray[Any]]):
    """Arrays that lie end to end: row i is `values[offsets[i] : offsets[i + 1]]`.

    Making a jagged tensor and taking it apart again costs more than storing a batch does.
    """

    def __init__(self, values: NDArray[Any], offsets: NDArray[np.int64]) -> None:
        self.values = values
        self.offsets = offsets

    @classmethod
    def of(cls, rows: Sequence[NDArray[Any]], dtype: str) -> Self:
        offsets = np.cumsum([0, *map(len, rows)])
        return cls(np.concatenate(rows, dtype=dtype), offsets)

    @classmethod
    def joined(cls, parts: Sequence[Self], dtype: str) -> Self:
        sizes = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])
        values = [part.values[part.offsets[0] : part.offsets[-1]] for part in parts]
        return cls(np.concatenate(values, dtype=dtype), sizes.cumsum())

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[row] for row in chosen]
        return self.values[self.offsets[chosen] : self.offsets[chosen + 1]]

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def tolist(self) -> list[Any]:
        return [row.tolist() for row in self]

    def __repr__(self) -> str:
        return f"<{len(self)} ragged rows of {self.values.dtype}>"

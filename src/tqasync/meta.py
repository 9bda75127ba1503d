"""`BatchMeta`, which names the rows of a batch and carries their keys, tags and lease ref."""

import operator
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, Self, SupportsIndex

from msgspec import Struct
from msgspec.structs import replace

from tqasync._schema import FieldKey
from tqasync._wire import LeaseRef

_PER_ROW = (
    "ids", "keys", "tags", "padding", "groups", "versions", "probabilities", "drops", "group_ids",
)  # fmt: skip


class Drop(Struct, frozen=True):
    """Why a row was dropped."""

    task: str | None
    """The task that dropped it. None for a row of a failed group, which no task gets."""

    reason: str
    """As in `TaskStatus.dropped`, such as "stale" or "failed"."""

    error: str | None = None
    """The text of the error that ended its last delivery or its group, if there was one."""


class BatchMeta(Struct, frozen=True):
    """Names some rows. It is picklable, and any `Queue` on the same controller accepts it.

    `meta[2:4]`, `meta[3]`, `meta[[0, 5]]` and `meta[mask]` each give a `BatchMeta` of those rows.
    """

    partition: str
    ids: tuple[int, ...]
    keys: tuple[str | None, ...]
    tags: tuple[dict[str, Any], ...]
    padding: tuple[bool, ...]
    """True where a row only repeats another to fill a batch. Leave it out of the loss."""

    fields: tuple[FieldKey, ...]
    groups: tuple[str | int | None, ...]
    versions: tuple[int, ...]

    probabilities: tuple[float, ...] | None = None
    """The chance that each row had of being drawn, from a sampler that tells."""

    totals: dict[str, int | float] = {}
    """The sum of each tag in `totals=` over the mini-step: all ranks, and no padding."""

    step: int | Any = None  # not `| None`, or a type checker would refuse `meta.step + 1`
    """The step's number, from 0. None unless a stream yielded these rows."""

    micro_step: int = 0
    last_in_step: bool = True

    _queue: str = ""
    _lease_ref: LeaseRef | None = None

    drops: tuple[Drop, ...] = ()
    """Why each row was dropped. Empty unless `find(dropped=True)` gave these rows."""

    group_ids: tuple[int | None, ...] = ()
    """A number for each row's group, which no other group of the partition has, or else None."""

    mini_step: int = 0
    """The mini-step's number within its step, from 0. A step is one, unless a stream splits it."""

    last_in_mini_step: bool = True
    """Whether this micro-batch ends its mini-step, so that the optimiser is to run."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice | SupportsIndex | Iterable[int]) -> Self:
        rows = self._rows(index)

        def pick(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple([values[row] for row in rows])

        lease_ref = self._lease_ref and replace(
            self._lease_ref, positions=pick(self._lease_ref.positions)
        )
        columns = {name: pick(values) for name in _PER_ROW if (values := getattr(self, name))}
        return replace(self, _lease_ref=lease_ref, **columns)

    def _split(self, sizes: list[int]) -> list[Self]:
        """Split the meta of a share into those of its micro-batches."""
        if len(sizes) == 1:
            return [self]
        metas = []
        for index, (start, stop) in enumerate(pairwise([0, *accumulate(sizes)])):
            rows, last = self[start:stop], stop == len(self)
            metas.append(replace(rows, micro_step=index, last_in_step=last, last_in_mini_step=last))
        return metas

    def _rows(self, index: Any) -> Iterable[int]:
        """The row indices that a slice, an integer, a list or a mask selects."""
        if isinstance(index, slice):
            return range(len(self))[index]
        if hasattr(index, "tolist"):
            index = index.tolist()
        if not isinstance(index, Iterable):
            return [operator.index(index)]
        rows = [row.item() if hasattr(row, "item") else row for row in index]
        if not rows or not all(isinstance(row, bool) for row in rows):
            return rows
        if len(rows) != len(self):
            raise IndexError(f"a mask of {len(rows)} cannot select from {len(self)} rows")
        return [row for row, chosen in enumerate(rows) if chosen]

    def __hash__(self) -> int:
        return hash((self.partition, self.ids, self.step, self.micro_step))

    def __repr__(self) -> str:
        ids = ", ".join(map(str, self.ids[:8])) + (", ..." if len(self) > 8 else "")
        step = "" if self.step is None else f", step={self.step}, micro_step={self.micro_step}"
        return f"BatchMeta({self.partition!r}, {len(self)} rows, ids=[{ids}]{step})"

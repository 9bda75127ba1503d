"""`sampler="fifo"`: rows in the order in which they became ready."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from tqasync.protocols import Ids, Locality, PlaceOrder, Request, Rows, Sampler, Selection
from tqasync.samplers._order import FifoOrder
from tqasync.samplers._structures import IdDeque


class Fifo:
    """Selects the oldest ready rows. Returned rows go first, since they have waited longest.

    A subclass may select in another order, so it has neither rewinding nor locality unless it
    overrides `rewind_order` or `with_unit_locality`.
    """

    def __init__(self) -> None:
        self._deque = IdDeque()

    @classmethod
    def with_unit_locality(cls, locality: Locality, options: Mapping[str, Any]) -> Sampler | None:
        return _FifoByUnit(locality, **options) if cls is Fifo else None

    def rewind_order(self, epoch: int) -> PlaceOrder | None:
        return FifoOrder() if type(self) is Fifo else None

    @classmethod
    def _full_steps(cls) -> bool:
        return cls is Fifo

    def add(self, rows: Rows) -> None:
        if rows.returned:
            self._deque.prepend(rows.ids)
        else:
            self._deque.append(rows.ids)

    def retag(self, rows: Rows) -> None:
        pass

    def remove(self, ids: Ids) -> None:
        self._deque.remove(ids)

    def select(self, request: Request) -> Selection | None:
        if not request.is_met_by(len(self._deque)):
            return None
        return Selection(self._deque.take(request.size))

    def state_dict(self) -> dict[str, Any]:
        return {"line": self._deque.to_array()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._deque.append(state["line"])


class _FifoByUnit:
    """`Fifo` with a queue for each storage unit. It selects the rows of far units last."""

    def __init__(self, locality: Locality) -> None:
        self._locality = locality
        self._queues: dict[str, OrderedDict[int, int]] = {}  # unit -> id -> index in the order
        self._unit_of: dict[int, str] = {}
        self._first = self._last = 0

    @classmethod
    def _full_steps(cls) -> bool:
        return True

    def add(self, rows: Rows) -> None:
        pairs = list(zip(rows.ids.tolist(), self._locality.units_of(rows.ids), strict=True))
        self._unit_of.update(pairs)
        for id, unit in reversed(pairs) if rows.returned else pairs:
            queue = self._queues.setdefault(unit, OrderedDict())
            if rows.returned:
                queue[id] = self._first = self._first - 1
                queue.move_to_end(id, last=False)
            else:
                queue[id] = self._last = self._last + 1

    def retag(self, rows: Rows) -> None:
        pass

    def remove(self, ids: Ids) -> None:
        self._remove(ids.tolist())

    def select(self, request: Request) -> Selection | None:
        if not request.is_met_by(len(self._unit_of)):
            return None
        far = self._queues.keys() & self._locality.far_units
        order = chain(self._oldest_first(self._queues.keys() - far), self._oldest_first(far))
        ids = [id for id, _ in islice(order, request.size)]
        self._remove(ids)
        return Selection(ids)

    def _oldest_first(self, units: Iterable[str]) -> Iterable[tuple[int, int]]:
        return heapq.merge(*(self._queues[unit].items() for unit in units), key=itemgetter(1))

    def _remove(self, ids: list[int]) -> None:
        for id in ids:
            if (unit := self._unit_of.pop(id, None)) is not None:
                del self._queues[unit][id]

"""`sampler="backwards"`: each window of consecutive rows goes from its last row to its first."""

import heapq
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tqasync.protocols import Ids, PlaceOrder, Request, Rows, Selection


@dataclass(frozen=True)
class BackwardsOrder:
    """The `PlaceOrder` that reverses each window of places."""

    window: int

    def keys(self, places: Ids) -> NDArray[np.float64]:
        windows, offsets = np.divmod(places, self.window)
        return np.asarray((windows + 1) * self.window - 1 - offsets, np.float64)

    def reach(self, places: Ids, placed: int) -> int:
        return min(placed, self.start(int(places.max())) + self.window)

    def start(self, key: float) -> int:
        return int(key) // self.window * self.window


class Backwards:
    """Selects rows in the order of `BackwardsOrder`, once the last row of their window has come.

    That order depends only on places, and `rewind_order` states it. So a saved state can be loaded
    at any time, in this queue or in a new one.
    """

    def __init__(self, window: int = 8) -> None:
        if not isinstance(window, int) or window < 1:
            raise ValueError(f"window must be a whole number of at least 1, not {window!r}")
        self._order = BackwardsOrder(window)
        self._held: set[int] = set()
        self._heap: list[tuple[float, int]] = []  # an entry counts only while its row is held
        self._placed = 0  # how many rows the partition is known to have got

    def rewind_order(self, epoch: int) -> PlaceOrder:
        return self._order

    def explain_wait(self, ready: int, size: int) -> str:
        return f"it serves each window of {self._order.window} rows once the last of them is ready"

    def add(self, rows: Rows) -> None:
        self._held.update(ids := rows.ids.tolist())
        self._placed = max(self._placed, int(rows.places.max(initial=-1)) + 1)
        for entry in zip(self._order.keys(rows.places).tolist(), ids, strict=True):
            heapq.heappush(self._heap, entry)

    def retag(self, rows: Rows) -> None:
        pass

    def remove(self, ids: Ids) -> None:
        self._held.difference_update(ids.tolist())

    def select(self, request: Request) -> Selection | None:
        if not request.is_met_by(len(self._held)):
            return None
        step: list[tuple[float, int]] = []
        while len(step) < min(request.size, len(self._held)):
            if (entry := heapq.heappop(self._heap))[1] in self._held:
                step.append(entry)
        # After a rewind the rows that earlier steps took are never added: `reach` stands for them.
        placed = max(self._placed, request.reach)
        is_whole = self._order.start(step[-1][0]) + self._order.window <= placed
        if not (is_whole or request.sealed or request.flush or request.crowded):
            for entry in step:
                heapq.heappush(self._heap, entry)
            return None
        self._held.difference_update(ids := [row for _, row in step])
        return Selection(ids)

"""`sampler="fifo"`: rows in the order in which they became ready."""

from typing import Any

from tqasync.protocols import Ids, Request, Rows, Selection
from tqasync.samplers._structures import IdDeque


class Fifo:
    """Selects the oldest ready rows. Returned rows go first, since they have waited longest."""

    def __init__(self) -> None:
        self._deque = IdDeque()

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

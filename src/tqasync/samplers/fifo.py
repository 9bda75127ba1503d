"""`sampler="fifo"`: rows in the order in which they became ready."""

from typing import Any

from tqasync.protocols import Ids, Request, Rows, Selection
from tqasync.samplers._id_deque import IdDeque


class Fifo:
    """Rows that come back go first, since they have waited longest."""

    def __init__(self) -> None:
        self._line = IdDeque()

    def add(self, rows: Rows) -> None:
        if rows.returned:
            self._line.prepend(rows.ids)
        else:
            self._line.append(rows.ids)

    def retag(self, rows: Rows) -> None:
        pass

    def remove(self, ids: Ids) -> None:
        self._line.strike(ids)

    def select(self, request: Request) -> Selection | None:
        if not request.is_met_by(len(self._line)):
            return None
        return Selection(self._line.take(request.size))

    def state_dict(self) -> dict[str, Any]:
        return {"line": self._line.listed()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._line.append(state["line"])

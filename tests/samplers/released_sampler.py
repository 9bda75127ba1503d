"""The example sampler of release 0.1.0, which must keep working as it is written here."""

import heapq

from tqasync.protocols import Ids, Request, Rows, Selection


class Highest:
    """A row without the tag counts as 0. Among equals, the lowest id goes first.

    A heap entry counts only while `_ranks` agrees with it. Retagging or removing a row therefore
    never searches the heap, so a call costs a logarithm of the backlog for each row it names.
    """

    def __init__(self, tag: str = "score") -> None:
        self._tag = tag
        self._ranks: dict[int, float] = {}
        self._heap: list[tuple[float, int]] = []

    def add(self, rows: Rows) -> None:
        for row, tags in zip(rows.ids.tolist(), rows.tags, strict=True):
            self._ranks[row] = -float(tags.get(self._tag, 0))
            heapq.heappush(self._heap, (self._ranks[row], row))

    def retag(self, rows: Rows) -> None:
        self.add(rows)

    def remove(self, ids: Ids) -> None:
        for row in ids.tolist():
            del self._ranks[row]

    def select(self, request: Request) -> Selection | None:
        if len(self._ranks) < request.size and not (request.sealed or request.flush):
            return None
        step: list[int] = []
        while self._ranks and len(step) < request.size:
            rank, row = heapq.heappop(self._heap)
            if self._ranks.get(row) == rank:
                del self._ranks[row]
                step.append(row)
        return Selection(step) if step else None

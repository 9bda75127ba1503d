"""`sampler="highest"`: the rows with the highest value of a tag go first."""

import heapq

from tqasync.protocols import Ids, Request, Rows, Selection


class Highest:
    """Selects rows by descending tag, then by id. A row without the tag counts as 0.

    A heap entry counts only while `_sort_keys` agrees with it. So retagging or removing a row
    never searches the heap, and a call costs a logarithm of the backlog for each row it names.
    """

    def __init__(self, tag: str = "score") -> None:
        self._tag = tag
        self._sort_keys: dict[int, float] = {}
        self._heap: list[tuple[float, int]] = []

    def add(self, rows: Rows) -> None:
        for row, tags in zip(rows.ids.tolist(), rows.tags, strict=True):
            self._sort_keys[row] = -float(tags.get(self._tag, 0))
            heapq.heappush(self._heap, (self._sort_keys[row], row))

    def retag(self, rows: Rows) -> None:
        self.add(rows)

    def remove(self, ids: Ids) -> None:
        for row in ids.tolist():
            del self._sort_keys[row]

    def select(self, request: Request) -> Selection | None:
        if len(self._sort_keys) < request.size and not (request.sealed or request.flush):
            return None
        step: list[int] = []
        while self._sort_keys and len(step) < request.size:
            key, row = heapq.heappop(self._heap)
            if self._sort_keys.get(row) == key:
                del self._sort_keys[row]
                step.append(row)
        return Selection(step) if step else None

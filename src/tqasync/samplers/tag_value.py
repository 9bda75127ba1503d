"""A sampler for waiting until a tag takes a value. The TransferQueue shim gives it to its queue."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from tqasync.protocols import Ids, Request, Rows, Selection


class TagValue:
    """Selects each row once its `tag` has one of the `values`, without waiting for a full step."""

    def __init__(self, tag: str, values: Sequence[Any]) -> None:
        self._tag, self._values = tag, values
        self.needs_tags = (tag,)
        self._matching: dict[int, None] = {}  # an ordered set

    def add(self, rows: Rows) -> None:
        self.retag(rows)

    def retag(self, rows: Rows) -> None:
        for id, tags in zip(rows.ids.tolist(), rows.tags, strict=True):
            if tags[self._tag] in self._values:
                self._matching[id] = None
            else:
                self._matching.pop(id, None)

    def remove(self, ids: Ids) -> None:
        for id in ids.tolist():
            self._matching.pop(id, None)

    def select(self, request: Request) -> Selection | None:
        ids = list(islice(self._matching, request.size))
        for id in ids:
            del self._matching[id]
        return Selection(ids) if ids else None

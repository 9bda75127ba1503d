"""Where the rows of each version lie, so that a rise need not look at every row."""

import heapq
from collections.abc import Iterator

import numpy as np

from tqasync.protocols import Ids


class VersionIndex:
    """For each version, a span of ids that covers its rows, and any others put in between."""

    def __init__(self) -> None:
        self._spans: dict[int, tuple[int, int]] = {}
        self._versions: list[int] = []  # a heap

    def note_span(self, version: int, first: int, last: int) -> None:
        if known := self._spans.get(version):
            first, last = min(first, known[0]), max(last, known[1])
        else:
            heapq.heappush(self._versions, version)
        self._spans[version] = first, last

    def note(self, ids: Ids, versions: Ids) -> None:
        order = np.lexsort((ids, versions))
        distinct, starts, counts = np.unique(versions[order], return_index=True, return_counts=True)
        firsts, lasts = ids[order[starts]], ids[order[starts + counts - 1]]
        for span in zip(distinct.tolist(), firsts.tolist(), lasts.tolist(), strict=True):
            self.note_span(*span)

    def take_below(self, floor: int) -> Iterator[tuple[int, int]]:
        """Forget the earlier versions, and give the first and last id of each."""
        while self._versions and self._versions[0] < floor:
            yield self._spans.pop(heapq.heappop(self._versions))

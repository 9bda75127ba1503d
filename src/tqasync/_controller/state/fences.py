"""Remembers the rows that the controller took back from a lease, to refuse their old holder."""

import numpy as np
from msgspec import Struct, field

from tqasync.protocols import Ids

_MAX_WORDS = 1 << 19  # of 8 bytes
_WORDS_OF_A_FENCE = 64


class Fence(Struct, frozen=True):
    """The rows that were taken back from one step, and why. Snapshots store it."""

    ids: Ids = field(name="ids")
    cause: str = field(name="cause")

    @property
    def words(self) -> int:
        return _WORDS_OF_A_FENCE + len(self.ids) + len(self.cause) // 8


class Fences(dict[int, Fence]):
    """The latest fences, by step. A row that comes back is in a new step, which has none."""

    def __init__(self, saved: dict[int, Fence] | None = None, forgotten: int = -1) -> None:
        super().__init__(saved or {})
        self.forgotten = forgotten
        """The latest step whose fence was forgotten. Any step up to it may have had one."""

        self._words = sum(fence.words for fence in self.values())

    def add(self, step: int, ids: Ids, cause: str) -> None:
        if earlier := self.pop(step, None):
            self._words -= earlier.words
            ids = np.union1d(earlier.ids, ids)
            if cause != earlier.cause:
                cause = f"their group or their lease was ended; the last in their step: {cause}"
        fence = Fence(ids, cause)
        self._words += fence.words
        while self and self._words > _MAX_WORDS:
            oldest = next(iter(self))
            self._words -= self.pop(oldest).words
            self.forgotten = max(self.forgotten, oldest)
        self[step] = fence

    def cause(self, step: int, ids: Ids) -> str | None:
        """Why some of these rows were taken back from a step, if any were."""
        fence = self.get(step)
        return fence.cause if fence and np.isin(ids, fence.ids).any() else None

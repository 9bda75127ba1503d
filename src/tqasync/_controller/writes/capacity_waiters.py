"""Waits that only more room can end, so that a turn which frees none need look at none."""

import math
from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")


class CapacityWaiters(Generic[Key]):
    def __init__(self) -> None:
        self._needs: OrderedDict[Key, int] = OrderedDict()
        self._least = math.inf  # no need is smaller

    def __bool__(self) -> bool:
        return bool(self._needs)

    def add(self, key: Key, nbytes: int) -> None:
        self._needs[key] = nbytes
        self._least = min(self._least, nbytes)

    def first_to_fit(self, room: int) -> Key | None:
        if room < self._least:
            return None
        for key, nbytes in self._needs.items():
            if nbytes <= room:
                return key
        self._least = min(self._needs.values(), default=math.inf)
        return None

    def wake(self, key: Key) -> bool:
        """Says whether it was asleep."""
        return self._needs.pop(key, None) is not None

    def wake_all(self) -> list[Key]:
        keys = list(self._needs)
        self._needs.clear()
        return keys

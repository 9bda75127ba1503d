"""Gives each row its sort key under `fifo` and `shuffle`, by which a task resumes."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tqasync.protocols import Ids

Keys: TypeAlias = NDArray[np.float64]


@runtime_checkable
class SupportsFullSteps(Protocol):
    """A sampler that need not be asked for each step, nor while it has less than a step."""

    @classmethod
    def _full_steps(cls) -> bool:
        """Whether it drops no row, and selects only for a request that its rows meet.

        A request for several steps must then get all the rows that each would have got, or none.
        """


class FifoOrder:
    """The order of the places themselves."""

    def keys(self, places: Ids) -> Keys:
        return places.astype(np.float64)

    def reach(self, places: Ids, placed: int) -> int:
        return int(places[places.argmax()]) + 1

    def start(self, key: float) -> int:
        return int(key) + 1


@dataclass(frozen=True, slots=True)
class ShuffledOrder:
    """A seeded random order, over all rows or within each `window` of places.

    Saved states hold these keys, so a change to them needs a new version of that format.
    """

    seed: int
    epoch: int
    window: int | None

    def keys(self, places: Ids) -> Keys:
        salt = scramble(scramble(np.array([self.seed % 2**63])) ^ np.uint64(self.epoch))
        uniform: Keys = (scramble(scramble(places) ^ salt) >> np.uint64(11)) / 2.0**53
        if self.window is None:
            return uniform
        return np.asarray(places // self.window * self.window + uniform * self.window)

    def reach(self, places: Ids, placed: int) -> int:
        if self.window is None:
            return placed
        return min(placed, (int(places.max()) // self.window + 1) * self.window)

    def start(self, key: float) -> int:
        return 0 if self.window is None or key < 0 else int(key // self.window) * self.window


def scramble(numbers: NDArray[np.integer]) -> NDArray[np.uint64]:
    """One round of SplitMix64."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))

"""Paces the soak's load, and tallies its rows in constant memory."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from tensordict import TensorDict

from benchmarks.checksum import digests

# For any one wait. It is long, so that a hang fails the run and a busy machine does not.
TIMEOUT_S = 120


async def ticks(until: float, period_s: float) -> AsyncIterator[int]:
    """Count until that `time.monotonic`. Time that is lost is not made up for with a burst."""
    count = 0
    while (now := time.monotonic()) < until:
        yield count
        count += 1
        await asyncio.sleep(now + period_s - time.monotonic())


@dataclass
class Tally:
    """A count and a checksum of rows. The same rows in any order give an equal tally."""

    rows: int = 0
    checksum: int = 0

    def add(self, batch: TensorDict, fields: Sequence[str], padding: Sequence[bool] = ()) -> None:
        for digest, repeat in zip(
            digests(batch, fields), padding or [False] * len(batch), strict=True
        ):
            if not repeat:
                self.rows += 1
                self.checksum += digest

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.rows + other.rows, self.checksum + other.checksum)

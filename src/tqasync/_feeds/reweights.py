"""Cuts a feed's blend into batches, under the weights that `Feed.reweight` has set for each."""

from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from anyio import to_thread

from tqasync import _wire as wire
from tqasync._feeds.ranges import batch_ranges
from tqasync.sources._blend import Blend, PhaseStart


class ReweightedBlend:
    """A blend as one run of a feed reads it, one epoch after another.

    A reweight applies from its batch on, and in later epochs from their first draw. It may change
    where an epoch ends, so each batch's epoch follows from all earlier reweights.
    """

    def __init__(self, blend: Blend, recipe: wire.Recipe) -> None:
        self._given = self._blend = blend
        self._size = recipe.batch_size
        self._pending: deque[wire.Reweight] = deque()
        self._first = 0  # the number of the epoch's first batch
        self.known = 0
        """How many of the feed's reweights have been added."""

        self.phase: PhaseStart | None = None
        """The phase of the latest batch, once a reweight has been applied."""

        self.extend(recipe.reweights or ())

    def extend(self, reweights: Iterable[wire.Reweight]) -> None:
        """Add the feed's next reweights. Each cancels those due at or after its batch."""
        for reweight in reweights:
            while self._pending and self._pending[-1].batch >= reweight.batch:
                self._pending.pop()
            self._pending.append(reweight)
            self.known += 1

    async def begin_epoch(self, first: int, start: int) -> int:
        """Begin an epoch at batch `first`, and skip to `start` or its end. Returns that batch."""
        self._first, start = first, max(start, first)
        if self.phase:
            await to_thread.run_sync(self._begin_phase, self.phase.weights, 0)
        await to_thread.run_sync(self._apply_reweights, start - 1)
        draws = await to_thread.run_sync(self._blend.reach, (start - first) * self._size)
        return first + -(-draws // self._size)

    async def batches(self, number: int) -> AsyncGenerator[range, None]:
        """Yield the draws of each batch of the epoch, from this one on."""
        while True:
            await to_thread.run_sync(self._apply_reweights, number)
            ranges = batch_ranges(self._blend, None, self._size, number - self._first)
            async with aclosing(ranges):
                async for draws in ranges:
                    yield draws
                    number += 1
                    if self._is_due(number):
                        break
                else:
                    return

    def _is_due(self, number: int) -> bool:
        return bool(self._pending) and self._pending[0].batch <= number

    def _apply_reweights(self, number: int) -> None:
        """Apply those up to this batch, but for any that come after the epoch's end."""
        while self._is_due(number):
            at = (self._pending[0].batch - self._first) * self._size
            if self._blend.reach(at + 1) <= at:
                return
            self._begin_phase(self._pending.popleft().weights, at)

    def _begin_phase(self, weights: tuple[float, ...], at: int) -> None:
        self.phase = self._blend.phase_start(weights, at)
        self._blend = self._given.from_phase(self.phase)

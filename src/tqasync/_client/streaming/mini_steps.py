"""Makes the batches of a share's mini-steps, each mini-step's while the one before it runs.

So a consumer holds the share's bytes and two mini-batches, however many passes it makes.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet, ignore_outcome
from tqasync.meta import BatchMeta

MakeBatches: TypeAlias = Callable[[int], Coroutine[Any, Any, list[Any]]]
"""Makes the micro-batches of the mini-step that has this number."""


class MiniStepBatches:
    """Gives out the batches of one share, a mini-step at a time."""

    def __init__(self, first: list[Any], make: MakeBatches, tasks: TaskSet) -> None:
        self._first = first
        self._make = make
        self._tasks = tasks
        self.metas: deque[BatchMeta] = deque()
        """Those of the batches that have yet to be given out."""

        self.making: asyncio.Task[list[Any]] | None = None
        """Makes the next mini-step's batches. None once the last have been given out."""

    def begin(self, metas: list[BatchMeta]) -> list[tuple[Any, BatchMeta]]:
        """Take the metas of all the share's batches, and give out the first mini-step."""
        self.metas += metas
        first, self._first = self._first, []
        return self.give_out(first)

    def give_out(self, batches: list[Any]) -> list[tuple[Any, BatchMeta]]:
        """Pair a mini-step's batches with their metas, and start to make the next one's."""
        items = [(batch, self.metas.popleft()) for batch in batches]
        self.making = None
        if self.metas:
            self.making = self._tasks.start(self._make(self.metas[0].mini_step))
            self.making.add_done_callback(ignore_outcome)
        return items

    def cancel(self) -> None:
        if self.making:
            self.making.cancel()


def batch_rows(offer: wire.Offer) -> list[list[int]]:
    """The rows of each batch of a step, over all its mini-steps, as indices in the share."""
    if offer.mini_steps:
        return [rows for mini_step in offer.mini_steps for rows in mini_step.micro_batches]
    bounds = pairwise(accumulate(offer.micro_batches, initial=0))
    return [list(range(start, stop)) for start, stop in bounds]


def split_meta(share: BatchMeta, mini_steps: list[wire.MiniStep]) -> list[BatchMeta]:
    """Split the meta of a share into those of its micro-batches, over all its mini-steps."""
    metas: list[BatchMeta] = []
    for number, mini_step in enumerate(mini_steps):
        for count, rows in enumerate(mini_step.micro_batches, 1):
            is_last = count == len(mini_step.micro_batches)
            meta = replace(
                share[rows],
                totals=mini_step.totals,
                micro_step=len(metas),
                mini_step=number,
                last_in_mini_step=is_last,
                last_in_step=is_last and number == len(mini_steps) - 1,
            )
            metas.append(meta)
    return metas

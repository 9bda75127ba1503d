"""Refuses a step that could never fit in the controller's bookkeeping."""

from dataclasses import dataclass

import numpy as np

from tqasync._controller.scheduling.sampler_host import TaskFault
from tqasync._controller.state import Partition, Slots, Task
from tqasync._controller.state.bookkeeping import (
    Bookkeeping,
    mini_steps_bytes,
    read_bytes,
    repeats_bytes,
)
from tqasync._controller.state.task import READY
from tqasync._formatting import show_count

_FEW_DRAWS = 1 << 16  # that a sampler makes in a moment
_NO_SLOTS: Slots = np.empty(0, np.intp)


@dataclass(slots=True)
class StepSizeLimit:
    """The limit on the size of one task's steps."""

    _bookkeeping: Bookkeeping
    _partition: Partition
    _task: Task

    def size_to_request(self, fields: int) -> int:
        """The size to request of the sampler: a step's, unless that many draws could never fit.

        Then it is just above the rows that the sampler has. One that draws with replacement fills
        it at little cost, and is refused. Any other selects what it would for a whole step.
        """
        size = self._task.config.step_size
        if size > _FEW_DRAWS and self._refusal(size, fields, size, _NO_SLOTS):
            return min(size, max(self._task.count(READY), _FEW_DRAWS) + 1)
        return size

    def check(self, rows: int, fields: int, repeats: int, slots: Slots = _NO_SLOTS) -> None:
        """Raise `TaskFault` if a step is too large. `repeats` of its rows may repeat `slots`."""
        if reason := self._refusal(rows, fields, repeats, slots):
            raise TaskFault(f"in {self._partition} cannot go on: {reason}")

    def _refusal(self, rows: int, fields: int, repeats: int, slots: Slots) -> str:
        """Why a step can never fit. Empty if it can."""
        nbytes, bookkeeping = read_bytes(rows, fields), self._bookkeeping
        if repeats:
            nbytes += repeats_bytes(repeats, self._task.table, slots)
        config = self._task.config
        if config.passes * config.mini_batches > 1:
            planned, size = rows * config.passes, config.micro_batch_size or config.batch_size
            micro_batches = max(planned // size, config.mini_steps * config.shares)
            nbytes += mini_steps_bytes(planned, micro_batches)
        if nbytes <= bookkeeping.ceiling:
            return ""
        what = f"a step of {show_count(rows, 'row')} of {show_count(fields, 'field')}"
        remedy = f"lower `batch_size`{' or `passes`' * (config.passes > 1)}, read fewer fields"
        return bookkeeping.too_large(what, nbytes, bookkeeping.ceiling, remedy)

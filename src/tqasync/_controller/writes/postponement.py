"""Decides which appends need no advance of their own, since no consumer can use their rows yet.

Their partition stays dirty, just as if the next message had come in the same frame. The state
machine advances it before any other kind of message, and before a timer.
"""

from dataclasses import dataclass, field

from tqasync._controller.feed_interface import is_fed
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.state import Ledger, Partition

# These bound the work that another message may have to wait for.
_MAX_ROWS = 256  # in a partition
_MAX_PARTITIONS = 16


@dataclass
class Postponement:
    """Knows how many rows each partition can take until one of its tasks must advance."""

    _ledger: Ledger
    _schedulers: Schedulers
    _thresholds: dict[Partition, float] = field(default_factory=dict)
    """The value of `coverage.put` at which a partition is due."""

    def allows(self, partition: Partition, rows: int) -> bool:
        """Whether an append of these rows needs no advance.

        Since the last advance, nothing may have happened but appends that this has allowed.
        """
        put = partition.coverage.put
        if (threshold := self._thresholds.get(partition)) is None:
            if len(self._thresholds) == _MAX_PARTITIONS or is_fed(self._ledger, partition.name):
                return False
            needs = [each.rows_needed() for each in self._schedulers.in_partition(partition.name)]
            threshold = self._thresholds[partition] = put + min([_MAX_ROWS, *needs])
        return put + rows < threshold

    def reset(self) -> None:
        """Forget the thresholds, which an advance outdates."""
        self._thresholds.clear()

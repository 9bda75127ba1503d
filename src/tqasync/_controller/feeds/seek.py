"""Repositions an ordered feed: back for rows that were freed, or past rows that a state counts.

That discards the partition's rows, so it is done only for its one declared task.
"""

from dataclasses import dataclass

from tqasync import _wire as wire
from tqasync._controller.feed_interface import is_of_other_feed, ordered_feed
from tqasync._controller.sessions import Action, Sessions
from tqasync._controller.state import Ledger, Partition, Task, facts, feeds


@dataclass
class FeedSeeker:
    """Restarts a partition's feed at the batch that a saved position names."""

    _ledger: Ledger
    _sessions: Sessions
    _reassign: Action

    def is_possible(self, partition: Partition, task: Task, *, unread: bool = False) -> bool:
        """Whether the feed can be repositioned. With `unread`, its source is still untouched."""
        feed = ordered_feed(self._ledger, partition)
        return (
            feed is not None
            and feed.state != "failed"
            and feed.rows == partition.table.placed  # nobody else has put any
            and (feed.params.repeatable or unread or not self._sessions.is_connected(feed.owner))
            and partition.schema.declared.tasks == (task.key[1],)
            and len(partition.tasks) == 1
        )

    def seek(self, partition: Partition, task: Task, mark: wire.Watermark) -> None:
        """Clear the partition, and restart its feed for a task that was just moved to `mark`."""
        ledger, feed = self._ledger, ordered_feed(self._ledger, partition)
        assert feed is not None
        ledger.apply(facts.RowsCleared(partition.name, None))
        if partition.sealed:
            ledger.apply(facts.PartitionUnsealed(partition.name))
        owner = feed.owner if self._sessions.is_connected(feed.owner) else ""
        position = wire.FeedOffset(f"{feed.first_run}+{feed.runs}", mark.batch)
        ledger.apply(
            feeds.FeedStarted(partition.name, feed.name, owner, feed.process, feed.params, position)
        )
        ledger.apply(facts.FeedRepositioned(task.key, feed.name, mark.base))
        self._reassign()

    def skip_ahead(self, partition: Partition, *, unread: bool = False) -> None:
        """Move a feed past the rows that its task would only skip."""
        for task in partition.tasks.values():
            if (
                (goal := task.goal)
                and partition.table.placed < goal.base
                and not is_of_other_feed(self._ledger, partition, goal)
                and self.is_possible(partition, task, unread=unread)
            ):
                self.seek(partition, task, goal)

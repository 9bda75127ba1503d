"""The frozen snapshot that `Queue.status` returns."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import force_setattr


class TaskStatus(Struct, frozen=True):
    """Rows of one task, in its highest-numbered epoch."""

    ready: int = 0
    """Have every field that the task reads, and are in no step."""

    leased: int = 0
    """Are in a step that is not done, prefetched or yielded."""

    done: int = 0
    """Were acked, whether or not they have been freed since."""

    dropped: Mapping[str, int] = {}
    """Will never be delivered, by reason. A reason that has not occurred reads as 0."""

    def __post_init__(self) -> None:
        force_setattr(self, "dropped", Counter(self.dropped))


class PartitionStatus(Struct, frozen=True):
    rows: int
    bytes: int
    """Payloads, keys and tags that are held. A blob counts until its last row goes."""

    sealed: bool
    tasks: Mapping[str, TaskStatus]
    version: int = 0


class Status(Struct, frozen=True):
    """A whole queue at one instant."""

    partitions: Mapping[str, PartitionStatus]
    bytes: int
    capacity: int

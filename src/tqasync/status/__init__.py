"""The frozen snapshot that `Queue.status` returns, and the ways to show it."""

from tqasync.status._snapshot import (
    FieldStatus,
    Finding,
    History,
    PartitionStatus,
    RankStatus,
    TaskStatus,
    Totals,
    UnitStatus,
)
from tqasync.status._status import Status

__all__ = [
    "FieldStatus",
    "Finding",
    "History",
    "PartitionStatus",
    "RankStatus",
    "Status",
    "TaskStatus",
    "Totals",
    "UnitStatus",
]

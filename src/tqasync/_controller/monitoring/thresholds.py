"""The thresholds at which a wait or a pause becomes a finding."""

from tqasync.status import TaskStatus

NOTABLE = 0.2
"""A stage that waits for this share of the time is held up by another."""

EVIDENCE = 2.0
"""Seconds, short of which a wait or a delay may be chance."""

_PATIENCE = 20.0  # seconds


def patience(warn_after: float) -> float:
    """The least time for which a task must lack a consumer, or begin no step, to be named."""
    return min(max(warn_after, EVIDENCE), _PATIENCE)


def is_long(share: float, window: float) -> bool:
    return share >= NOTABLE and share * window >= EVIDENCE


def is_starved(task: TaskStatus) -> bool:
    return task.consumers > 0 and is_long(task.waited_share, task.window)

"""Converts a task's counters to plain data and back, for snapshots and archived epochs alike."""

from collections import Counter
from copy import deepcopy
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from tqasync._controller.state.table import Table
from tqasync._controller.state.task import StepCounter, Task
from tqasync._wire import TaskKey

_IMMUTABLE = (
    "config",
    "grouped",
    "tags",
    "replays",
    "spared",
    "done",
    "acked",
    "redelivered",
    "goal",
)
_BY_REASON = "dropped", "dropped_earlier"


def save_counters(task: Task) -> dict[str, Any]:
    """A task's configuration and counters, under the names of their attributes."""
    return {
        **{name: getattr(task, name) for name in _IMMUTABLE},
        **{name: dict(getattr(task, name)) for name in (*_BY_REASON, "progress")},
        "numbers": {cohort: (each.next, each.undone) for cohort, each in task.numbers.items()},
    }


def load_counters(key: TaskKey, table: Table, saved: Struct) -> Task:
    """A task without steps or members, from a struct that has what `save_counters` gave."""
    values = asdict(saved)
    task = Task(key, values["config"], table)
    for name in _IMMUTABLE:
        setattr(task, name, values[name])
    for name in _BY_REASON:
        setattr(task, name, Counter(values[name]))
    for cohort, (following, undone) in values["numbers"].items():
        task.numbers[cohort] = StepCounter(following, undone[:])
    task.progress |= deepcopy(values["progress"])
    return task

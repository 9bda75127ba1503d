"""A snapshot as the flat dict that TensorBoard and Weights & Biases take."""

from tqasync.status._cardinality import series
from tqasync.status._snapshot import Status

_OF_PARTITION = (
    "rows", "bytes", "put", "rate", "version", "age", "staleness", "blocked", "blocked_share",
)  # fmt: skip
_OF_TASK = (
    "pending", "ready", "leased", "done", "redelivered", "rate", "consumers", "waited",
    "waited_share", "staleness", "lag",
)  # fmt: skip


def scalars(status: Status) -> dict[str, float]:
    flat: dict[str, float] = {"bytes": status.bytes, "capacity": status.capacity}
    for partition_name, partition in series(status).items():
        here = _part(partition_name)
        flat |= {f"{here}/{name}": getattr(partition, name) for name in _OF_PARTITION}
        for field_name, field in partition.fields.items():
            flat[f"{here}/fields/{_part(field_name)}/rows"] = field.rows
        for task_name, task in partition.tasks.items():
            there = f"{here}/{_part(task_name)}"
            flat |= {f"{there}/{name}": getattr(task, name) for name in _OF_TASK}
            flat[f"{there}/dropped"] = sum(task.dropped.values())
            flat |= {f"{there}/dropped_{_part(why)}": rows for why, rows in task.dropped.items()}
    return flat


def _part(name: str) -> str:
    """A slash in a name would let two figures share a key."""
    return name.replace("%", "%25").replace("/", "%2F")

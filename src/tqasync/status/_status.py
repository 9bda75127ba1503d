"""`Status`: a snapshot that shows itself as text, as HTML, or as scalars for a tracker."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tqasync.status._snapshot import StatusData, merge_passes

if TYPE_CHECKING:
    from rich.console import RenderableType

_PARTITION_SCALARS = (
    "rows", "bytes", "put", "rate", "version", "age", "staleness", "blocked", "blocked_share",
)  # fmt: skip
_TASK_SCALARS = (
    "pending", "ready", "leased", "done", "redelivered", "rate", "consumers", "waited",
    "waited_share", "staleness", "lag",
)  # fmt: skip


@dataclass(frozen=True)
class Status(StatusData):
    """A whole queue at one instant. Print it, or leave it as a notebook cell's value.

    `Queue.status` returns it, and docs/monitoring.md describes every figure.

    Attributes:
        partitions: Each partition's rows, tasks and fields, by its name.
        bytes: What all partitions hold.
        capacity: The bytes beyond which puts wait.
        units: Each storage unit, by its id.
        diagnosis: What holds the queue up, the gravest first.
        past_passes: For each dataset of a running manager, the counters of its deleted passes.
    """

    def scalars(self) -> dict[str, float]:
        """Every figure under a name such as `train/update/done`, for an experiment tracker.

        All passes over a managed dataset are merged under its name. In a name, `%` and `/` are
        written as `%25` and `%2F`.
        """
        flat: dict[str, float] = {"bytes": self.bytes, "capacity": self.capacity}
        for partition_name, partition in merge_passes(self).items():
            prefix = _escape(partition_name)
            flat |= {f"{prefix}/{name}": getattr(partition, name) for name in _PARTITION_SCALARS}
            for field_name, field in partition.fields.items():
                flat[f"{prefix}/fields/{_escape(field_name)}/rows"] = field.rows
            for task_name, task in partition.tasks.items():
                task_prefix = f"{prefix}/{_escape(task_name)}"
                flat |= {f"{task_prefix}/{name}": getattr(task, name) for name in _TASK_SCALARS}
                flat[f"{task_prefix}/dropped"] = sum(task.dropped.values())
                for reason, rows in task.dropped.items():
                    flat[f"{task_prefix}/dropped_{_escape(reason)}"] = rows
        return flat

    # `_terminal` is imported on first use, so that a controller never imports rich.

    def __rich__(self) -> "RenderableType":
        from tqasync.status._terminal import overview

        return overview(self)

    def __str__(self) -> str:
        from tqasync.status._terminal import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from tqasync.status._terminal import as_html

        return as_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _escape(name: str) -> str:
    """Escape the slashes in a name, which would let two figures share a key."""
    return name.replace("%", "%25").replace("/", "%2F")

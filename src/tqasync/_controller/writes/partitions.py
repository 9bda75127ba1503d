"""Checks `declare` and `seal` requests, and returns the fact for each."""

from typing import TypeVar

from tqasync import _wire as wire
from tqasync._controller.state import facts
from tqasync._controller.state.partition import Partition
from tqasync._schema import Declaration, show_field
from tqasync.errors import ConfigError, SchemaError

T = TypeVar("T")


def declare(partition: Partition, new: Declaration) -> facts.PartitionDeclared:
    """Merge a declaration into the earlier ones, which it may repeat but not contradict."""
    old, unsaid = partition.schema.declared, (None, ())

    def agreed(what: str, before: T, after: T) -> T:
        if before not in unsaid and after not in unsaid and before != after:
            raise ConfigError(
                f"{partition} was declared with {what}={before!r}, not {after!r}; "
                "repeat that, or delete the partition first"
            )
        return after if before in unsaid else before

    merged = Declaration(
        tasks=agreed("tasks", old.tasks, new.tasks),
        ragged=old.ragged | new.ragged,
        dtypes=old.dtypes | new.dtypes,
        producers=agreed("producers", old.producers, new.producers),
        capacity=agreed("capacity", old.capacity, new.capacity),
        max_staleness=agreed("max_staleness", old.max_staleness, new.max_staleness),
        groups_per_version=agreed(
            "groups_per_version", old.groups_per_version, new.groups_per_version
        ),
    )
    if merged.groups_per_version and merged.max_staleness is None:
        raise ConfigError("groups_per_version needs max_staleness: declare both, 0 for on-policy")
    for task in partition.tasks.values():
        if task.grouped:
            check_group_task(partition, merged, task.key[1], task.config)
    if merged.tasks and (others := {name for _, name, _ in partition.tasks} - set(merged.tasks)):
        raise ConfigError(f"{partition} is already read by {sorted(others)}: add them to `tasks`")
    for name in new.ragged.keys() | new.dtypes.keys():
        _check_field(partition, merged, name)
    return facts.PartitionDeclared(partition.name, merged)


def check_group_task(
    partition: Partition, declared: Declaration, name: str, config: wire.TaskConfig
) -> None:
    """Check that a task which samples groups suits `groups_per_version`.

    Only one task may sample groups, and the groups of one version must fill its step.
    """
    if (limit := declared.groups_per_version) is None:
        return
    if config.step_size > limit:
        raise ConfigError(
            f"a step of task {name!r} needs {config.step_size} groups, but {partition} has "
            f"groups_per_version={limit}: raise that, or lower batch_size"
        )
    if others := {key[1] for key, task in partition.tasks.items() if task.grouped} - {name}:
        raise ConfigError(
            f"{partition} has groups_per_version, which counts the groups of one task, but both "
            f"{name!r} and {min(others)!r} sample groups: let the other stage read rows"
        )


def _check_field(partition: Partition, merged: Declaration, name: str) -> None:
    old, field = partition.schema.declared, partition.schema.fields.get(name)
    axis, dtype = merged.ragged.get(name), merged.dtypes.get(name)
    if old.ragged.get(name, axis) != axis:
        conflict = f"is declared ragged on axis {old.ragged[name]}"
    elif old.dtypes.get(name, dtype) != dtype:
        conflict = f"is declared as {old.dtypes[name]}"
    elif axis is not None and dtype == "object":
        conflict = "cannot be both ragged and an object"
    elif field and (
        dtype not in (None, field.dtype) or (axis is not None and field.shape[axis:][:1] != (-1,))
    ):
        conflict = f"already holds {field}"
    else:
        return
    raise SchemaError(
        f"field {show_field(name)} of {partition} {conflict}; "
        "declare a field before its first put, or delete the partition first"
    )


def seal(partition: Partition, request: wire.Seal) -> facts.PartitionSealed:
    """Count a producer as finished. The last one, an error or `force` seals the partition."""
    needed = partition.schema.declared.producers
    final = needed is None or request.force or request.error is not None or partition.sealed
    if not final:
        if request.producer is None:
            raise ConfigError(
                f"{partition} is declared with producers={needed}: "
                "pass producer=<a name> from each of them, or force=True"
            )
        final = len(partition.sealed_by | {request.producer}) >= (needed or 0)
    return facts.PartitionSealed(partition.name, request.producer, request.error, final)

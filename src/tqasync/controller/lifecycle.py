"""The rules for `declare` and `seal`: each checks a request and returns the fact to state."""

from typing import TypeVar

from tqasync import wire
from tqasync.controller import facts
from tqasync.controller.partition import Partition
from tqasync.errors import ConfigError, SchemaError
from tqasync.schema import Declaration, show_field

T = TypeVar("T")


def declare(partition: Partition, new: Declaration) -> facts.Declared:
    """A declaration may add to the earlier ones and repeat them, but not contradict them."""
    old = partition.schema.declared

    def agreed(what: str, before: T, after: T) -> T:
        if before and after and before != after:
            raise ConfigError(
                f"{partition} was declared with {what}={before!r}, not {after!r}; "
                "repeat that, or delete the partition first"
            )
        return before or after

    merged = Declaration(
        tasks=agreed("tasks", old.tasks, new.tasks),
        ragged=old.ragged | new.ragged,
        dtypes=old.dtypes | new.dtypes,
        producers=agreed("producers", old.producers, new.producers),
        capacity=agreed("capacity", old.capacity, new.capacity),
    )
    if merged.tasks and (others := {name for _, name, _ in partition.tasks} - set(merged.tasks)):
        raise ConfigError(f"{partition} is already read by {sorted(others)}: add them to `tasks`")
    for name in new.ragged.keys() | new.dtypes.keys():
        _check_field(partition, merged, name)
    return facts.Declared(partition.name, merged)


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


def seal(partition: Partition, request: wire.Seal) -> facts.Sealed:
    needed = partition.schema.declared.producers
    final = needed is None or request.force or request.error is not None or partition.sealed
    if not final:
        if request.producer is None:
            raise ConfigError(
                f"{partition} is declared with producers={needed}: "
                "pass producer=<a name> from each of them, or force=True"
            )
        final = len(partition.sealed_by | {request.producer}) >= (needed or 0)
    return facts.Sealed(partition.name, request.producer, request.error, final)

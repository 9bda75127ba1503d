"""Declares, seals, clears and deletes partitions."""

from dataclasses import dataclass

from tqasync import _wire as wire
from tqasync._controller.scheduling.registry import Schedulers, producer_failed
from tqasync._controller.sessions import Session
from tqasync._controller.state import Ledger, Partition, facts
from tqasync._controller.validation import check_pacing
from tqasync._schema import Declaration, Inference, show_field
from tqasync.errors import ConfigError, Error, NotFound, SchemaError
from tqasync.protocols import Ids


@dataclass
class PartitionHandler:
    """Handles the requests that change a partition as a whole, and tells its schedulers."""

    _ledger: Ledger
    _schedulers: Schedulers

    def declare(self, session: Session, request: wire.Declare) -> wire.Described:
        partition = self._ledger.ensure(request.partition)
        self._ledger.apply(declare(partition, request.declaration))
        return wire.Described(request.id, partition.schema)

    def seal(self, session: Session, request: wire.Seal) -> None:
        partition = self._ledger.ensure(request.partition)
        self._ledger.apply(seal(partition, request))
        if partition.error is not None:
            self._schedulers.fail(partition.name, producer_failed(partition))

    def clear(self, session: Session, request: wire.Clear) -> wire.Removed:
        if partition := self._ledger.partitions.get(request.partition):
            ids = None if request.ids is None else wire.unpack_ids(request.ids)
            clear_rows(self._ledger, self._schedulers, partition, ids)
        return wire.Removed(request.id, request.partition not in self._ledger.pending_work)

    def delete(self, session: Session, request: wire.Delete) -> wire.Removed:
        if request.partition in self._ledger.partitions:
            self.remove(request.partition)
        return wire.Removed(request.id, request.partition not in self._ledger.pending_work)

    def remove(self, name: str, error: Error | None = None) -> None:
        """Delete a partition, and evict its consumers with `error`, or else with `NotFound`."""
        self._schedulers.fail(name, error or NotFound(f"partition {name!r} was deleted"))
        self._schedulers.forget(name)
        self._ledger.apply(facts.PartitionDeleted(name))


def clear_rows(
    ledger: Ledger, schedulers: Schedulers, partition: Partition, ids: Ids | None
) -> None:
    """Remove these rows, or all, and tell the partition's tasks."""
    schedulers.prompts.retry_lost(partition, ids)
    own = schedulers.in_partition(partition.name)
    for scheduler in own:
        if ids is None and scheduler.readiness:
            scheduler.readiness.forget_all()
    ledger.apply(facts.RowsCleared(partition.name, ids))
    for scheduler in own:
        scheduler.release_cleared()


def declare(partition: Partition, new: Declaration) -> facts.PartitionDeclared:
    """Merge a declaration into the earlier ones, which it may repeat but not contradict."""
    old, unsaid = partition.schema.declared, (None, ())

    agreed = {}
    for what in (
        "tasks",
        "producers",
        "capacity",
        "max_staleness",
        "groups_per_version",
        "keep_dropped",
        "on_stale",
        "paced_by",
    ):
        before, after = getattr(old, what), getattr(new, what)
        if before not in unsaid and after not in unsaid and before != after:
            raise ConfigError(
                f"{partition} was declared with {what}={before!r}, not {after!r}; "
                "repeat that, or delete the partition first"
            )
        agreed[what] = after if before in unsaid else before
    merged = Declaration(ragged=old.ragged | new.ragged, dtypes=old.dtypes | new.dtypes, **agreed)
    _check_staleness(partition, merged)
    for task in partition.tasks.values():
        check_pacing(partition, merged, task.key[1], task.config, grouped=task.grouped)
    if merged.tasks and (others := {name for _, name, _ in partition.tasks} - set(merged.tasks)):
        raise ConfigError(f"{partition} is already read by {sorted(others)}: add them to `tasks`")
    for name in new.ragged.keys() | new.dtypes.keys():
        _check_field(partition, merged, name)
    return facts.PartitionDeclared(partition.name, merged)


def _check_staleness(partition: Partition, declared: Declaration) -> None:
    """Check that the arguments which pace rollouts have those that they depend on."""
    if declared.groups_per_version and declared.max_staleness is None:
        raise ConfigError("groups_per_version needs max_staleness: declare both, 0 for on-policy")
    if declared.on_stale == "wait" and not declared.groups_per_version:
        raise ConfigError(
            "on_stale='wait' needs groups_per_version, to know which groups would go stale: "
            "declare how many are trained on between two versions, and max_staleness"
        )
    if declared.on_stale == "retry" and declared.max_staleness is None:
        raise ConfigError("on_stale='retry' needs max_staleness: declare both, 0 for on-policy")
    if declared.paced_by and declared.tasks and declared.paced_by not in declared.tasks:
        raise ConfigError(
            f"paced_by={declared.paced_by!r} is not among the tasks of {partition}, "
            f"{list(declared.tasks)}"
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
    elif (
        field
        and partition.schema.inferred.get(name) != Inference("empty")
        and (
            dtype not in (None, field.dtype) or (axis is not None and not field.is_ragged_on(axis))
        )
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

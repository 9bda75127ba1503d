"""Plans a step: reads its lengths and totals, and packs its shares and micro-batches."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import msgpack

from tqasync import _wire as wire
from tqasync._controller.scheduling.readiness import ReadinessTracker, unbalanced
from tqasync._controller.scheduling.sampler_host import Choice, TableRows
from tqasync._controller.scheduling.step_size import StepSizeLimit
from tqasync._controller.state import Partition, Slots, Task, facts
from tqasync._formatting import show_rows
from tqasync._schema import field_key, show_field
from tqasync.errors import ConfigError, Error, SchemaError
from tqasync.protocols import Ids
from tqasync.samplers._mini_steps import pack_mini_steps
from tqasync.samplers._packing import Costs, Packed, pack


class Measures(NamedTuple):
    """The numbers of a step's rows that its task's configuration asks for."""

    costs: Costs | None
    totalled: dict[str, list[int | float]]
    """Each row's value of each tag in `totals`."""


_NO_MEASURES = Measures(None, {})


@dataclass(slots=True)
class StepPlanner:
    """Turns the choices of one task's sampler into steps."""

    _partition: Partition
    _task: Task
    _size_limit: StepSizeLimit

    def plan(
        self,
        readiness: ReadinessTracker,
        choice: Choice,
        step: int,
        cohort: str,
        fields: tuple[str, ...],
    ) -> facts.StepFormed:
        """Pack a sampler's choice into the shares of a step.

        A step whose rows do not suit the configuration is formed too, so every rank raises at it.
        """
        task, config = self._task, self._task.config
        slots, rows, missing = choice.slots, len(choice.ids), 0
        if config.tail == "pad":
            missing = (config.step_size - choice.size) * max(choice.sizes or [1])
        repeats = missing if choice.kept is None else missing + rows
        self._size_limit.check(rows + missing, len(fields), repeats, slots)
        measures: Measures | None = _NO_MEASURES
        totals, fault = {}, None
        if config.balance or config.totals or config.balance_tag:
            try:
                lengths = self._lengths(config.balance, slots) if config.balance else None
                measures = measure(task, self._partition.row_metadata(slots), lengths)
                totals = {name: sum(values) for name, values in measures.totalled.items()}
            except Error as error:
                measures, fault = None, wire.ErrorInfo.of(error)
        mark = readiness.sampler.mark_of(slots, readiness.order)
        (order, padding, shares), mini_steps = arrange(
            task, choice.ids, choice.sizes, measures, mark
        )
        chances = choice.probabilities
        return facts.StepFormed(
            task=task.key,
            step=step,
            cohort=cohort,
            fields=fields,
            ids=choice.ids[order],
            padding=padding,
            shares=shares,
            kept=None if choice.kept is None else choice.kept[order],
            probabilities=None if chances is None else chances[order].tolist(),
            totals=totals,
            fault=fault,
            mark=mark,
            mini_steps=mini_steps,
        )

    def _lengths(self, name: str, slots: Slots) -> Ids:
        partition = self._partition
        if partition.schema.widenings and (problem := unbalanced(partition, name)):
            raise ConfigError(f"{self._task} {problem}")
        lengths = TableRows(partition.table, slots).lengths(field_key(name))
        field = partition.schema.fields[name]
        return lengths * field.shape[0] if field.kind == "dense" else lengths  # whose cells hold 1


def measure(task: Task, rows: wire.RowMetadata, lengths: Ids | None) -> Measures:
    """Read some rows' costs and totalled tags. Raises the error that makes their step faulty."""
    config, ids = task.config, wire.unpack_ids(rows.ids).tolist()
    encoded = (rows.tags or [None] * len(ids)) if config.tags else ()
    tags: list[dict[str, Any]] = [msgpack.decode(each) if each else {} for each in encoded]
    totalled = {name: _numbers(task, "totals", name, ids, tags) for name in config.totals}
    costs: list[float] | None = None if lengths is None else lengths.tolist()
    if config.balance_tag:
        costs = _numbers(task, "balances by", config.balance_tag, ids, tags, signed=False)
    if costs and (align := config.align) > 1:
        costs = [-(-cost // align) * align for cost in costs]
    if costs and config.max_tokens and max(costs) > config.max_tokens:
        raise _over_budget(task, rows, costs, config.max_tokens)
    return Measures(costs, totalled)


def arrange(
    task: Task, ids: Ids, sizes: list[int] | None, measures: Measures | None, mark: wire.Watermark
) -> tuple[Packed, list[list[wire.MiniStep]] | None]:
    """Pack a step's rows into shares, and give the mini-steps of each if the task has any.

    A faulty step has no `measures`, and needs no mini-steps.
    """
    config = task.config
    if measures is None or config.mini_batches == config.passes == 1:
        return pack(len(ids), config, sizes, measures and measures.costs), None
    # The digest is of the rows' places, so a new queue that gets the same puts shuffles alike.
    seed = task.key[2] << 64 | mark.digest
    packed, mini_steps = pack_mini_steps(ids.tolist(), config, sizes, measures.costs, seed)
    by_share: list[list[wire.MiniStep]] = [[] for _ in packed.shares]
    columns = measures.totalled.items()
    for rows, micro_batches in mini_steps:
        totals = {name: sum(values[row] for row in rows) for name, values in columns}
        for own, batches in zip(by_share, micro_batches, strict=True):
            own.append(wire.MiniStep(batches, totals))
    return packed, by_share


def _numbers(
    task: Task, use: str, name: str, ids: list[int], tags: list[Any], *, signed: bool = True
) -> list[int | float]:
    """Each row's value of a tag. They must be numbers, of which every sum fits in 64 bits."""
    values, room = [each.get(name) for each in tags], 2**63
    for id, value in zip(ids, values, strict=True):
        if not (isinstance(value, int | float) and abs(value) < room and (signed or value >= 0)):
            raise SchemaError(
                f"{task} {use} tag {name!r}, but row id {id} has {value!r:.40}: update it to a "
                f"finite number{'' if signed else ' that is not negative'}, or clear the row",
                ids=[id],
            )
        room -= int(abs(value))
    return values


def _over_budget(task: Task, rows: wire.RowMetadata, costs: Costs, limit: int) -> ConfigError:
    config = task.config
    over = rows.take([row for row, cost in enumerate(costs) if cost > limit])
    ids = wire.unpack_ids(over.ids).tolist()
    keys = over.keys or [None] * len(ids)
    what = f"{show_field(config.balance)} is up to {max(costs)} long" if config.balance else ""
    what = what or f"tag {config.balance_tag!r} is up to {max(costs)}"
    aligned = f", with align={config.align}," if config.align > 1 else ""
    return ConfigError(
        f"{task} in partition {task.key[0]!r} has max_tokens={limit}, but {what}{aligned} in "
        f"{show_rows(ids, keys)}: raise max_tokens, or clear these rows",
        ids=ids,
        keys=keys,
    )

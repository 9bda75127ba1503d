"""Plans a step: reads its lengths and totals, and packs its shares and micro-batches."""

from dataclasses import dataclass

from tqasync import _wire as wire
from tqasync._controller.scheduling.readiness import ReadinessTracker, unbalanced
from tqasync._controller.scheduling.sampler_host import Choice, TableRows
from tqasync._controller.scheduling.step_size import StepSizeLimit
from tqasync._controller.state import Partition, Slots, Task, facts
from tqasync._formatting import show_rows
from tqasync._schema import field_key, show_field
from tqasync.errors import ConfigError, Error, SchemaError
from tqasync.samplers._packing import pack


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
        lengths, totals, fault = None, {}, None
        try:
            totals = _totals(task, TableRows(task.table, slots)) if config.totals else {}
            lengths = _lengths(self._partition, task, slots) if config.balance else None
        except Error as error:
            fault = wire.ErrorInfo.of(error)
        order, padding, shares = pack(rows, config, choice.sizes, lengths)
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
            mark=readiness.sampler.mark_of(slots, readiness.order),
        )


def _lengths(partition: Partition, task: Task, slots: Slots) -> list[int]:
    name, limit = task.config.balance or "", task.config.max_tokens
    if partition.schema.widenings and (problem := unbalanced(partition, name)):
        raise ConfigError(f"{task} {problem}")
    rows = TableRows(task.table, slots)
    lengths, field = rows.lengths(field_key(name)), partition.schema.fields[name]
    if field.kind == "dense":  # whose cells count rows
        lengths = lengths * field.shape[0]
    if limit is not None and lengths.max() > limit:
        slots = rows.slots[lengths > limit]
        ids, keys = task.table.names(slots)
        raise ConfigError(
            f"{task} in partition {task.key[0]!r} has max_tokens={limit}, but {show_field(name)} "
            f"is up to {lengths.max()} long in {show_rows(ids, keys)}: raise max_tokens, or "
            "clear these rows",
            ids=ids,
            keys=keys,
        )
    return list(lengths.tolist())


def _totals(task: Task, rows: TableRows) -> dict[str, int | float]:
    totals: dict[str, int | float] = dict.fromkeys(task.config.totals, 0)
    for id, tags in zip(rows.ids.tolist(), rows.tags, strict=True):
        for name in totals:
            value = tags.get(name)  # which only a damaged checkpoint lacks in a ready row
            if not (isinstance(value, int | float) and abs(totals[name] + value) < 2**63):
                raise SchemaError(
                    f"{task} totals tag {name!r}, but row id {id} has {value!r:.40}: "
                    "update it to a finite number, or clear the row",
                    ids=[id],
                )
            totals[name] += value
    return totals

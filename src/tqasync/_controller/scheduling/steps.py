"""Turns a sampler's choice into the fact that forms a step."""

from tqasync import _wire as wire
from tqasync._controller.scheduling.sampler_host import Choice, TableRows
from tqasync._controller.state import facts
from tqasync._controller.state.task import Task
from tqasync._formatting import show_rows
from tqasync._schema import field_key, show_field
from tqasync.errors import ConfigError, Error, SchemaError
from tqasync.samplers._packing import pack


def form(
    task: Task,
    step: int,
    cohort: str,
    fields: tuple[str, ...],
    choice: Choice,
    mark: wire.Watermark,
) -> facts.StepFormed:
    """A step whose rows do not suit the plan is formed too, so that every rank raises at it."""
    config, lengths, totals, fault = task.config, None, {}, None
    if config.balance or config.totals:
        rows = TableRows(task.table, task.table.slots_of(choice.ids))
        try:
            totals = _totals(task, rows)
            lengths = _lengths(task, rows) if config.balance else None
        except Error as error:
            fault = wire.ErrorInfo.of(error)
    order, padding, shares = pack(len(choice.ids), config, choice.sizes, lengths)
    return facts.StepFormed(
        task=task.key,
        step=step,
        cohort=cohort,
        fields=fields,
        ids=choice.ids[order],
        padding=padding,
        shares=shares,
        kept=None if choice.kept is None else choice.kept[order],
        probabilities=None
        if choice.probabilities is None
        else choice.probabilities[order].tolist(),
        totals=totals,
        fault=fault,
        mark=mark,
    )


def _lengths(task: Task, rows: TableRows) -> list[int]:
    name, limit = task.config.balance or "", task.config.max_tokens
    lengths = rows.lengths(field_key(name))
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
    for id, tags in zip(rows.ids.tolist(), rows.tags if totals else (), strict=False):
        for name in totals:
            if not (isinstance(tags[name], int | float) and abs(totals[name] + tags[name]) < 2**63):
                raise SchemaError(
                    f"{task} totals tag {name!r}, but row id {id} has {tags[name]!r:.40}: "
                    "update it to a finite number, or clear the row",
                    ids=[id],
                )
            totals[name] += tags[name]
    return totals

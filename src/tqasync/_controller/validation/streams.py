"""Checks of the arguments with which a consumer joins a task, or moves it."""

import math

from tqasync import _wire as wire
from tqasync._controller.validation import values
from tqasync._controller.validation.values import malformed
from tqasync._limits import Limits


def join(limits: Limits, it: wire.Join) -> None:
    if not it.stream:
        raise malformed("a stream has no id")
    _task(limits, it.task)
    _plan(limits, it.plan)
    _terms(limits, it.terms, it.plan)


def load(limits: Limits, it: wire.Seek) -> None:
    _task(limits, it.task)
    _plan(limits, it.plan)
    _terms(limits, wire.ConsumerParams(it.seat, prefetch=0), it.plan)
    mark(it.mark)


def load_all(limits: Limits, it: wire.SeekAll) -> None:
    for standing in it.tasks:
        if standing.task[0] != it.partition:
            raise malformed("a feed's state names a task of another partition")
        load(limits, wire.Seek(it.id, standing.task, standing.plan, (0, 0), standing.mark))


def mark(it: wire.Watermark) -> None:
    counts = (it.steps, it.rows, it.digest, it.reach, it.recipe, it.batch, it.base)
    if not (all(0 <= count < 2**62 for count in counts) and math.isfinite(it.cursor)):
        raise malformed(f"no stream has been at position {it}")


def ranks(limits: Limits, count: int) -> None:
    if count > limits.max_ranks:
        raise limits.too_large("max_ranks", f"a task has {count} ranks", "use fewer")


def sensible(plan: wire.TaskConfig) -> None:
    for what in (
        "batch_size", "micro_batch_size", "dp_size", "replicas", "max_deliveries", "max_tokens",
    ):  # fmt: skip
        values.number(what, getattr(plan, what), least=1)
    if plan.batch_size % (plan.micro_batch_size or 1):
        raise malformed("micro_batch_size does not divide batch_size")
    if not plan.ranked and (plan.lockstep or plan.replicas != 1):
        raise malformed("a stream without a rank has a dp_size or replicas")


def _task(limits: Limits, key: wire.TaskKey) -> None:
    values.name(limits, "partition", key[0])
    values.name(limits, "task", key[1])
    values.number("epoch", key[2])


def _plan(limits: Limits, plan: wire.TaskConfig) -> None:
    values.fields(limits, plan.fields)
    values.name(limits, "sampler", plan.sampler)
    values.names(limits, "tag", plan.totals)
    values.nesting(limits, "sampler_options", plan.sampler_options)
    if plan.balance is not None:
        values.name(limits, "field", plan.balance)
    sensible(plan)
    ranks(limits, plan.shares * (plan.replicas or 1))
    if plan.step_size > limits.max_rows:
        raise limits.too_large("max_rows", f"a step has {plan.step_size} rows", "lower batch_size")


def _terms(limits: Limits, terms: wire.ConsumerParams, plan: wire.TaskConfig) -> None:
    counts = (plan.dp_size if plan.ranked else 1, plan.replicas)
    for place, count in zip(terms.seat, counts, strict=True):
        if not 0 <= place < (count or 2**63):
            raise malformed(f"seat {terms.seat} is not one of its task's")
    values.number("prefetch", terms.prefetch)
    values.number("max_steps", terms.max_steps)
    values.number("max_unacked", terms.max_unacked, least=1)
    values.seconds("max_wait", terms.max_wait)
    if terms.prefetch > limits.max_prefetch:
        what = f"a stream prefetches {terms.prefetch} steps"
        raise limits.too_large("max_prefetch", what, "lower prefetch")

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
    _config(limits, it.config)
    _params(limits, it.params, it.config)


def load(limits: Limits, it: wire.Seek) -> None:
    _task(limits, it.task)
    _config(limits, it.config)
    _params(limits, wire.ConsumerParams(it.rank_id, prefetch=0), it.config)
    mark(it.mark)


def load_all(limits: Limits, it: wire.SeekAll) -> None:
    for standing in it.tasks:
        if standing.task[0] != it.partition:
            raise malformed("a feed's state names a task of another partition")
        load(limits, wire.Seek(it.id, standing.task, standing.config, (0, 0), standing.mark))


def mark(it: wire.Watermark) -> None:
    counts = (it.steps, it.rows, it.digest, it.reach, it.recipe, it.batch, it.base)
    if not (all(0 <= count < 2**62 for count in counts) and math.isfinite(it.cursor)):
        raise malformed(f"no stream has been at position {it}")


def ranks(limits: Limits, count: int) -> None:
    if count > limits.max_ranks:
        raise limits.too_large("max_ranks", f"a task has {count} ranks", "use fewer")


def sensible(config: wire.TaskConfig) -> None:
    for what in (
        "batch_size", "micro_batch_size", "dp_size", "replicas", "max_deliveries", "max_tokens",
    ):  # fmt: skip
        values.number(what, getattr(config, what), least=1)
    if config.batch_size % (config.micro_batch_size or 1):
        raise malformed("micro_batch_size does not divide batch_size")
    if not config.ranked and (config.lockstep or config.replicas != 1):
        raise malformed("a stream without a rank has a dp_size or replicas")


def _task(limits: Limits, key: wire.TaskKey) -> None:
    values.name(limits, "partition", key[0])
    values.name(limits, "task", key[1])
    values.number("epoch", key[2])


def _config(limits: Limits, config: wire.TaskConfig) -> None:
    values.fields(limits, config.fields)
    values.name(limits, "sampler", config.sampler)
    values.names(limits, "tag", config.totals)
    values.nesting(limits, "sampler_options", config.sampler_options)
    if config.balance is not None:
        values.name(limits, "field", config.balance)
    sensible(config)
    ranks(limits, config.shares * (config.replicas or 1))
    if config.step_size > limits.max_rows:
        raise limits.too_large(
            "max_rows", f"a step has {config.step_size} rows", "lower batch_size"
        )


def _params(limits: Limits, params: wire.ConsumerParams, config: wire.TaskConfig) -> None:
    counts = (config.dp_size if config.ranked else 1, config.replicas)
    for place, count in zip(params.rank_id, counts, strict=True):
        if not 0 <= place < (count or 2**63):
            raise malformed(f"seat {params.rank_id} is not one of its task's")
    values.number("prefetch", params.prefetch)
    values.number("max_steps", params.max_steps)
    values.number("max_unacked", params.max_unacked, least=1)
    values.seconds("max_wait", params.max_wait)
    if params.prefetch > limits.max_prefetch:
        what = f"a stream prefetches {params.prefetch} steps"
        raise limits.too_large("max_prefetch", what, "lower prefetch")

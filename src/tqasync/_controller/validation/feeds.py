"""Checks of the requests that feeds and dataset managers make."""

from tqasync import _wire as wire
from tqasync._controller.validation import streams, values
from tqasync._controller.validation.values import malformed
from tqasync._limits import Limits


def open_feed(limits: Limits, it: wire.OpenFeed) -> None:
    values.names(limits, "a feed's name", [it.run, *filter(None, [it.key])])
    values.names(limits, "task", it.tasks)
    values.number("a feed's buffer", it.params.buffer)


def open_catalog(limits: Limits, it: wire.OpenCatalog) -> None:
    values.names(limits, "dataset", it.datasets)
    for dataset in it.datasets.values():
        values.number("a feed's buffer", dataset.params.buffer)


def begin_pass(limits: Limits, it: wire.BeginPass) -> None:
    values.name(limits, "task", it.task)
    values.number("epoch", it.epoch)
    if not (0 <= it.rank_id[0] < it.dp_size and 0 <= it.rank_id[1] < it.replicas):
        raise malformed(f"seat {it.rank_id} is not one of its pass's")
    streams.ranks(limits, it.dp_size * it.replicas)

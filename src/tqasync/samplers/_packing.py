"""Splits a step into one share per rank, and every share into equally many micro-batches.

Rows are named by their index in the sampler's selection. A unit is what `batch_size` counts: a
row, or a group, which stays in one share.
"""

from itertools import accumulate, chain, cycle, islice, pairwise
from typing import NamedTuple, TypeAlias

from tqasync._wire import TaskConfig
from tqasync.samplers._balance import fill, spread

Unit: TypeAlias = range


class Packed(NamedTuple):
    order: list[int] | slice
    """Share after share, and micro-batch after micro-batch."""

    padding: list[int]
    """The positions in `order` that only repeat a row."""

    shares: list[list[int]]
    """The sizes of each share's micro-batches, in rows."""


def pack(rows: int, plan: TaskConfig, sizes: list[int] | None, lengths: list[int] | None) -> Packed:
    micro = plan.micro_batch_size or plan.batch_size
    if rows == plan.step_size and sizes is None and lengths is None:
        return Packed(slice(None), [], [[micro] * (plan.batch_size // micro)] * plan.shares)

    units = [range(*span) for span in pairwise([0, *accumulate(sizes or [1] * rows)])]
    shares = _deal(units, plan.shares, lengths)
    if plan.tail == "pad":
        shares = [_filled(share, units, plan.batch_size) for share in shares]
    if plan.max_tokens and lengths:
        cuts = _cut_by_tokens(shares, lengths, plan.max_tokens)
    else:
        count = -(-max(map(len, shares)) // micro)
        cuts = [_cut_by_units(share, micro, count) for share in shares]

    order: list[int] = []
    padding: list[int] = []
    for cut in cuts:
        own = [row for row in chain(*cut) if row >= 0] or range(rows)
        spare = min(own, key=lengths.__getitem__) if lengths else own[0]
        for batch in cut:
            batch += [] if batch else [~spare]
            padding += [len(order) + at for at, row in enumerate(batch) if row < 0]
            order += [~row if row < 0 else row for row in batch]
    return Packed(order, padding, [list(map(len, cut)) for cut in cuts])


def _deal(units: list[Unit], count: int, lengths: list[int] | None) -> list[list[Unit]]:
    """Shares whose numbers of units differ by at most one."""
    quotas = [len(units) // count + (index < len(units) % count) for index in range(count)]
    if lengths is None or count == 1:
        return [units[start:stop] for start, stop in pairwise([0, *accumulate(quotas)])]
    weights = [sum(lengths[unit.start : unit.stop]) for unit in units]
    return [[units[index] for index in share] for share in spread(weights, quotas)]


def _filled(share: list[Unit], units: list[Unit], size: int) -> list[Unit]:
    """Add repeats, in which `~row` stands for a repeat of `row`."""
    repeats = islice(cycle(share or units), size - len(share))
    return share + [range(~unit.start, ~unit.stop, -1) for unit in repeats]


def _cut_by_units(share: list[Unit], micro: int, count: int) -> list[list[int]]:
    """Fill `count` micro-batches in turn, leaving a unit for each later one while they last."""
    batches, start = [], 0
    for later in reversed(range(count)):
        size = max(1, min(micro, len(share) - start - later))
        batches.append(list(chain(*share[start : start + size])))
        start += size
    return batches


def _cut_by_tokens(
    shares: list[list[Unit]], lengths: list[int], limit: int
) -> list[list[list[int]]]:
    """As few micro-batches as the fullest share needs, and that many in every share."""
    rows = [list(chain(*share)) for share in shares]
    weights = [[lengths[max(row, ~row)] for row in share] for share in rows]
    count = max(len(fill(share, limit, 0)) for share in weights)
    return [
        [[share[index] for index in batch] for batch in fill(its_weights, limit, count)]
        for share, its_weights in zip(rows, weights, strict=True)
    ]

"""Counts the rows and the batches of a pass before it is made, or says why that cannot be done."""

from tqasync._client.streaming.options import StreamOptions
from tqasync._feeds.pool import ResolvedSource
from tqasync._wire import TaskConfig


def rows_per_pass(source: ResolvedSource) -> int | str:
    """The rows of every pass over a source, or else the reason why they are not known."""
    if source.rows is None:
        return f"its source, {source.source!r}, cannot be counted before it is read"
    if source.options.transform is not None and not source.options.keeps_row_count:
        return (
            "its transform may change the number of rows. If it does not, say so with "
            "ExecutionOptions(keeps_row_count=True)"
        )
    return source.rows


def batches_per_pass(rows: int | str, options: StreamOptions) -> int | str:
    """The batches that each rank gets of so many rows, or else the reason why that is not known."""
    config = options.config
    if options.ack_lag:
        return "ack_lag expects a trainer to read ahead, which Lightning does only without a length"
    if isinstance(rows, str):
        return rows
    if config.sampler not in ("fifo", "shuffle"):
        return f"sampler {config.sampler!r} decides how many steps there are"
    if config.max_tokens is not None:
        return "with max_tokens, the number of micro-batches depends on the rows' lengths"
    if options.max_wait is not None:
        return "with max_wait, the size of a step depends on timing"
    steps, rest = divmod(rows, config.step_size)
    if (limit := options.params.max_steps) is not None and limit <= steps:
        steps, rest = limit, 0
    last = 0 if config.tail == "drop" else _batches_in_step(rest, config)
    return steps * _batches_in_step(config.step_size, config) + last


def _batches_in_step(rows: int, config: TaskConfig) -> int:
    """The batches that each rank gets of a step with so many rows."""
    micro, count = config.micro_batch_size or config.batch_size, config.mini_batches
    largest_share = config.batch_size if config.tail == "pad" else -(-rows // config.shares)
    sizes = (len(range(number, largest_share, count)) or 1 for number in range(min(count, rows)))
    return config.passes * sum(-(-size // micro) for size in sizes)

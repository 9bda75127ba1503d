"""Runs `SFTTrainer`'s own preparation of rows on each micro-batch.

`SFTTrainer` takes only Hugging Face's datasets, and maps an iterable one lazily. So it is given one
that yields the current micro-batch, and what it makes of that is iterated once for each.
"""

import sys
from collections.abc import Iterator
from typing import Any

from transformers import TrainingArguments

from tqasync import ConfigError, Shard, StreamingDataLoader, StreamingDataset
from tqasync.integrations.transformers._rows import Row, to_rows

# Each argument of `SFTConfig` that works across micro-batches, and what takes its place.
_REFUSED = {
    "packing": "use padding_free=True, or pack the rows in ExecutionOptions.transform",
    "shuffle_dataset": 'use ExecutionOptions(shuffle=True), or a stream\'s sampler="shuffle"',
}

_SHARD_SPLIT = "tqasync_shard"  # a name that `map` and `filter` pass on

PADDING_ROW: Row = {"input_ids": [0, 0], "labels": [0, 0]}
"""Fills a micro-batch of which `SFTTrainer` has dropped every row, for having no label."""


def is_sft_trainer(trainer: object) -> bool:
    """Whether a trainer is TRL's `SFTTrainer`. Raises if it is another of TRL's."""
    of_trl = _of_trl(type(trainer).__mro__)
    if of_trl and not isinstance(trainer, sys.modules["trl"].SFTTrainer):
        raise ConfigError(
            f"of TRL's trainers, StreamingTrainer works with SFTTrainer, not {of_trl[0].__name__}"
        )
    return bool(of_trl)


def check_bases(earlier: tuple[type, ...]) -> None:
    """Raise if one of TRL's trainers is among the bases that precede `StreamingTrainer`."""
    if of_trl := _of_trl(earlier):
        raise ConfigError(
            f"StreamingTrainer must be the first base, since {of_trl[0].__name__} takes no shard "
            f"or stream: write `class {earlier[0].__name__}(StreamingTrainer, SFTTrainer)`"
        )


def _of_trl(bases: tuple[type, ...]) -> list[type]:
    return [base for base in bases if base.__module__.startswith("trl.")]


def as_dataset(rows: list[Row]) -> Any:
    """The rows as a Hugging Face dataset, which is all that `SFTTrainer` evaluates on.

    It is an iterable one, since an Arrow table would give all rows the same nested keys and types.
    """
    from datasets import IterableDataset, NamedSplit

    return IterableDataset.from_generator(lambda: map(dict, rows), split=NamedSplit(_SHARD_SPLIT))


def as_rows(dataset: Any) -> Any:
    """A list for what was prepared from `as_dataset`, so that it has a length. Others stay."""
    return list(dataset) if getattr(dataset, "split", None) == _SHARD_SPLIT else dataset


class Preparation:
    """The dataset that `SFTTrainer` is given, and the one that it has made of it."""

    prepared: Any

    def __init__(self, dataset: StreamingDataset, args: TrainingArguments) -> None:
        from datasets import IterableDataset

        for name, instead in _REFUSED.items():
            if getattr(args, name, False):  # plain `TrainingArguments` have neither
                raise ConfigError(f"`{name}` would work within each micro-batch only: {instead}")
        rows = self._rows = [_first_row(dataset)]

        def current_rows() -> Iterator[Row]:  # a closure, since `datasets` copies other callables
            return map(dict, rows)

        self.unprepared = IterableDataset.from_generator(current_rows)

    def __call__(self, rows: list[Row]) -> list[Row]:
        """Tokenize, label and truncate rows, and drop those that are left without a label."""
        self._rows[:] = rows
        return list(self.prepared)


def _first_row(dataset: StreamingDataset) -> Row:
    """Read the row from which `SFTTrainer` tells the rows' format, and give its step back."""
    if dataset.arguments["max_deliveries"] == 1:
        raise ConfigError(
            "SFTTrainer looks at the first step before it trains, which max_deliveries=1 would "
            "then drop: raise it"
        )
    if isinstance(dataset, Shard):
        dataset.set_epoch(0)
    loader = StreamingDataLoader(dataset)
    try:
        for batch, _ in loader:
            return to_rows(batch)[0]
    finally:
        loader.close()
    raise ConfigError(f"{dataset!r} has no row left, and SFTTrainer needs one to tell their format")

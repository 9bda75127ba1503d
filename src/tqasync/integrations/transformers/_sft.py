"""Runs `SFTTrainer`'s own preparation of rows on each micro-batch.

`SFTTrainer` takes only Hugging Face's datasets, and maps an iterable one lazily. So it is given one
that yields the current micro-batch, and what it makes of that is iterated once for each.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import Any

from transformers import TrainingArguments

from tqasync import ConfigError, Shard, StreamingDataLoader, StreamingDataset
from tqasync.integrations.transformers._rows import Row, to_rows

# Each argument of `SFTConfig` that works across micro-batches, and what takes its place.
_REFUSED = {
    "packing": "use padding_free=True, or pack the rows in ExecutionOptions.transform",
    "shuffle_dataset": 'use ExecutionOptions(shuffle=True), or a stream\'s sampler="shuffle"',
}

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


class EvalRows(list[Row]):
    """A shard's rows. An Arrow table of them would give all the same nested keys and types."""

    @property
    def column_names(self) -> list[str]:
        """As a Hugging Face dataset's, which `SFTTrainer` reads."""
        return list(self[0]) if self else []

    def prepared(self, prepare: Callable[[Any], Iterable[Row]]) -> "EvalRows":
        """The rows that `prepare` makes of these, which it gets as an iterable dataset."""
        # The first row is read several times, and a `formatting_func` may edit it.
        return EvalRows(prepare(_as_dataset(lambda: map(deepcopy, self))))


def _as_dataset(read: Callable[[], Iterator[Row]]) -> Any:
    """An iterable dataset that calls `read` for each iteration."""
    from datasets import IterableDataset

    # `datasets` hashes all that the generator refers to, so `read` is added only afterwards.
    readers: list[Callable[[], Iterator[Row]]] = []
    dataset = IterableDataset.from_generator(lambda: readers[0]())
    readers.append(read)
    return dataset


class Preparation:
    """The dataset that `SFTTrainer` is given, and the one that it has made of it."""

    prepared: Any

    def __init__(self, dataset: StreamingDataset, args: TrainingArguments) -> None:
        for name, instead in _REFUSED.items():
            if getattr(args, name, False):  # plain `TrainingArguments` have neither
                raise ConfigError(f"`{name}` would work within each micro-batch only: {instead}")
        self._rows = [_first_row(dataset)]
        self.unprepared = _as_dataset(lambda: map(dict, self._rows))

    def __call__(self, rows: list[Row]) -> list[Row]:
        """Tokenize, label and truncate rows, and drop those that are left without a label."""
        self._rows = rows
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

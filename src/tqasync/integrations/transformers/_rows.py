"""Turns batches of columns into the lists of rows that Hugging Face's collators take."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainingArguments

from tqasync import ConfigError, Rank, Shard, StreamingDataset

Row = dict[str, Any]


def to_rows(batch: Any) -> list[Row]:
    """A dict for each row. Numbers and vectors are Python's, as in `datasets`."""
    if not isinstance(batch, Mapping):
        raise ConfigError(
            f"the dataset's transform returned a {type(batch).__name__}, but StreamingTrainer "
            "needs a mapping of columns: make the model's inputs in `data_collator`"
        )
    columns = {name: _values(batch[name]) for name in batch.keys()}  # noqa: SIM118 - a TensorDict iterates rows
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _values(column: Any) -> list[Any]:
    if isinstance(column, Mapping):
        return to_rows(column)
    if not isinstance(column, torch.Tensor):
        return list(column)
    is_half = column.dtype in (torch.float16, torch.bfloat16)  # a collator would make it float32
    is_plain = column.dim() == 1 or (column.dim() == 2 and not is_half)
    return [row.tolist() if is_plain else row for row in column.unbind()]


def read_all_rows(dataset: StreamingDataset, args: TrainingArguments) -> list[Row]:
    """Read a pass over a shard, and return the rows of all ranks in the order of the pass."""
    if not isinstance(dataset, Shard):
        raise ConfigError(
            f"{dataset!r} cannot be evaluated on, since a stream's rows are read once and may "
            "never end: give a shard, or the rows themselves"
        )
    rank, own = dataset.arguments["rank"], Rank(args.process_index, args.world_size)
    if rank.dp_size > 1 and rank != own:
        raise ConfigError(f"{dataset!r} is for {rank}, but this process is {own}")
    if dataset.arguments["tail"] == "drop":
        raise ConfigError(
            f"{dataset!r} has tail='drop', so its last rows would not be evaluated: make it with "
            "`get_dataset_shard(name, args.process_index)`"
        )
    rows: list[tuple[int, Row]] = []
    for batch, meta in dataset:
        described = zip(meta.ids, to_rows(batch), meta.padding, strict=True)
        rows += [(row_id, row) for row_id, row, is_padding in described if not is_padding]
    by_id = dict(gather_object(rows) if rank.dp_size > 1 else rows)
    return [by_id[row_id] for row_id in sorted(by_id)]

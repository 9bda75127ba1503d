"""The stream arguments that make one step of a dataset one optimiser step, and their checks."""

from typing import Any

from transformers import TrainingArguments

from tqasync import ConfigError, Rank, Shard, StreamingDataLoader, StreamingDataset

_ACKS = "the trainer acks each step once it has trained on it"
_MINI_STEPS = "a checkpoint could fall between a step's mini-steps"

# Each stream argument that must keep its default, with that default and the reason.
_FIXED = {
    "ack": ("auto", _ACKS),
    "ack_lag": (0, _ACKS),
    "max_steps": (None, "it would count from each resume, so give it to TrainingArguments"),
    "max_tokens": (None, "Trainer takes a fixed number of micro-batches for each step"),
    "mini_batches": (1, _MINI_STEPS),
    "passes": (1, _MINI_STEPS),
}


def stream_arguments(args: TrainingArguments) -> dict[str, Any]:
    """Return the `rank`, `batch_size`, `micro_batch_size` and `tail` that fit a trainer's `args`.

    They are keywords for `get_dataset_shard` or `StreamingDataset`.
    """
    return {
        "rank": Rank(args.process_index, args.world_size),
        "batch_size": args.train_batch_size * args.gradient_accumulation_steps,
        "micro_batch_size": args.train_batch_size,
        "tail": "drop" if args.dataloader_drop_last else "keep",
    }


def check_arguments(dataset: StreamingDataset, args: TrainingArguments) -> None:
    """Raise unless each step of the dataset is one optimiser step, with its rows on one rank."""
    given = dict(dataset.arguments)
    for name, (default, reason) in _FIXED.items():
        if given[name] != default:
            raise ConfigError(f"StreamingTrainer takes no dataset with `{name}`: {reason}")
    if args.auto_find_batch_size or args.accelerator_config.split_batches:
        raise ConfigError(
            "StreamingTrainer takes neither `auto_find_batch_size` nor `split_batches`, since its "
            "dataset makes the batches: set per_device_train_batch_size"
        )
    strategy = getattr(args, "train_sampling_strategy", None)  # transformers 4 has a flag instead
    if strategy not in (None, "random", "sequential") or getattr(args, "group_by_length", False):
        raise ConfigError(
            "StreamingTrainer's dataset decides the rows' order, so "
            f"`{strategy or 'group_by_length'}` would have no effect: remove it from `args`. To "
            'even out the ranks\' tokens, give the dataset balance="input_ids"'
        )
    if strategy == "sequential" and isinstance(dataset, Shard) and not dataset.in_source_order:
        raise ConfigError(
            f"{dataset!r} has shuffle=True or ordered=False, so `sequential` would have no effect: "
            "remove it from `args`, or those from the shard's ExecutionOptions"
        )
    given["micro_batch_size"] = given["micro_batch_size"] or given["batch_size"]
    differences = [
        f"{name}={given[name]!r}, not {needed!r}"
        for name, needed in stream_arguments(args).items()
        if given[name] != needed
    ]
    if differences:
        raise ConfigError(
            f"{dataset!r} does not fit the trainer's arguments. It has {', and '.join(differences)}"
            ": make it with `**stream_arguments(args)`. A shard must be of a dataset that is split"
        )


def check_length(dataset: StreamingDataset, args: TrainingArguments) -> None:
    """Raise if the dataset has no step, or the schedule's steps cannot be told."""
    try:
        length = len(StreamingDataLoader(dataset))
    except TypeError as error:
        if args.max_steps <= 0:
            raise ConfigError(f"the schedule needs max_steps in `args`: {error}") from None
        return
    if not length:
        cause = "no rows"
        if args.dataloader_drop_last:
            cause = "fewer rows than one optimiser step takes, and dataloader_drop_last drops them"
        raise ConfigError(f"there is nothing to train on: {dataset!r} has {cause}")

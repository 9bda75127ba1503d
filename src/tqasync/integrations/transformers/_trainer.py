"""`StreamingTrainer`, which takes one optimiser step for each step of a shard or a stream."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import RemoveColumnsCollator, get_last_checkpoint

from tqasync import ConfigError, Shard, StreamingDataLoader, StreamingDataset
from tqasync.integrations.transformers import _sft as sft
from tqasync.integrations.transformers._arguments import check_arguments, check_length
from tqasync.integrations.transformers._batches import MicroBatch, MicroBatches
from tqasync.integrations.transformers._resume import Progress, load_state, save_state
from tqasync.integrations.transformers._rows import Row, read_all_rows

logger = logging.getLogger("tqasync.integrations.transformers")

_NO_LABEL = -100


class StreamingTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` whose `train_dataset` is a `Shard` or a `StreamingDataset`.

    It trains on every row once, and its checkpoints resume at the next row, on any number of ranks.
    It takes `Trainer`'s arguments. Make the dataset with `**stream_arguments(args)`. For TRL, put
    it first among the bases: `class MyTrainer(StreamingTrainer, SFTTrainer)`.

    Raises:
        ConfigError: The dataset does not fit `args`, or either has an argument that is refused.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        sft.check_bases(cls.__mro__[: cls.__mro__.index(StreamingTrainer)])

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: StreamingDataset | None = None,
        eval_dataset: Any = None,
        *others: Any,
        **keywords: Any,
    ) -> None:
        if args is None or not isinstance(train_dataset, StreamingDataset):
            raise ConfigError(
                "StreamingTrainer needs `args`, and a shard or a tqasync.StreamingDataset as its "
                f"train_dataset, not a {type(train_dataset).__name__}. It makes the loader or the "
                "stream itself"
            )
        check_arguments(train_dataset, args)
        check_length(train_dataset, args)

        self._progress: Progress | None = None  # while `train` runs
        self._before_step: tuple[int, dict[str, Any]] | None = None
        """The `global_step` and the dataset's state, when the latest step was taken from it."""

        preparation = sft.Preparation(train_dataset, args) if sft.is_sft_trainer(self) else None
        self._preparation = preparation
        given = preparation.unprepared if preparation else train_dataset
        eval_dataset = self._with_shards_read(eval_dataset, args)
        max_steps = args.max_steps
        with _replaced(args, "max_steps", max(max_steps, 1)):  # `unprepared` has no length
            super().__init__(model, args, data_collator, given, eval_dataset, *others, **keywords)
        self.args.max_steps = max_steps  # `SFTTrainer` may have made a copy
        if preparation:
            preparation.prepared = self.train_dataset
        self.train_dataset: StreamingDataset = train_dataset

        step_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if self.get_total_train_batch_size(args) != step_size:
            raise ConfigError(
                "StreamingTrainer gives each process rows of its own, so it takes no tensor, "
                "context or sequence parallelism"
            )

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **keywords: Any) -> Any:
        """As `Trainer.train`. The dataset resumes too, unless `ignore_data_skip` is set.

        Raises:
            ConfigError: The checkpoint has no state of the dataset, or one that does not fit it.
        """
        args, checkpoint = self.args, resume_from_checkpoint
        check_arguments(self.train_dataset, args)
        if checkpoint is True:
            checkpoint = get_last_checkpoint(args.output_dir)
        micro_batches = self.get_train_dataloader()
        folder = Path(checkpoint) if checkpoint else None
        progress = Progress(micro_batches, folder, args.ignore_data_skip)
        self._before_step = None
        with micro_batches.loader as loader, ExitStack() as stack:
            if folder and not args.ignore_data_skip:
                load_state(micro_batches, folder)
                self.accelerator.wait_for_everyone()
            initial_values = partial(progress.with_epochs_left, self.set_initial_training_values)
            stack.enter_context(_replaced(self, "set_initial_training_values", initial_values))
            stack.enter_context(_replaced(self, "_progress", progress))
            # Trainer would skip batches that the state has already passed over.
            stack.enter_context(_replaced(args, "ignore_data_skip", True))
            # On the instance, this also wraps a subclass's method that never calls its base's.
            weighted_step = partial(self._weighted_step, self.training_step)
            stack.enter_context(_replaced(self, "training_step", weighted_step))
            self.callback_handler.callbacks.insert(0, progress)
            stack.callback(self.remove_callback, progress)

            output = super().train(resume_from_checkpoint, *others, **keywords)
            if micro_batches.dropped_rows:
                micro_batches.warn_of_dropped_rows()
            if self._state_before_untrained_step():
                loader.close()  # gives the step back, which leaving the block would ack
            return output

    def get_train_dataloader(self) -> MicroBatches:
        """Return the collated micro-batches. Accelerate neither shards them nor reads ahead."""
        if self._progress is not None:
            return self._progress.micro_batches
        loader = StreamingDataLoader(
            self.train_dataset,
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            persistent_workers=self.args.dataloader_persistent_workers,
            multiprocessing_context=getattr(self.args, "dataloader_multiprocessing_context", None),
        )
        collator = self._get_collator_with_removed_columns(self.data_collator, "training")

        def collate(rows: list[Row]) -> tuple[Mapping[str, Any], int]:
            rows = self._preparation(rows) if self._preparation else rows
            self._check_columns(rows, collator)
            return collator(rows or [sft.PADDING_ROW]), len(rows)

        return MicroBatches(loader, collate)

    def _check_columns(self, rows: list[Row], collator: Any) -> None:
        """Raise if `remove_unused_columns` would leave the collator none of the model's inputs."""
        if not (rows and isinstance(collator, RemoveColumnsCollator)):
            return
        inputs = set(collator.signature_columns) - {"label", "label_ids", *self.label_names}
        if inputs and inputs.isdisjoint(rows[0]):
            raise ConfigError(
                f"the model takes none of the columns {list(rows[0])} as an input: tokenize them "
                "in the dataset's transform, or set remove_unused_columns=False and do so in "
                "`data_collator`"
            )

    def num_examples(self, dataloader: Any) -> Any:
        """As `Trainer.num_examples`, for its log. An epoch's last step counts as a full one."""
        if isinstance(dataloader, MicroBatches):
            return len(dataloader) * self.args.train_batch_size * self.args.world_size
        return super().num_examples(dataloader)

    def get_batch_samples(
        self, epoch_iterator: Iterator[MicroBatch], num_batches: int, device: torch.device
    ) -> tuple[list[MicroBatch], Any]:
        """Return the micro-batches of the dataset's next step, and `num_items_in_batch`."""
        step = self._take_step(epoch_iterator)
        if not step:
            return [], None
        counted = (batch if batch.rows else _without_labels(batch) for batch in step)
        _, num_items = super().get_batch_samples(counted, len(step), device)
        own_rows = sum(batch.rows for batch in step)
        if num_items is not None and not own_rows:
            num_items = torch.as_tensor(num_items).clamp(min=1)  # 0 / 0 would be a NaN gradient

        accumulation = self.args.gradient_accumulation_steps
        if self._is_loss_normalized_by_step(num_items):
            for batch in step:
                batch.weight = float(batch.rows > 0)
        else:  # Trainer averages the micro-batches' means, whatever their sizes
            rows = self.accelerator.reduce(torch.tensor(own_rows, device=device), "sum").item()
            for batch in step:
                batch.weight = batch.rows * accumulation * self.args.world_size / max(rows, 1)

        # Trainer finds a step's end by counting, so a short one is filled with what is never run.
        main_input = getattr(self.model, "main_input_name", "input_ids")
        filler = MicroBatch({main_input: torch.empty(0, dtype=torch.int64)})
        return [filler] * (accumulation - len(step)) + step, num_items

    def _take_step(self, epoch_iterator: Iterator[MicroBatch]) -> list[MicroBatch]:
        """Take a step's micro-batches, which acks the step before it. At the end there are none."""
        micro_batches, step = self.get_train_dataloader(), []
        if not micro_batches.has_epochs and self._state_before_untrained_step():
            raise ConfigError(
                f"a callback has ended the epoch within a step of {self.train_dataset!r}, whose "
                "other rows would be acked untrained: set should_epoch_stop in on_step_end"
            )
        state = micro_batches.state_dict()
        for batch in epoch_iterator:
            step.append(batch)
            if batch.last_in_step:
                self._before_step = self.state.global_step, state
                return step
        self.control.should_epoch_stop = True
        if not micro_batches.has_epochs:
            self._stop_at_end_of_stream()
        return step

    def _stop_at_end_of_stream(self) -> None:
        """End the training, and evaluate and save as Trainer does at `max_steps`."""
        steps, state, args = self.state.global_step, self.state, self.args
        logger.warning(
            "%r has ended after %d steps, before the schedule's max_steps=%d",
            *(self.train_dataset, steps, state.max_steps),
        )
        self.control.should_training_stop = True
        if args.eval_strategy == "steps" and steps % state.eval_steps and steps >= args.eval_delay:
            self.control.should_evaluate = True
        if args.save_strategy == "steps" and state.save_steps and steps % state.save_steps:
            self.control.should_save = True

    def _is_loss_normalized_by_step(self, num_items: Any) -> bool:
        """Whether a micro-batch's loss is its part of the step's, by `training_step`'s own rule."""
        if (declared := getattr(self, "loss_is_scaled_for_ga", None)) is not None:
            return bool(declared)
        by_model = self.model_accepts_loss_kwargs and num_items is not None
        return bool(by_model or self.compute_loss_func is not None)

    def _weighted_step(
        self, training_step: Callable[..., Any], model: Any, inputs: MicroBatch, *others: Any
    ) -> Any:
        """Call `training_step`, with its loss and gradients multiplied by the batch's weight."""
        if (weight := inputs.weight) is None:
            return torch.zeros((), device=self.args.device)
        if weight == 1:
            return training_step(model, dict(inputs), *others)
        backward = self.accelerator.backward

        def weighted_backward(loss: torch.Tensor, **keywords: Any) -> None:
            backward(loss * weight, **keywords)

        with _replaced(self.accelerator, "backward", weighted_backward):
            return training_step(model, dict(inputs), *others) * weight

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As `Trainer.save_model`. A checkpoint also gets the dataset's state."""
        super().save_model(output_dir, _internal_call)
        # Trainer writes its own state last, so no checkpoint that it accepts lacks this one.
        if self._progress is None or not (_internal_call and output_dir):
            return
        micro_batches = self._progress.micro_batches
        if micro_batches.has_epochs and self._progress.is_epoch_over(self.state, self.control):
            state = micro_batches.end_epoch()
        else:
            state = self._state_before_untrained_step() or micro_batches.state_dict()
        if self.args.should_save:
            save_state(state, Path(output_dir))

    def _state_before_untrained_step(self) -> dict[str, Any] | None:
        """The dataset's state before the latest step, if the optimiser has yet to take it."""
        if self._before_step and self._before_step[0] == self.state.global_step:
            return self._before_step[1]
        return None

    def evaluate(self, eval_dataset: Any = None, *others: Any, **keywords: Any) -> Any:
        """As `Trainer.evaluate`. A shard is first read into memory."""
        return super().evaluate(
            self._with_shards_read(eval_dataset, self.args), *others, **keywords
        )

    def predict(self, test_dataset: Any, *others: Any, **keywords: Any) -> Any:
        """As `Trainer.predict`. A shard is first read into memory.

        Raises:
            ConfigError: The shard's rows are not in their source's order, or not tokenized.
        """
        if isinstance(test_dataset, Shard) and not test_dataset.in_source_order:
            raise ConfigError(
                f"{test_dataset!r} has shuffle=True or ordered=False, so predictions would not be "
                "in the order of its source's rows: give it ExecutionOptions without them, as in "
                "DataConfig(execution_options={name: options, ...})"
            )
        rows = self._with_shards_read(test_dataset, self.args)
        if isinstance(test_dataset, Shard):  # which `SFTTrainer` does not tokenize here
            self._check_columns(rows, self._get_collator_with_removed_columns(self.data_collator))
        return super().predict(rows, *others, **keywords)

    def _with_shards_read(self, dataset: Any, args: TrainingArguments) -> Any:
        """Replace each shard by its rows, which Trainer's own loader divides among the ranks."""
        if isinstance(dataset, dict):
            return {name: self._with_shards_read(each, args) for name, each in dataset.items()}
        if not isinstance(dataset, StreamingDataset):
            return dataset
        rows = read_all_rows(dataset, args)
        return sft.EvalRows(rows) if self._preparation else rows

    def _prepare_dataset(self, dataset: Any, *others: Any, **keywords: Any) -> Any:
        """Call `SFTTrainer`'s method of this name, which takes no list, also for a shard's rows."""
        prepare = super()._prepare_dataset
        if isinstance(dataset, sft.EvalRows):
            return dataset.prepared(lambda rows: prepare(rows, *others, **keywords))
        return prepare(dataset, *others, **keywords)


def _without_labels(batch: MicroBatch) -> dict[str, Any]:
    """A copy of a micro-batch that adds nothing to `num_items_in_batch`."""
    names = [name for name in ("labels", "shift_labels") if torch.is_tensor(batch.get(name))]
    return batch | {
        name: torch.full_like(batch[name], _NO_LABEL, dtype=torch.int64) for name in names
    }


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an object's attribute another value for the length of a block."""
    attributes = vars(owner)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)

"""Keeps the dataset's state in a checkpoint, and fits Trainer's count of epochs to that state."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from tqasync import ConfigError
from tqasync.integrations.transformers._batches import MicroBatches

_STATE_FILE = "tqasync_state.json"


def save_state(state: Mapping[str, Any], checkpoint: Path) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / _STATE_FILE).write_text(json.dumps(state))


def load_state(micro_batches: MicroBatches, checkpoint: Path) -> None:
    """Load the dataset's state from a checkpoint."""
    try:
        state = json.loads((checkpoint / _STATE_FILE).read_bytes())
        (checkpoint / TRAINER_STATE_NAME).stat()  # without it, Trainer would count from step 0
    except (FileNotFoundError, ValueError) as error:
        raise ConfigError(
            f"{checkpoint} does not tell which rows were trained on, so it is incomplete or not "
            f"StreamingTrainer's (it needs {_STATE_FILE} and {TRAINER_STATE_NAME}: {error}). "
            "Resume from another, or set ignore_data_skip=True to start the epoch's rows again"
        ) from None
    try:
        micro_batches.load_state_dict(state)
    except ConfigError as error:
        advice = "For a Trainer, ignore_data_skip=True loads no state"
        if "batch_size x dp_size" in str(error):
            advice += (
                ", and batch_size is per_device_train_batch_size x gradient_accumulation_steps"
            )
        raise ConfigError(f"{error}. {advice}") from None


class Progress(TrainerCallback):  # type: ignore[misc]
    """Has Trainer run the epochs that are left, and shows other callbacks the true progress.

    Trainer is told to skip no batches, and may be told another number of epochs. Neither reaches
    other callbacks, or a checkpoint.
    """

    def __init__(
        self, micro_batches: MicroBatches, checkpoint: Path | None, ignore_data_skip: bool
    ) -> None:
        self.micro_batches = micro_batches
        self._checkpoint, self._ignore_data_skip = checkpoint, ignore_data_skip
        self._epochs = 0
        self._is_between_epochs = False

    def with_epochs_left(
        self,
        initial_values: Callable[..., Any],
        args: TrainingArguments,
        micro_batches: MicroBatches,
        *others: Any,
    ) -> tuple[Any, ...]:
        """Call `set_initial_training_values`, and change the number of epochs that it gives.

        Trainer finds the epoch of a resume from `global_step`. A shard is in another one if an
        earlier resume had `ignore_data_skip`, or a callback has ended an epoch early. And Trainer
        looks at `max_steps` only after a step, so it would add one to a finished run.
        """
        epochs, steps_per_epoch, *values, max_steps = initial_values(args, micro_batches, *others)
        self._epochs = epochs
        if self._checkpoint and (saved := self._checkpoint / TRAINER_STATE_NAME).is_file():
            global_step = TrainerState.load_from_json(saved).global_step
            first_epoch = global_step // steps_per_epoch
            if global_step >= max_steps:
                epochs = first_epoch
            elif has_length(micro_batches) and not self._ignore_data_skip:
                state = micro_batches.state_dict()
                epochs += first_epoch - (state["epoch"] + state["step"] // steps_per_epoch)
        return epochs, steps_per_epoch, *values, max_steps

    def is_epoch_over(self, state: TrainerState, control: TrainerControl) -> bool:
        """Whether a run that went on from here would begin another epoch.

        A callback that stops the training often stops the epoch too, and does not mean to end it.
        """
        is_interrupted = control.should_training_stop and state.global_step < state.max_steps
        return self._is_between_epochs or (control.should_epoch_stop and not is_interrupted)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._is_between_epochs = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # Later callbacks may now stop the training, which no longer interrupts an epoch.
        self._is_between_epochs = self.is_epoch_over(state, control)

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        args.ignore_data_skip, state.num_train_epochs = self._ignore_data_skip, self._epochs

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if has_length(micro_batches := self.micro_batches):
            state.epoch = state.global_step * args.gradient_accumulation_steps / len(micro_batches)
        else:
            state.epoch = state.global_step / state.max_steps

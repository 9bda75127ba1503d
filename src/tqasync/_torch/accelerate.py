"""Refuses an iteration of which Accelerate would hand only a part to the ranks.

Accelerate tells a dataset nothing, and users put adapters of their own between the two. So its
wrappers are looked for among the callers, once for each iteration.
"""

import inspect
import logging
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tqasync.errors import ConfigError
from tqasync.rank import Rank

logger = logging.getLogger("tqasync.client.reading.consumer")

_MODULE = "accelerate.data_loader"
_TRAINER_MODULE = "transformers.trainer"
_WAY_OUT = (
    "Give it to tqasync.integrations.transformers.StreamingTrainer in place of Trainer. In a loop "
    "of your own, iterate a tqasync.StreamingDataLoader with no torch DataLoader around it"
)


def check_callers(dataset: object, rank: Rank | None) -> None:
    """Raise if the caller is a loader of Accelerate's that would lose rows, or cannot use them.

    Without a `dp_size` the rows are divided only among processes that share a task, which is not
    known here. So sharding those again gets a warning.
    """
    if (module := sys.modules.get(_MODULE)) is None:
        return
    dp_size = rank.dp_size if rank else None
    is_split = dp_size is not None and dp_size > 1
    for caller in _accelerate_callers():
        is_dispatching = isinstance(caller, module.DataLoaderDispatcher)
        if is_dispatching and is_split and caller.state.num_processes > 1:
            raise ConfigError(
                f"Accelerate would read {dataset!r} on rank 0 only (dispatch_batches), and "
                f"leave the other ranks' rows unread. {_WAY_OUT}"
            )
        is_sharding = isinstance(caller, module.IterableDatasetShard) and caller.num_processes > 1
        if is_sharding and is_split:
            raise ConfigError(
                f"Accelerate would shard {dataset!r} a second time, and discard all but 1 in "
                f"{caller.num_processes} of its rows. {_WAY_OUT}"
            )
        if is_sharding and dp_size is None:
            logger.warning(
                "Accelerate keeps only 1 in %d of the rows that this process gets from %r, so the "
                "others are lost if the processes share that task. %s. If each process has a task "
                "or a queue of its own, pass rank=Rank(0, 1) to end this warning",
                *(caller.num_processes, dataset, _WAY_OUT),
            )
        if getattr(caller, "dataset", None) is dataset and _has_transformers_collator(caller):
            raise ConfigError(
                f"Trainer's collator takes rows, but {dataset!r} yields (batch, meta). {_WAY_OUT}"
            )


def batches_to_skip() -> int:
    """How many first batches the caller discards, if it is a loader that resumes by counting."""
    callers = _accelerate_callers() if _MODULE in sys.modules else ()
    return max((getattr(caller, "skip_batches", 0) for caller in callers), default=0)


def check_skipping(dataset: object, batches: int, step: int) -> None:
    """Raise if Accelerate would skip again what an iteration that starts at `step` has passed.

    Trainer skips only to resume. A user's own loop may skip fewer batches than steps on purpose, as
    after a loss spike, and that gets a warning.
    """
    if step and (step <= batches or any(_frames_in(_TRAINER_MODULE))):
        raise ConfigError(
            f"Accelerate would resume by skipping batches of {dataset!r}, which already continues "
            f"at step {step}, and so discard rows that were never trained on. {_WAY_OUT}"
        )
    if step:
        logger.warning(
            "%r continues at step %d by itself, and Accelerate then discards new rows, with "
            "skip_batches=%d: if that is meant as a resume, leave out skip_first_batches",
            *(dataset, step, batches),
        )


def _has_transformers_collator(loader: Any) -> bool:
    collator = getattr(loader, "collate_fn", None)
    wrapped = getattr(collator, "data_collator", collator)  # by `remove_unused_columns`
    modules = (str(getattr(each, "__module__", "")) for each in (collator, wrapped))
    return all(module.startswith("transformers.") for module in modules)


def _accelerate_callers() -> Iterator[Any]:
    """The `self` of each call on the stack that is in Accelerate's module of loaders."""
    return (frame.f_locals.get("self") for frame in _frames_in(_MODULE))


def _frames_in(module: str) -> Iterator[FrameType]:
    """The calls on the stack that are in a module."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == module:
            yield frame

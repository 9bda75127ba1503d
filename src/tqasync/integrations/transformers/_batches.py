"""`MicroBatches`: what a `StreamingTrainer` iterates in place of a `DataLoader`."""

import logging
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice, starmap
from typing import Any

from tqasync import BatchMeta, Shard, StreamingDataLoader
from tqasync.integrations.transformers._rows import Row, to_rows

logger = logging.getLogger("tqasync.integrations.transformers")

Collate = Callable[[list[Row]], tuple[Mapping[str, Any], int]]
"""Makes a model's inputs of rows, and counts the rows that are in them."""


class MicroBatch(dict[str, Any]):
    """A model's inputs, with what the trainer needs to know of them."""

    rows = 0
    """How many rows it trains on. With none, it only keeps this rank in step with the others."""

    last_in_step = False

    weight: float | None = None
    """What its loss is multiplied by. With None it is not run at all."""


class MicroBatches:
    """Collates a loader's batches. Each iteration is a shard's next epoch, or a stream's rest."""

    def __init__(self, loader: StreamingDataLoader, collate: Collate) -> None:
        self.loader, self._collate = loader, collate
        self.has_epochs = isinstance(loader.dataset, Shard)
        self._epoch: int | None = None  # of the next iteration
        self._loaded: dict[str, Any] | None = None  # until a batch has been yielded
        self._stream: Iterator[tuple[Any, BatchMeta]] | None = None
        self.rows = self.dropped_rows = 0  # of this rank, in all epochs

    def __len__(self) -> int:
        """The micro-batches of an epoch, with a short last step counted as a whole one."""
        arguments = self.loader.dataset.arguments
        share, micro_batch = arguments["batch_size"], arguments["micro_batch_size"]
        in_step = share // (micro_batch or share)
        return int(-(-len(self.loader) // in_step) * in_step)

    def state_dict(self) -> dict[str, Any]:
        """The loader's state, without a first batch that a resume has only looked at."""
        return self._loaded or self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._epoch, self._loaded = state["epoch"], dict(state)

    def set_epoch(self, epoch: int) -> None:
        """Start at this epoch, unless a state has told it: Trainer's count needs a length."""
        if self._epoch is None:
            self._epoch = epoch

    def end_epoch(self) -> dict[str, Any]:
        """Give up the rest of a shard's epoch, and return the state at the start of the next."""
        self.loader.set_epoch(self._epoch or 0)
        return self.loader.state_dict()

    def __iter__(self) -> Iterator[MicroBatch]:
        if self.has_epochs:
            return starmap(self._micro_batch, self._next_epoch())
        # A new iteration would give back the last step, if a callback has ended an epoch early.
        self._stream = self._stream or iter(self.loader)
        return starmap(self._micro_batch, self._stream)

    def _next_epoch(self) -> Iterator[tuple[Any, BatchMeta]]:
        epoch = self._epoch or 0
        self.loader.set_epoch(epoch)
        self._epoch, batches = epoch + 1, iter(self.loader)
        if not self._loaded or epoch != self._loaded["epoch"]:
            return batches
        # A state from an epoch's last step leaves none of it, and Trainer stops at an empty one.
        first = list(islice(batches, 1))
        return chain(first, batches) if first else self._next_epoch()

    def _micro_batch(self, batch: Any, meta: BatchMeta) -> MicroBatch:
        self._loaded, rows = None, to_rows(batch)
        own = [row for row, is_padding in zip(rows, meta.padding, strict=True) if not is_padding]
        inputs, count = self._collate(own or rows)
        micro_batch = MicroBatch(inputs)
        micro_batch.rows, micro_batch.last_in_step = count if own else 0, meta.last_in_step
        earlier = self.dropped_rows
        self.rows += len(own)
        self.dropped_rows += len(own) - micro_batch.rows
        if self.dropped_rows and not earlier:
            self.warn_of_dropped_rows()
        return micro_batch

    def warn_of_dropped_rows(self) -> None:
        logger.warning(
            "SFTTrainer has dropped %d of this rank's %d rows of %r so far, for having no label "
            "within max_length",
            *(self.dropped_rows, self.rows, self.loader.dataset),
        )

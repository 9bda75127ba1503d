"""`Shard`: one rank's part of a managed dataset, and the passes that the rank makes over it."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
from msgspec import structs

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._client.context import ClientContext, connector
from tqasync._client.streaming.options import RecordTarget, StreamOptions
from tqasync._client.streaming.position import PositionTracker, StreamState, seek
from tqasync._client.streaming.stream import Stream
from tqasync._feeds.length import batches_per_pass
from tqasync._feeds.ray_batches import FORMATS, Dtypes, Reiterable, to_rows, to_tensors
from tqasync._ray_compat import collate_format, train_device
from tqasync._schema import field_key
from tqasync._torch.loader import Epochs, IterationStart, StreamingDataset
from tqasync.errors import ConfigError
from tqasync.rank import Rank

logger = logging.getLogger("tqasync.feeds.pool")

_OTHER_STEPS = " (iter_batches)"
"""Ends the task's name in a state whose steps are not the shard's own, but `iter_batches`'s."""


class ShardId(NamedTuple):
    """How the controller knows a shard."""

    catalog: str
    manager: str
    dataset: str
    rank: Rank
    split: bool


class Shard(StreamingDataset):
    """One rank's part of a managed dataset. Get one from `DatasetManager.get_dataset_shard`.

    Each iteration is a pass: over the epoch that is set, or else the rank's next. It works with
    `async for`, `for` and `StreamingDataLoader`, and in any process to which it is pickled, while
    its manager is open. Cancelling an `async for` leaves behind what it does for a `Stream`.
    """

    _rows: int | str = "it was pickled by a release whose shards had none"
    """The rows of a pass, or why they are not known."""

    in_source_order = False
    """Whether a pass's ids follow the source's order: it is neither shuffled nor unordered."""

    def __init__(
        self,
        origin: ShardId,
        address: str,
        arguments: dict[str, Any],
        rows: int | str,
        in_source_order: bool,
    ) -> None:
        self._origin, self._rows, self.in_source_order = origin, rows, in_source_order
        self._epoch: int | None = arguments.get("epoch")
        self._all_fields = arguments.get("fields") is None
        if self._all_fields:  # until a pass tells them, those that other arguments name must do
            pad, balance = arguments.get("pad"), arguments.get("balance")
            named = [*(pad if isinstance(pad, dict) else ()), *([balance] if balance else ())]
            arguments = arguments | {"fields": named}
        if (record := arguments.get("record")) is not None:  # unsplit, each stream is rank 0 of 1
            arguments = arguments | {"record": RecordTarget.of(record, origin.rank)}
        rank = origin.rank if origin.split else replace(origin.rank, dp_rank=0, dp_size=1)
        super().__init__(address, origin.dataset, rank=rank, **arguments)
        self._passes = _Passes(self)

    def __repr__(self) -> str:
        origin = self._origin
        return f"<Shard of dataset {origin.dataset!r} for dp_rank {origin.rank.dp_rank}>"

    def __len__(self) -> int:
        """The batches that this rank gets in a whole pass, wherever a loaded state starts.

        Raises:
            TypeError: They cannot be known. The message says why.
        """
        batches = batches_per_pass(self._rows, self._options)
        if isinstance(batches, str):
            raise TypeError(f"{self!r} has no len(): {batches}")
        return batches

    def __bool__(self) -> bool:
        return True

    def __aiter__(self) -> Stream:
        start = self._passes.begin()
        if start is None:
            return _EmptyStream(connector(self._settings), self._options)
        return Stream(connector(self._settings), self._options, None, start.locate, start.tracker)

    def set_epoch(self, epoch: int) -> None:
        """Make every iteration from now on a pass over this epoch, which seeds the shuffle.

        Ranks with the same epoch share a pass, whether or not some have looked at a batch before.
        After a load, the epochs before the state's are empty.

        Raises:
            ConfigError: `epoch` is not an integer of at least 0.
        """
        self._epoch = checks.integer("epoch", epoch, least=0)
        self._passes.forget_preview()

    def state_dict(self) -> dict[str, Any]:
        """As `Stream.state_dict`, for the latest pass. After its end, the start of the next.

        Raises:
            ConfigError: `iter_rows` has yielded only some rows of a batch.
        """
        return self._passes.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved one. Later passes count on from there.

        With `set_epoch`, earlier epochs are empty, and the saved one starts at the saved position,
        until that has been iterated to its end, or a later one beyond its first step.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            ConfigError: The state is damaged, or does not fit this shard.
        """
        self._passes.load(self._passes.read(state_dict))

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: Literal["default", "numpy", "pandas", "pyarrow"] | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
    ) -> Iterable[Any]:
        """Return an iterable of batches without their metas, as Ray Data's `iter_batches` does.

        Each iteration is a pass, and all ranks get equally many batches. A rank that the last step
        has no row for gets one repeated row, unless `drop_last` is set.

        Args:
            prefetch_batches: How many batches are fetched ahead.
            batch_size: The rows of each batch. None stands for the shard's own `batch_size`.
            batch_format: By default, a dict of NumPy arrays.
            drop_last: Leave out a last step that is not full.
            local_shuffle_buffer_size: Shuffles the rows in windows of so many for each rank.
            local_shuffle_seed: Seeds that shuffle, with the epoch. All ranks must give the same.

        Raises:
            ConfigError: An argument is wrong. Iterating raises the shard's errors.
        """
        convert = FORMATS[checks.one_of("batch_format", batch_format, tuple(FORMATS))]
        options = self._batch_options(
            prefetch_batches, batch_size, drop_last, local_shuffle_buffer_size, local_shuffle_seed
        )
        return self._batches(options, convert)

    def iter_torch_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        dtypes: Dtypes = None,
        device: torch.device | str | int | None = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        pin_memory: bool = False,
    ) -> Iterable[Any]:
        """Return an iterable of dicts of tensors, as Ray Data's `iter_torch_batches` does.

        The arguments that are not listed here are those of `iter_batches`.

        Args:
            dtypes: One for all tensors, or a dict of them by field.
            device: "auto" is the shard's own, or else that of the Ray Train worker, or the CPU.
            collate_fn: Makes each batch from a dict of NumPy arrays, or from the format that its
                Ray base class names. The tensors that it returns are moved to `device`.
            pin_memory: As for a stream.

        Raises:
            ConfigError: An argument is wrong. Iterating raises the shard's errors.
            SchemaError: While iterating, if rows differ in length and there is no `collate_fn`.
        """
        checks.instance("collate_fn", collate_fn, Callable | None, "a function")
        for dtype in dtypes.values() if isinstance(dtypes, Mapping) else [dtypes]:
            checks.instance("dtypes", dtype, torch.dtype | None, "a torch dtype, or a dict of them")
        if collate_fn is not None and dtypes is not None:
            raise ConfigError("collate_fn decides the dtypes: convert the tensors there")
        if device == "auto":
            device = train_device() if self._options.device is None else self._options.device
        options = self._batch_options(
            prefetch_batches, batch_size, drop_last, local_shuffle_buffer_size, local_shuffle_seed
        )
        options = replace(options, device=device, pin_memory=pin_memory or self._options.pin_memory)
        convert = FORMATS[collate_format(collate_fn)]

        def collate(batch: Any) -> Any:
            return to_tensors(batch, dtypes) if collate_fn is None else collate_fn(convert(batch))

        return self._batches(options, collate)

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        """Return an iterable of a dict for each row, as Ray Data's `iter_rows` does.

        Each iteration is a pass. No row is repeated, so one rank may get a row more than another.
        """
        options = self._batch_options(self._options.prefetch, None, False, None, None)

        def iterate() -> Iterator[dict[str, Any]]:
            for item in self._iterate(options):
                self._passes.is_within_batch = True  # at once, since Ctrl-C may come
                rows = to_rows(*item)
                self._passes.is_within_batch = bool(rows)
                for count, row in enumerate(rows, 1):
                    self._passes.is_within_batch = count < len(rows)
                    yield row

        return Reiterable(iterate, "the ranks' rows may differ in number")

    def _batches(self, options: StreamOptions, convert: Callable[[Any], Any]) -> Iterable[Any]:
        return Reiterable(
            lambda: (batch for batch, _ in self._iterate(options, convert)),
            batches_per_pass(self._rows, options),
        )

    def _batch_options(
        self, prefetch: int, size: int | None, drop_last: bool, buffer: int | None, seed: int | None
    ) -> StreamOptions:
        """The options that give whole steps on the CPU, with no padding but in an empty share."""
        own = self._options
        options = replace(
            own,
            batch_size=own.batch_size if size is None else size,
            prefetch=checks.integer("prefetch_batches", prefetch, least=0),
            tail="drop" if drop_last or own.tail == "drop" else "keep",
            micro_batch_size=None,
            mini_batches=1,
            max_tokens=None,
            ack="auto",
            max_unacked=None,
            device=None,
            pin_memory=False,
        )
        if buffer is None:
            return options
        rows = max(checks.integer("local_shuffle_buffer_size", buffer), options.config.batch_size)
        seed = checks.integer_or_none("local_shuffle_seed", seed, least=0)
        shuffle = {"seed": seed or 0, "window": rows * options.config.shares}
        return replace(options, sampler="shuffle", sampler_options=shuffle)

    def _epochs(self) -> Epochs:
        return self._passes


class _EmptyStream(Stream):
    """An iteration over an epoch that a loaded state is past. It joins no pass."""

    async def __aenter__(self) -> Self:
        return self

    async def _prepare(self) -> bool:
        return False


class _Passes(Epochs):
    """A shard's epochs. A loaded state waits here until the ranks have got past it."""

    # These defaults also serve shards that were pickled without the attributes.
    _dataset: Shard
    _options: StreamOptions | None = None  # of the latest pass
    _loaded_options: StreamOptions | None = None  # with which the loaded state was saved
    _set: int | None = None  # what `set_epoch` had been given when the tracker was made
    _loaded: tuple[int, wire.Watermark] | None = None  # the epoch and position of a state
    _saved_at = (0, 0)  # the epoch and steps of that state, which outlast its use
    _preview: wire.Watermark | None = None  # where the latest pass stood at `set_epoch`
    _start = wire.Watermark()  # of the latest pass's epoch
    _skipped: tuple[int, int] = (-1, 0)  # the epoch that was last empty, and how often in turn
    is_within_batch = False
    """Whether `iter_rows` has rows left of the latest pass's latest batch."""

    @property
    def has_unused_state(self) -> bool:
        """Whether a state was loaded, and no pass has resumed from it."""
        return self._tracker.loaded

    def state_dict(self) -> dict[str, Any]:
        (epoch, mark), own = self._position(), self._dataset._options
        if self.is_within_batch and (epoch, mark) == (self._epoch, self._tracker.mark):
            raise ConfigError(
                f"{self._dataset!r} saves its position in whole batches, and iter_rows is within "
                "one, whose other rows a resume would skip: use iter_batches, or give the shard "
                "batch_size=1"
            )
        options = self._loaded_options if (epoch, mark) == self._unread_state() else self._options
        state = StreamState.of(options if options and mark.steps else own, epoch, mark)
        if state != StreamState.of(own, epoch, mark):
            state = structs.replace(state, task=own.task + _OTHER_STEPS)
        return state.as_dict()

    def read(self, state_dict: Mapping[str, Any]) -> StreamState:
        state = StreamState.read(state_dict, self._dataset)
        options = replace(self._options_of(state), epoch=state.epoch)
        task = state.task.removesuffix(_OTHER_STEPS)
        structs.replace(state, task=task).check(options, self._dataset)
        return state

    def _options_of(self, state: StreamState) -> StreamOptions:
        """The shard's options, with the step size and sampler of a state that has its own."""
        own = self._dataset._options
        if not state.task.endswith(_OTHER_STEPS):
            return own
        sampler, _, options = state.sampler.partition("\n")[0].partition(" ")
        try:
            sampler_options = json.loads(options)
        except ValueError:
            return own  # which the state does not fit
        size = max(state.step_size // own.config.shares, 1)
        whole_steps = self._dataset._batch_options(own.prefetch, size, False, None, None)
        return replace(whole_steps, sampler=sampler, sampler_options=sampler_options)

    def load(self, state: StreamState) -> None:
        self._loaded_options = self._options_of(state)
        if self._dataset._epoch is not None:
            self._dataset.set_epoch(state.epoch)
        self._set, self._preview = self._dataset._epoch, None
        self._loaded, self.is_within_batch = (state.epoch, state.mark), False
        self._saved_at = state.epoch, state.step
        super().load(state)

    def forget_preview(self) -> None:
        """Leave a preview out of the state, unless its iteration goes on after all."""
        self._preview = self._tracker.mark

    def begin(self) -> IterationStart | None:
        self._review_finished_state()
        chosen, loaded = self._dataset._epoch, self._unread_state()
        if chosen is not None and loaded and chosen < loaded[0]:
            self._note_skip(chosen, loaded[0])
            return None
        if chosen is not None and self._set is None and not loaded and (chosen, 0) < self._saved_at:
            logger.warning(
                "%r gives epoch %d from its start, since passes before the first `set_epoch` have "
                "used up its state of epoch %d: if they were only looks, load the state after them",
                self._dataset,
                chosen,
                self._saved_at[0],
            )
        tracker = PositionTracker(self._dataset._options.ack_lag)
        return IterationStart(tracker, partial(self._locate, tracker))

    def _review_finished_state(self) -> None:
        """Tell a look from a pass, where it reached the end of the loaded epoch within a step.

        A loop that then starts at an earlier epoch is still resuming. One that stays on the loaded
        epoch may be too, or may be repeating that epoch.
        """
        chosen, tracker = self._dataset._epoch, self._tracker
        if chosen is None or self._set is None or not (self._loaded and tracker.ended):
            return
        epoch, mark = self._loaded
        if self._epoch != epoch or tracker.mark.steps > mark.steps + 1 or not mark.steps:
            return
        if chosen < epoch:
            self._tracker = PositionTracker(self._dataset._options.ack_lag, mark, loaded=True)
        elif chosen == epoch:
            logger.warning(
                "%r gives epoch %d again from its start, since an iteration has reached the end of "
                "its loaded state's epoch: if that was only a look, load the state after it",
                self._dataset,
                epoch,
            )

    def _note_skip(self, epoch: int, loaded_epoch: int) -> None:
        """Warn if one epoch is empty more often than a resuming loop and a look explain."""
        last, count = self._skipped
        self._skipped = epoch, count + 1 if epoch == last else 1
        if self._skipped[1] == 3:
            logger.warning(
                "%r keeps giving no rows for epoch %d, since its loaded state is at epoch %d: "
                "load no state into a shard that repeats one epoch, as for validation",
                self._dataset,
                epoch,
                loaded_epoch,
            )

    def _unread_state(self) -> tuple[int, wire.Watermark] | None:
        """The loaded epoch and position, while they are still to be iterated."""
        tracker = self._tracker
        if tracker.loaded:
            return self._epoch, tracker.start
        return None if self._dataset._epoch is None or self._is_past_loaded() else self._loaded

    def _is_past_loaded(self) -> bool:
        """Whether the latest pass has gone past the loaded state, by more than any look does."""
        tracker, is_later = self._tracker, self._loaded and self._epoch > self._loaded[0]
        if self._set is None:
            return tracker.ended and bool(is_later)
        return tracker.is_past_first_step if is_later else tracker.ended

    async def _locate(
        self, tracker: PositionTracker, client: ClientContext, options: StreamOptions
    ) -> StreamOptions:
        """Begin a pass, and seek to the loaded position if there is one.

        This rank is in the pass until the client closes.
        """
        shard, loaded = self._dataset, self._unread_state()
        epoch_start = self._epoch_start()
        epoch, mark = loaded or (None, epoch_start)
        resumes = loaded is not None and shard._epoch in (None, epoch)
        asked = options
        if resumes and mark.steps:
            saved = StreamState.of(self._loaded_options or shard._options, options.epoch, mark)
            saved.check(options, shard)
        catalog, manager, dataset, rank, _ = shard._origin
        assert rank.dp_size is not None
        assert rank.replicas is not None
        wanted, timeout = epoch if resumes else shard._epoch, options.timeout
        begun = await client.connection.request(
            timeout,
            wire.BeginPass,
            catalog,
            manager,
            dataset,
            options.task,
            (rank.dp_rank, rank.replica),
            rank.dp_size,
            rank.replicas,
            wanted,
            timeout,
            resumes,
            shard._all_fields,
            mark.steps if resumes else 0,
            mark if resumes else epoch_start,
            shard._epoch is not None,
        )
        known = shard._all_fields and begun.fields
        fields = list(map(field_key, begun.fields)) if known else options.fields
        options = replace(options, partition=begun.partition, fields=fields, epoch=begun.epoch)
        if known and (name := options.config.balance_tag):
            raise ConfigError(
                f"balance={name!r} is no field of {shard!r}: to balance by a tag, give `fields`"
            )
        if resumes:
            await seek(client.connection, options, mark)
            tracker.start, tracker.loaded = mark, True
        else:
            tracker.start = epoch_start
        self._loaded = loaded or (None if self._is_past_loaded() else self._loaded)
        self._epoch, self._tracker, self._set = options.epoch, tracker, self._dataset._epoch
        self._options, self._preview, self._start = asked, None, epoch_start
        self.is_within_batch = False
        return options

    def _position(self) -> tuple[int, wire.Watermark]:
        chosen, tracker = self._dataset._epoch, self._tracker
        is_look = self._set is None or not tracker.is_past_first_step
        is_preview = is_look and self._preview == tracker.mark
        is_unused = tracker.loaded or is_preview or chosen not in (None, self._set, self._epoch)
        if is_unused and (loaded := self._unread_state()) and (chosen or 0) <= loaded[0]:
            return loaded
        if chosen is not None and is_unused:
            return chosen, self._epoch_start()
        if tracker.ended:
            return self._epoch + 1, self._epoch_start()
        return self._epoch, tracker.mark

    def _epoch_start(self) -> wire.Watermark:
        """The start of another epoch. A preview tells nothing of it, since other ranks had none."""
        tracker = self._tracker
        if not (tracker.loaded or tracker.is_past_first_step):
            return self._start
        start, mark, earlier = tracker.next_epoch, tracker.mark, self._start.feed
        if start.feed is None or mark.feed is None:
            return start
        reference = start.feed.reference
        if tracker.ended and mark.checksum and not (mark.feed.legacy or mark.feed.reweights):
            reference = wire.ReferenceBatch(self._epoch, mark.batch, mark.checksum)
        elif earlier and earlier.arguments == start.feed.arguments and not tracker.loaded:
            reference = earlier.reference  # ranks may break off a pass at different steps
        return structs.replace(start, feed=structs.replace(start.feed, reference=reference))

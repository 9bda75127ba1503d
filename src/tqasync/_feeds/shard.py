"""`Shard`: one rank's part of a managed dataset, and the passes that the rank makes over it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._client.context import ClientContext, connector
from tqasync._client.streaming.options import StreamOptions
from tqasync._client.streaming.position import PositionTracker, StreamState, seek
from tqasync._client.streaming.stream import Stream
from tqasync._schema import field_key
from tqasync._torch.loader import Epochs, IterationStart, StreamingDataset
from tqasync.rank import Rank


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

    def __init__(self, origin: ShardId, address: str, arguments: dict[str, Any]) -> None:
        self._origin = origin
        self._epoch: int | None = arguments.get("epoch")
        self._all_fields = arguments.get("fields") is None
        if self._all_fields:  # until a pass tells them, those that other arguments name must do
            pad, balance = arguments.get("pad"), arguments.get("balance")
            named = [*(pad if isinstance(pad, dict) else ()), *([balance] if balance else ())]
            arguments = arguments | {"fields": named}
        rank = origin.rank if origin.split else replace(origin.rank, dp_rank=0, dp_size=1)
        super().__init__(address, origin.dataset, rank=rank, **arguments)
        self._passes = _Passes(self)

    def __repr__(self) -> str:
        origin = self._origin
        return f"<Shard of dataset {origin.dataset!r} for dp_rank {origin.rank.dp_rank}>"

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
        """As `Stream.state_dict`, for the latest pass. After its end, the start of the next."""
        return self._passes.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved one. Later passes count on from there.

        With `set_epoch`, earlier epochs are empty until the saved one has been iterated.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            ConfigError: The state is damaged, or does not fit this shard.
        """
        self._passes.load(self._passes.read(state_dict))

    def _epochs(self) -> Epochs:
        return self._passes


class _EmptyStream(Stream):
    """An iteration over an epoch that a loaded state is past. It joins no pass."""

    async def __aenter__(self) -> Self:
        return self

    async def _prepare(self) -> bool:
        return False


class _Passes(Epochs):
    """A shard's epochs. A loaded state waits here until a pass has gone beyond its first step."""

    # These defaults also serve shards that were pickled without the attributes.
    _dataset: Shard
    _set: int | None = None  # what `set_epoch` had been given when the tracker was made
    _loaded: tuple[int, wire.Watermark] | None = None  # as of the latest pass's beginning
    _preview: wire.Watermark | None = None  # where the latest pass stood at `set_epoch`
    _start = wire.Watermark()  # of the latest pass's epoch

    def load(self, state: StreamState) -> None:
        if self._dataset._epoch is not None:
            self._dataset.set_epoch(state.epoch)
        self._set, self._preview = self._dataset._epoch, None
        super().load(state)

    def forget_preview(self) -> None:
        """Leave a preview out of the state, unless its iteration goes on after all."""
        self._preview = self._tracker.mark

    def begin(self) -> IterationStart | None:
        chosen, loaded = self._dataset._epoch, self._unread_state()
        if chosen is not None and loaded and chosen < loaded[0]:
            return None
        tracker = PositionTracker(self._dataset._options.ack_lag)
        return IterationStart(tracker, partial(self._locate, tracker))

    def _unread_state(self) -> tuple[int, wire.Watermark] | None:
        """The loaded epoch and position, while they are still to be iterated."""
        tracker = self._tracker
        if tracker.loaded:
            return self._epoch, tracker.start
        is_read = self._dataset._epoch is None or tracker.is_past_first_step
        return None if is_read else self._loaded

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
        )
        known = shard._all_fields and begun.fields
        fields = list(map(field_key, begun.fields)) if known else options.fields
        options = replace(options, partition=begun.partition, fields=fields, epoch=begun.epoch)
        if resumes:
            await seek(client.connection, options, mark)
            tracker.start, tracker.loaded = mark, True
        else:
            tracker.start = epoch_start
        self._epoch, self._tracker, self._set = options.epoch, tracker, self._dataset._epoch
        self._loaded, self._preview, self._start = loaded, None, epoch_start
        return options

    def _position(self) -> tuple[int, wire.Watermark]:
        chosen, tracker = self._dataset._epoch, self._tracker
        is_preview = self._preview == tracker.mark and not tracker.is_past_first_step
        is_unused = tracker.loaded or is_preview
        if is_unused and (loaded := self._unread_state()) and (chosen or 0) <= loaded[0]:
            return loaded
        if chosen is not None and (is_unused or chosen not in (self._set, self._epoch)):
            return chosen, self._epoch_start()
        if tracker.ended:
            return self._epoch + 1, self._epoch_start()
        return self._epoch, tracker.mark

    def _epoch_start(self) -> wire.Watermark:
        """The start of another epoch. A preview tells nothing of it, since other ranks had none."""
        tracker = self._tracker
        return tracker.next_epoch if tracker.loaded or tracker.is_past_first_step else self._start

"""`Shard`: one rank's part of a managed dataset, and the passes that the rank makes over it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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

    Each iteration is the rank's next pass. It works with `async for`, `for` and
    `StreamingDataLoader`, and in any process to which it is pickled, for as long as its manager is
    open. Cancelling an `async for` leaves behind what it does for a `Stream`.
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
        return Stream(connector(self._settings), self._options, None, start.locate, start.tracker)

    def set_epoch(self, epoch: int) -> None:
        """Shuffle the passes from now on as this epoch, and not as their own number.

        Raises:
            ConfigError: `epoch` is not an integer of at least 0.
        """
        self._epoch = checks.integer("epoch", epoch, least=0)

    def state_dict(self) -> dict[str, Any]:
        """As `Stream.state_dict`, for the latest pass. After its end, the start of the next."""
        return self._passes.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved one. Later passes count on from there.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            ConfigError: The state is damaged, or does not fit this shard.
        """
        self._passes.load(self._passes.read(state_dict))

    def _epochs(self) -> Epochs:
        return self._passes


class _Passes(Epochs):
    """A shard's epochs. A loaded state waits here until a pass begins, which it then moves."""

    _dataset: Shard
    _set: int | None = None  # what `set_epoch` had been given when the tracker was made

    def load(self, state: StreamState) -> None:
        if self._dataset._epoch is not None:
            self._dataset.set_epoch(state.epoch)
        self._set = self._dataset._epoch
        super().load(state)

    def begin(self) -> IterationStart:
        tracker = PositionTracker(self._dataset._options.ack_lag)
        return IterationStart(tracker, partial(self._locate, tracker))

    async def _locate(
        self, tracker: PositionTracker, client: ClientContext, options: StreamOptions
    ) -> StreamOptions:
        """Begin the next pass, and seek to the loaded position if there is one.

        This rank is in the pass until the client closes.
        """
        shard, (epoch, mark) = self._dataset, self._position()
        resumes = self._tracker.loaded and epoch == self._epoch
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
        )
        known = shard._all_fields and begun.fields
        fields = list(map(field_key, begun.fields)) if known else options.fields
        options = replace(options, partition=begun.partition, fields=fields, epoch=begun.epoch)
        if resumes:
            await seek(client.connection, options, mark)
            tracker.start, tracker.loaded = mark, True
        self._epoch, self._tracker, self._set = options.epoch, tracker, self._dataset._epoch
        return options

    def _position(self) -> tuple[int, wire.Watermark]:
        chosen = self._dataset._epoch
        if chosen is not None and chosen not in (self._set, self._epoch):
            return chosen, wire.Watermark()
        if self._tracker.ended:
            return self._epoch + 1, wire.Watermark()
        return self._epoch, self._tracker.mark

"""A loader's position across its iterations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tqasync._api.connect import connect
from tqasync._client.streaming.position import PositionTracker
from tqasync._client.streaming.saved_state import StreamState
from tqasync._client.streaming.stream import Locate
from tqasync._sync import queue as blocking
from tqasync._wire import Watermark

if TYPE_CHECKING:
    from tqasync._torch.loader import StreamingDataset


class IterationStart(NamedTuple):
    """What an iteration starts with."""

    tracker: PositionTracker | None = None
    locate: Locate | None = None
    queue: blocking.Queue | None = None


class Epochs(ABC):
    """Keeps a loader's epoch and saved position from one iteration to the next."""

    def __init__(self, dataset: "StreamingDataset") -> None:
        self._dataset = dataset
        self._epoch = 0
        self._tracker = PositionTracker(0)

    def set_epoch(self, epoch: int) -> None:
        """As the loader's, for a trainer that counts the epochs."""
        self._dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return StreamState.of(self._dataset._options, *self._position()).as_dict()

    def read(self, state_dict: Mapping[str, Any]) -> StreamState:
        """Parse a saved state, and check that it fits the dataset."""
        state = StreamState.read(state_dict, self._dataset)
        state.check(replace(self._dataset._options, epoch=state.epoch), self._dataset)
        return state

    def load(self, state: StreamState) -> None:
        self._epoch = state.epoch
        self._tracker = PositionTracker(self._dataset._options.ack_lag, state.mark, loaded=True)

    def close(self) -> None:  # noqa: B027 - most hold nothing
        """Close what `load` has left open for the next iteration."""

    @abstractmethod
    def begin(self) -> IterationStart | None:
        """Begin an iteration. None if a loaded state is already past this epoch."""

    @abstractmethod
    def _position(self) -> tuple[int, Watermark]: ...


class TaskEpochs(Epochs):
    """The epochs of one task. An iteration continues the epoch that is set."""

    def __init__(self, dataset: "StreamingDataset") -> None:
        super().__init__(dataset)
        self._set_by_trainer = False
        self._queue: blocking.Queue | None = None  # shows other ranks that this one is there

    def set_epoch(self, epoch: int) -> None:
        # Lightning, resuming after an epoch's last batch, takes its first iteration for the next
        # epoch. So from now on the end of an epoch is saved as the start of the next.
        self._set_by_trainer = True
        super().set_epoch(epoch)

    def load(self, state: StreamState) -> None:
        dataset = self._dataset
        self._queue = self._queue or blocking.Queue(connect(**dataset._settings).start)
        options = replace(dataset._options, epoch=state.epoch)
        blocking.Stream(self._queue, options).load_state_dict(state.as_dict())
        dataset.set_epoch(state.epoch)
        super().load(state)

    def close(self) -> None:
        if self._queue:
            self._queue.close()
            self._queue = None

    def begin(self) -> IterationStart | None:
        epoch, lag = self._dataset._options.epoch, self._dataset._options.ack_lag
        if self._is_past(epoch):
            return None
        last = self._tracker if epoch == self._epoch else PositionTracker(lag)
        self._epoch = epoch
        self._tracker = PositionTracker(lag, last.mark, loaded=last.loaded)
        queue, self._queue = self._queue, None
        return IterationStart(self._tracker, queue=queue)

    def _position(self) -> tuple[int, Watermark]:
        epoch = self._dataset._options.epoch
        if epoch != self._epoch and not self._is_past(epoch):
            return epoch, Watermark()
        if self._set_by_trainer and self._tracker.ended:
            return self._epoch + 1, Watermark()
        return self._epoch, self._tracker.mark

    def _is_past(self, epoch: int) -> bool:
        return self._tracker.loaded and epoch < self._epoch

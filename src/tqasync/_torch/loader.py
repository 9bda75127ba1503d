"""`StreamingDataset`, which describes a stream, and `StreamingDataLoader`, which runs it."""

import logging
import multiprocessing
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, Self, Unpack

import torch
from torch.utils.data import IterableDataset, get_worker_info

from tqasync import _checks as checks
from tqasync._client.context import connector
from tqasync._client.fetch.device import DeviceMover
from tqasync._client.streaming.blocking import BlockingStream, ClientThread
from tqasync._client.streaming.options import DatasetArguments, StreamOptions, lists_keywords
from tqasync._client.streaming.position import PositionTracker, StreamState
from tqasync._client.streaming.reweights import may_lack_reweights, with_latest_reweights
from tqasync._client.streaming.stream import Locate, Stream, split_arguments
from tqasync._net.address import Address
from tqasync._net.outages import known_controllers
from tqasync._settings import Settings, warn_of_controller_settings
from tqasync._torch import accelerate
from tqasync._torch.workers import LoaderWorkers, WorkerSetup, run_transform
from tqasync._wire import Watermark
from tqasync.errors import ConfigError, LeaseLost
from tqasync.meta import BatchMeta

logger = logging.getLogger("tqasync.client.reading.consumer")

Transform = Callable[[Any], Any]


class StreamingDataset(IterableDataset[tuple[Any, BatchMeta]]):
    """A PyTorch dataset that opens a stream for each pass. It can be pickled.

    Each iteration connects, and yields `(transform(batch), meta)`. One that is left early, by
    Ctrl-C too, gives back the step that it has not acked.

    Args:
        address: The controller's address. None stands for TQASYNC_ADDRESS.
        partition: The partition's name.
        transform: Runs on each micro-batch.
        **arguments: Those of `Queue.stream`, and the settings of `connect`.

    Raises:
        ConfigError: There is no address, or an argument is wrong. Iterating raises the errors of
            `connect` and of a stream, and this one in a worker of a torch `DataLoader`, or under
            a loader of Accelerate's that would lose rows.
    """

    _finished_epoch: int | None = None

    @lists_keywords
    def __init__(
        self,
        address: str | None,
        partition: str,
        *,
        transform: Transform | None = None,
        **arguments: Unpack[DatasetArguments],
    ) -> None:
        self._settings, self._options = split_arguments((address, partition), dict(arguments))
        self._transform = transform
        connector(self._settings)  # checks the address and the settings; nothing is dialled
        warn_of_controller_settings(self._settings)

    def __getstate__(self) -> dict[str, Any]:
        """The attributes, and what a copy needs to wait for a controller that it never reached."""
        address = self._settings.get("address")
        policy = known_controllers.get(Address.parse(address)) if isinstance(address, str) else None
        return self.__dict__ | {"_outage_policy": policy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if policy := self.__dict__.pop("_outage_policy", None):
            known_controllers.inherit(Address.parse(self._settings["address"]), policy)

    def __repr__(self) -> str:
        options = self._options
        return f"<StreamingDataset of task {options.task!r} in partition {options.partition!r}>"

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The arguments of `Queue.stream` that it has, with their defaults. They are read-only."""
        options = self._options
        return MappingProxyType(
            {each.name: getattr(options, each.name) for each in fields(options)}
        )

    def __iter__(self) -> Iterator[tuple[Any, BatchMeta]]:
        return self._iterate(self._options, self._transform)

    def _iterate(
        self, options: StreamOptions, transform: Transform | None = None
    ) -> Iterator[tuple[Any, BatchMeta]]:
        if get_worker_info() is not None:
            raise ConfigError(
                "a DataLoader's workers would ack batches that they have only prefetched: "
                "use tqasync.StreamingDataLoader(dataset, num_workers=...) instead"
            )
        start = self._epochs().begin()
        return iter(()) if start is None else _LoaderIterator(self, options, transform, None, start)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch over the rows."""
        self._options = replace(self._options, epoch=epoch)

    def _note_end(self, epoch: int, *, is_empty: bool) -> None:
        """Note that an iteration has reached its epoch's end, and warn of an empty repeat."""
        if is_empty and epoch == self._finished_epoch:
            logger.warning(
                "%r has read epoch %d to its end already, so this iteration is empty: call "
                "set_epoch(%d) to read the rows again",
                *(self, epoch, epoch + 1),
            )
        self._finished_epoch = None if is_empty else epoch

    def _epochs(self) -> "Epochs":
        return TaskEpochs(self)


class StreamingDataLoader:
    """Iterates a `StreamingDataset`, fetching and transforming in worker processes.

    Only this process leases and acks, so batches and their order do not depend on the workers.
    Leaving `with loader` without an exception acks the last step; an exception or Ctrl-C gives it
    back. It is not a torch `DataLoader`, which wrappers such as Accelerate would shard again.

    Args:
        dataset: A `StreamingDataset` or a `Shard`.
        num_workers: Processes that fetch and transform. With 0, this process does.
        prefetch_factor: Steps in flight for each worker.
        transform: Runs on each micro-batch. Give it here or to the dataset.
        pin_memory: As for a stream, and applied after `transform`.
        device: As for a stream, and applied after `transform`.
        persistent_workers: Keep the workers between iterations.
        multiprocessing_context: A start method's name, or a context.
        worker_init_fn: Called in each worker with its index.
        progress: Show a progress bar.

    Raises:
        ConfigError: An argument is wrong. Iterating raises the dataset's errors, and those of
            `transform`.
        Disconnected: While iterating, if a worker has died. Iterate again to resume.
    """

    def __init__(
        self,
        dataset: StreamingDataset,
        *,
        num_workers: int = 0,
        prefetch_factor: int | None = 2,
        transform: Transform | None = None,
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
        worker_init_fn: Callable[[int], None] | None = None,
        progress: bool = False,
    ) -> None:
        if not isinstance(dataset, StreamingDataset):
            raise ConfigError(f"expected a StreamingDataset, not a {type(dataset).__name__}")
        if transform and dataset._transform:
            raise ConfigError("give `transform` to the dataset or to the loader, not to both")
        self.dataset = dataset
        self.num_workers = checks.integer("num_workers", num_workers, least=0)
        steps_per_worker = checks.integer_or_none("prefetch_factor", prefetch_factor) or 2
        self._prefetch = self.num_workers * steps_per_worker
        transform = transform or dataset._transform
        self._setup = WorkerSetup(self.num_workers, dataset, transform, worker_init_fn)
        self._progress = progress
        self._pin_memory, self._device = pin_memory, DeviceMover.check(device)
        self._keepalive = _KeepAlive() if persistent_workers else None
        self._context = multiprocessing_context
        if isinstance(self._context, str | None):
            methods = (None, *multiprocessing.get_all_start_methods())
            checks.one_of("multiprocessing_context", self._context, methods)
        self._workers: LoaderWorkers | None = None
        self._entered = False
        self.sampler = dataset._epochs()
        """Where Lightning looks for `set_epoch`."""

        # After a bare `break` nothing may keep the iterator alive, or its rows would stay leased.
        self._current: Callable[[], _LoaderIterator | None] = lambda: None

    def __len__(self) -> int:
        """The batches of a whole pass over a shard.

        Raises:
            TypeError: They cannot be known. The message says why.
        """
        if not isinstance(self.dataset, Sized):
            raise TypeError(
                f"a loader of {self.dataset!r} has no len(), since a stream's rows may still be "
                "put: only a shard of a DatasetManager has one"
            )
        return len(self.dataset)

    def __bool__(self) -> bool:
        return True

    def __getitems__(self, indices: object) -> NoReturn:
        """Refuse a torch `DataLoader`, which takes the loader for a dataset of indexed rows."""
        raise ConfigError(
            f"the loader of {self.dataset!r} is no dataset for a torch DataLoader or a Trainer: "
            "iterate it, or give its dataset to tqasync.integrations.transformers.StreamingTrainer"
        )

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch over the rows."""
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """As `Stream.state_dict`, with the epoch."""
        return self.sampler.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Move the task to a saved position, where the next iteration resumes. It sets the epoch.

        An iteration that is under way ends, and gives back its step. One that has yet to be asked
        for a batch starts at the saved position.

        Args:
            state_dict: What `state_dict` returned, on any rank.

        Raises:
            ConfigError: The state is damaged, was saved with other arguments, or cannot be resumed
                exactly.
        """
        state = self.sampler.read(state_dict)
        if earlier := self._current():
            earlier.close()
            earlier.reopen = None if earlier.has_started else self.__iter__
        self.sampler.load(state)

    def __iter__(self) -> Iterator[tuple[Any, BatchMeta]]:
        if earlier := self._current():
            earlier.close()
        options = self.dataset._options
        start = self.sampler.begin()
        if start is None:
            return iter(())
        options = replace(
            options,
            prefetch=max(options.prefetch, self._prefetch),
            pin_memory=options.pin_memory or self._pin_memory,
            progress=options.progress or self._progress,
            device=options.device if self._device is None else self._device,
        )
        workers = self._start_workers()
        transform = None if workers else self._setup.transform
        current = _LoaderIterator(self.dataset, options, transform, workers, start, self._keepalive)
        self._current = (lambda: current) if self._entered else weakref.ref(current)
        if options.ack == "manual":
            current.at_end = self._retain
        return current

    def _retain(self, ended: "_LoaderIterator") -> None:
        """Keep an ended iteration alive, since manual acks may follow the loop."""
        ended.at_end = None
        self._current = lambda: ended

    def _start_workers(self) -> LoaderWorkers | None:
        """Return the workers for an iteration: the persistent ones if they live, or new ones."""
        if not self.num_workers:
            return None
        if self._workers and self._workers.alive:
            return self._workers
        if self._workers:
            self._workers.close()
        workers = LoaderWorkers(self._setup, self._context)
        if self._keepalive:
            self._workers = workers
            weakref.finalize(self._keepalive, workers.close)
        return workers

    def ack(self, meta: BatchMeta) -> None:
        """As `Queue.ack`, for a dataset with `ack="manual"`.

        Raises:
            LeaseLost: The loop was left, which gave its rows back.
        """
        self._stream().ack(meta)

    def release(self, meta: BatchMeta, *, error: str | BaseException | None = None) -> None:
        """As `Queue.release`. Like `ack`, it raises `LeaseLost` once the loop was left."""
        self._stream().release(meta, error=error)

    def _stream(self) -> BlockingStream:
        current = self._current()
        if current is None:
            raise LeaseLost("the loader's loop was left, which gave its rows back")
        return current.stream

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._entered = False
        try:
            if current := self._current():
                current.stream.__exit__(*exc_info)
        finally:
            self.close()

    def close(self) -> None:
        """Give back every row that is not acked, and stop the workers."""
        if current := self._current():
            current.close()
        if self._workers:
            self._workers.close()
        self.sampler.close()


class _KeepAlive:
    """Keeps persistent workers running while their loader, or an iterator, refers to it."""


class _LoaderIterator:
    """One iteration, on a connection of its own. Dropping it closes all that it opened."""

    def __init__(
        self,
        dataset: StreamingDataset,
        options: StreamOptions,
        transform: Transform | None,
        workers: LoaderWorkers | None,
        start: "IterationStart",
        keepalive: _KeepAlive | None = None,
    ) -> None:
        self._keepalive, self._dataset = keepalive, dataset
        # A shard begins a new pass by itself, and a loaded state may lie at an epoch's end.
        is_loaded = start.tracker and start.tracker.loaded
        is_whole = not (start.locate or is_loaded or options.max_steps)
        self._note_end = partial(dataset._note_end, options.epoch) if is_whole else None
        self._transform: Transform | None = None
        self._settles_late = options.ack == "manual" or options.ack_lag > 0
        self.at_end: Callable[[_LoaderIterator], None] | None = None
        self.has_started = False
        self.reopen: Callable[[], Iterator[tuple[Any, BatchMeta]]] | None = None
        """Begins the iteration that takes this one's place, after a load has closed it."""

        self._successor: Iterator[tuple[Any, BatchMeta]] = iter(())
        if transform:  # it runs on the caller's thread, and the move has to follow it
            mover = DeviceMover(options.device, options.pin_memory)
            self._transform = partial(_transform_and_move, transform, mover)
            options = replace(options, device=None, pin_memory=False)
        opened = ExitStack()
        self._finalizer = weakref.finalize(self, opened.close)
        self._own_workers = opened.enter_context(ExitStack())
        if workers and not keepalive:
            self._own_workers.callback(workers.close)
        owner = start.owner or ClientThread(connector(dataset._settings))
        opened.callback(owner.finalizer)
        fetch = workers.fetch if workers else None
        stream = Stream(owner.client, options, fetch, start.locate, start.tracker)
        self.stream = BlockingStream(owner, stream)
        opened.callback(stream._abandon)  # before the client's closing could ack for it

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, BatchMeta]:
        if is_first := not self.has_started:
            accelerate.check_callers(self._dataset, self._dataset._options.rank)
            self.has_started = True
            if skipped := accelerate.batches_to_skip():
                return self._first_to_skip(skipped)
        if not self._finalizer.alive:
            if self.reopen:
                self._successor = self.reopen()
            return self._successor.__next__()  # Ctrl-C could follow a call to the builtin
        try:
            return self.stream._next(self._transform)
        except StopIteration:
            if self._note_end:
                self._note_end(is_empty=is_first)
            if not self._settles_late:
                self.close()
            elif self.at_end:
                self.at_end(self)
            raise
        except BaseException:
            if self.stream._async._has_failed:  # the traceback may keep this object for long
                self._own_workers.close()
            raise

    def _first_to_skip(self, skipped: int) -> tuple[Any, BatchMeta]:
        """The first batch, for a caller that takes it for its epoch's first."""
        batch, meta = self.__next__()
        try:
            accelerate.check_skipping(self._dataset, skipped, meta.step or 0)
        except ConfigError:
            self.close()
            raise
        return batch, meta

    def close(self) -> None:
        self.reopen = None
        try:
            if self._finalizer.alive:
                self.stream.close()
        finally:
            self._finalizer()


def _transform_and_move(transform: Transform, mover: DeviceMover, batch: Any) -> Any:
    batch = run_transform(transform, batch)
    return mover.record_stream(mover.move(batch)) if mover.moves else batch


class IterationStart(NamedTuple):
    """What an iteration starts with."""

    tracker: PositionTracker | None = None
    locate: Locate | None = None
    owner: ClientThread | None = None


class Epochs(ABC):
    """Keeps a loader's epoch and saved position from one iteration to the next."""

    def __init__(self, dataset: StreamingDataset) -> None:
        self._dataset = dataset
        self._epoch = 0
        self._tracker = PositionTracker(0)

    def set_epoch(self, epoch: int) -> None:
        """As the loader's, for a trainer that counts the epochs."""
        self._dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        options, (epoch, mark) = self._dataset._options, self._position()
        if may_lack_reweights(mark):
            with suppress(ConfigError):  # the environment no longer has the address
                settings = Settings.load(**self._dataset._settings)
                address = settings.controller()
                mark = with_latest_reweights(mark, options.partition, address, settings)
        return StreamState.of(options, epoch, mark).as_dict()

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
    def _position(self) -> tuple[int, Watermark]:
        """Return the epoch, and the position in it, that a state would save now."""


class TaskEpochs(Epochs):
    """The epochs of one task. An iteration continues the epoch that is set."""

    _is_resuming = False  # whether `_epoch` is a loaded one

    def __init__(self, dataset: StreamingDataset) -> None:
        super().__init__(dataset)
        self._set_by_trainer = False
        self._owner: ClientThread | None = None  # shows other ranks that this one is there

    def set_epoch(self, epoch: int) -> None:
        # Lightning, resuming after an epoch's last batch, takes its first iteration for the next
        # epoch. So from now on the end of an epoch is saved as the start of the next.
        self._set_by_trainer = True
        super().set_epoch(epoch)

    def load(self, state: StreamState) -> None:
        dataset = self._dataset
        self._owner = owner = self._owner or ClientThread(connector(dataset._settings))
        options = replace(dataset._options, epoch=state.epoch)
        BlockingStream(owner, Stream(owner.client, options)).load_state_dict(state.as_dict())
        dataset.set_epoch(state.epoch)
        self._is_resuming = True
        super().load(state)

    def close(self) -> None:
        if self._owner:
            self._owner.close()
            self._owner = None

    def begin(self) -> IterationStart | None:
        epoch, lag = self._dataset._options.epoch, self._dataset._options.ack_lag
        if self._is_past(epoch):
            return None
        last = self._tracker if epoch == self._epoch else PositionTracker(lag)
        self._is_resuming = epoch == self._epoch and self._is_past(epoch - 1)
        self._epoch = epoch
        self._tracker = PositionTracker(lag, last.mark, loaded=last.loaded)
        owner, self._owner = self._owner, None
        return IterationStart(self._tracker, owner=owner)

    def _position(self) -> tuple[int, Watermark]:
        epoch = self._dataset._options.epoch
        if epoch != self._epoch and not self._is_past(epoch):
            return epoch, self._tracker.next_epoch
        if self._set_by_trainer and self._tracker.ended:
            return self._epoch + 1, self._tracker.next_epoch
        return self._epoch, self._tracker.mark

    def _is_past(self, epoch: int) -> bool:
        """Whether an epoch is before a loaded one, whose rest has yet to be iterated."""
        tracker = self._tracker
        is_read = tracker.ended and tracker.mark != tracker.start
        return self._is_resuming and not is_read and epoch < self._epoch

"""`Feed`: fills a partition from a source, and saves and loads its tasks' positions."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from types import TracebackType
from typing import Any, Self

import msgspec

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._async.portal import call_on_new_loop
from tqasync._async.tasks import shielded
from tqasync._client.connection import Connection
from tqasync._client.context import ClientContext
from tqasync._client.streaming.position import SavedState
from tqasync._feeds.jobs import BatchConfig, Job, ResolvedSource, Transform, exhausted_error
from tqasync._feeds.placements import (
    Collocated,
    Placement,
    ReservedResources,
    WorkerSlot,
    check_workers,
)
from tqasync._feeds.pool import WorkerPool
from tqasync._feeds.runtime import FeedRuntime, worker_slots_of
from tqasync._net.address import Address
from tqasync.errors import ConfigError


@dataclass(frozen=True)
class FeedOptions:
    """The checked arguments of `Queue.feed`."""

    partition: str
    source: Any
    _: KW_ONLY
    tasks: Iterable[str] | None = None
    batch_size: int = 64
    transform: Transform | None = None
    workers: Placement = Collocated()  # noqa: RUF009 - it is frozen
    epochs: int | None = 1
    shuffle: bool = False
    seed: int = 0
    ordered: bool = True
    key: str | None = None
    timeout: float | None = None
    max_restarts: int = 3

    def __post_init__(self) -> None:
        tasks = {checks.name("a task", task) for task in checks.list_of("tasks", self.tasks or ())}
        vars(self).update(
            partition=checks.name("partition", self.partition),
            tasks=sorted(tasks),
            epochs=checks.integer_or_none("epochs", self.epochs),
            key=None if self.key is None else checks.name("key", self.key),
        )
        check_workers(self.workers)
        BatchConfig.of(self)


class Feed:
    """Fills a partition while its `async with` block lasts. Get one from `Queue.feed`.

    Leaving the block stops the workers. If rows were still to come, consumers get those that are
    in, and then raise `ProducerFailed`.
    """

    def __init__(self, client: ClientContext, address: Address, options: FeedOptions) -> None:
        self._client = client
        self._address = address
        self._options = options
        self._runtime: FeedRuntime | None = None
        self._name: str | None = None
        self._loaded_name: str | None = None
        self.partition = options.partition
        self.rows = 0
        """How many rows of the source this caller's workers have put."""

        self.total: int | None = None
        """The rows of all epochs, once the block is entered, if the source has a length."""

    def __repr__(self) -> str:
        return f"<Feed of partition {self.partition!r}>"

    async def __aenter__(self) -> Self:
        if self._runtime:
            raise ConfigError(f"{self!r} was entered before: call `feed` again for another")
        options = self._options
        resolved = await ResolvedSource.of(options.source, BatchConfig.of(options))
        if options.epochs != 1 and not resolved.repeatable:
            raise exhausted_error(resolved.source)
        if resolved.rows is not None and options.epochs is not None:
            self.total = resolved.rows * options.epochs
        slots = await worker_slots_of(options.workers, ReservedResources())
        self._runtime = runtime = FeedRuntime(self._client, self._address)
        await runtime.start(lambda: self._open(runtime, resolved, slots))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop the workers. Rows that are in stay in the partition."""
        if self._runtime:
            await self._runtime.aclose()

    async def wait(self, timeout: float | None = None) -> None:
        """Return once every row is in, or raise `ProducerFailed`. Cancelling leaves the feed be."""
        if self._name is None:
            raise ConfigError(f"{self!r} has not started: enter it with `async with`")
        connection, limit = self._client.connection, checks.seconds("timeout", timeout)
        request = wire.WaitFeed(connection.new_id(), self.partition, self._name, limit)
        await connection.call(request, limit)

    def state_dict(self) -> dict[str, Any]:
        """The steps that each task of the partition has yielded, on all of its ranks.

        It blocks while it asks the controller. Call it between steps.
        """
        reply = _blocking_request(self._client, lambda id: wire.GetPositions(id, self.partition))
        assert isinstance(reply, wire.TaskPositions)
        return FeedState.of(self.partition, self._name or self._loaded_name, reply.tasks).as_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Move those tasks there, and resume with the first row that is still needed.

        It blocks too, and may be called before or after the block is entered.
        """
        state = FeedState.read(state_dict, self)
        positions = state.positions(self.partition, self)
        _blocking_request(self._client, lambda id: wire.SeekAll(id, self.partition, positions))
        self._loaded_name = state.feed or None

    async def _open(
        self, runtime: FeedRuntime, resolved: ResolvedSource, slots: list[WorkerSlot]
    ) -> None:
        """On the runtime's thread: open the feed, and start to follow its assignments."""
        options, partition = self._options, self.partition
        order = {"epochs": options.epochs}
        params = resolved.params(options.workers.buffer, bool(options.ordered), order)
        run, tasks = secrets.token_hex(8), tuple(options.tasks or ())
        key = options.key or self._loaded_name
        opened = await runtime.request(wire.OpenFeed, partition, key, run, params, tasks)
        assert isinstance(opened, wire.FeedOpened)
        self._name = opened.name
        pool: WorkerPool | None = None
        if opened.position:
            pool = runtime.new_pool(resolved, options.workers, slots)
            await pool.start()  # while the caller waits, and so holds no lock that a fork inherits

        async def fill(assignment: wire.FeedAssignment) -> None:
            """Feed one assignment. A loaded state may bring another, even after the last batch."""
            nonlocal pool
            pool = pool or runtime.new_pool(resolved, options.workers, slots)
            jobs = resolved.jobs(partition, 0, options.epochs, assignment.position, pool.user_loop)
            await pool.feed(partition, assignment.position.run, jobs, self._count_rows)
            finished, pool = pool, None
            await shielded(finished.aclose())

        runtime.tasks.start(runtime.follow_assignments("", fill))

    def _count_rows(self, job: Job) -> None:
        self.rows += job.size


class FeedState(SavedState, frozen=True, kw_only=True):
    """What a feed's `state_dict` returns: the saved position of each task."""

    partition: str = msgspec.field(name="partition")
    feed: str = msgspec.field(name="feed")
    tasks: str = msgspec.field(name="tasks")
    """As JSON, since torch.distributed.checkpoint loads only the keys that it is shown."""

    @classmethod
    def of(cls, partition: str, name: str | None, positions: list[wire.TaskPosition]) -> Self:
        tasks = [
            {
                "task": position.task[1],
                "epoch": position.task[2],
                "plan": _to_keys(position.config),
                "mark": _to_keys(position.mark),
            }
            for position in positions
        ]
        return cls(partition=partition, feed=name or "", tasks=msgspec.json.encode(tasks).decode())

    def positions(self, partition: str, owner: object) -> list[wire.TaskPosition]:
        if partition != self.partition:
            raise ConfigError(f"{owner!r} cannot load a state of partition {self.partition!r}")
        try:
            positions = [
                (
                    (partition, saved["task"], saved["epoch"]),
                    _from_keys(wire.TaskConfig, saved["plan"]),
                    _from_keys(wire.Watermark, saved["mark"]),
                )
                for saved in msgspec.json.decode(self.tasks)
            ]
            return msgspec.convert(msgspec.to_builtins(positions), list[wire.TaskPosition])
        except (msgspec.MsgspecError, TypeError, LookupError, RecursionError) as error:
            raise ConfigError(f"{owner!r} was given a state that is damaged: {error}") from None


def _to_keys(struct: wire.WireStruct) -> dict[str, Any]:
    """A struct's values under their stored keys. Messages hold the same values as a list."""
    fields = msgspec.structs.fields(struct)
    return {field.encode_name: getattr(struct, field.name) for field in fields}


def _from_keys(kind: type[wire.WireStruct], stored: dict[str, Any]) -> wire.WireStruct:
    names = {field.encode_name: field.name for field in msgspec.structs.fields(kind)}
    return kind(**{names[key]: stored[key] for key in stored})


def _blocking_request(
    owner: ClientContext, request: Callable[[int], wire.RpcRequest]
) -> wire.Reply:
    """Make a request on a thread and a connection of its own, and block for the reply.

    Callers of `state_dict` expect it to block, and the owner's loop may be the one that is blocked.
    """

    async def call() -> wire.Reply:
        connection = Connection(owner.connection.address, owner.settings)
        try:
            await connection.open()
            return await connection.call(request(connection.new_id()))
        finally:
            await connection.aclose(lost=False, no_orphans=True)

    return call_on_new_loop("tqasync-state", call())

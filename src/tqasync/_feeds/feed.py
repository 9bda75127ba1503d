"""`Feed`: fills a partition from a source, and saves and loads its tasks' positions."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Any, ParamSpec, Self, TypeVar

import msgspec
from msgspec.structs import replace

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._async.tasks import LazyAwaitable, shielded
from tqasync._client.connection import RequestKind, request_blocking
from tqasync._client.context import ClientContext
from tqasync._client.streaming.position import SavedState
from tqasync._codec.cuda_streams import wait_on_side_streams
from tqasync._feeds.config import ExecutionOptions
from tqasync._feeds.placements import Collocated, Placement, ReservedResources
from tqasync._feeds.pool import FeedRuntime, ResolvedSource
from tqasync._feeds.worker import FeedTransform, Job
from tqasync._net.address import Address
from tqasync._schema import FieldKey
from tqasync.errors import ConfigError
from tqasync.sources._base import Slice
from tqasync.sources._blend import Blend

logger = logging.getLogger("tqasync.feeds.pool")

P = ParamSpec("P")
R = TypeVar("R", bound=wire.Reply)


@dataclass(frozen=True)
class FeedOptions:
    """The checked arguments of `Queue.feed`."""

    partition: str
    source: Any
    _: KW_ONLY
    tasks: Iterable[str] | None = None
    batch_size: int = 64
    transform: FeedTransform | None = None
    workers: Placement = Collocated()  # noqa: RUF009 - it is frozen
    epochs: int | None = 1
    shuffle: bool = False
    seed: int = 0
    ordered: bool = True
    key: str | None = None
    timeout: float | None = None
    max_restarts: int = 3
    ahead: int | None = None
    dtypes: Mapping[Any, Any] | None = None
    ragged: Iterable[FieldKey] | Mapping[Any, int] | None = None

    def __post_init__(self) -> None:
        tasks = {checks.name("a task", task) for task in checks.list_of("tasks", self.tasks or ())}
        vars(self).update(
            partition=checks.name("partition", self.partition),
            tasks=sorted(tasks),
            epochs=checks.integer_or_none("epochs", self.epochs),
            ahead=checks.integer_or_none("ahead", self.ahead),
            key=None if self.key is None else checks.name("key", self.key),
        )
        _ = self.execution  # which checks the other arguments

    @cached_property
    def execution(self) -> ExecutionOptions:
        shared = vars(self).keys() & {option.name for option in fields(ExecutionOptions)}
        return ExecutionOptions(**{name: getattr(self, name) for name in shared})


class Feed:
    """Fills a partition while its `async with` block lasts. Get one from `Queue.feed`.

    Leaving the block stops the workers. If rows were still to come, consumers get those that are
    in, and then raise `ProducerFailed`. If entering fails or is cancelled, nothing of the feed is
    left running.
    """

    def __init__(self, client: ClientContext, address: Address, options: FeedOptions) -> None:
        wait_on_side_streams(options.source)  # here, on the caller's thread
        self._client = client
        self._options = options
        self._runtime = FeedRuntime(client, address)
        self._name: str | None = None
        self._loaded_name: str | None = None
        self._first_batch = 0
        self._resumes_stopped = False
        self._source: object = None  # as resolved, once the block is entered
        self.partition = options.partition
        self.rows = 0
        """How many rows of the source this caller's workers have put."""

        self.total: int | None = None
        """The rows of all epochs, once the block is entered, if the source has a length.

        It is None once a blend without a `size` has been reweighted.
        """

    def __repr__(self) -> str:
        return f"<Feed of partition {self.partition!r}>"

    async def __aenter__(self) -> Self:
        if self._runtime.started:
            raise ConfigError(f"{self!r} was entered before: call `feed` again for another")
        options, run = self._options, self._client.threads.run
        resolved = await run(
            ResolvedSource, options.source, options.execution, ReservedResources(), options.ahead
        )
        if options.epochs != 1:
            resolved.check_repeatable()
        if resolved.rows is not None and options.epochs is not None:
            self.total = resolved.rows * options.epochs
        if options.ahead is not None and options.ahead < options.batch_size:
            logger.warning(
                "%r has ahead=%d, but leads by a whole batch of %d rows: lower its batch_size",
                self,
                options.ahead,
                options.batch_size,
            )
        self._source = resolved.source
        await self._runtime.start(lambda: self._open(resolved))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop the workers. Rows that are in stay in the partition.

        Cancelling this call does not interrupt the closing.
        """
        await self._runtime.aclose()

    async def wait(self, timeout: float | None = None) -> None:
        """Wait until every row is in. Cancelling this call leaves the feed running.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            ProducerFailed: The source, the transform or the workers failed, or the feed was left.
            Timeout: Rows were still to come after `timeout`.
            ConfigError: The feed has not been entered.
        """
        name, limit = self._started_name(), checks.seconds("timeout", timeout)
        await self._client.connection.request(limit, wire.WaitFeed, self.partition, name, limit)

    def reweight(self, weights: Iterable[float]) -> Awaitable[None]:
        """Give the feed's `Blend` new weights, for the rest of this epoch and all later ones.

        Rows that the feed may have read keep the old weights, and its `ahead` bounds them. States,
        checkpoints and the journal record the change, so a resume repeats it at the same row.

        It blocks until the controller has the change, so awaiting the result is optional.

        Args:
            weights: A proportion for each source of the blend.

        Raises:
            ConfigError: The feed has not been entered, its source is no `Blend`, or that would
                refuse the weights; or it has no `ahead`, and has put all its rows.
            ProducerFailed: The feed has failed.
        """
        name, blend = self._started_name(), self._source
        if not isinstance(blend, Blend):
            advice = "split each source first, and " if isinstance(blend, Slice) else ""
            raise ConfigError(
                f"{self!r} cannot be reweighted, as its source, {blend!r}, is not a Blend: "
                f"{advice}feed a Blend"
            )
        fractions = blend.check_weights(weights)
        self._request_blocking(wire.ReweightFeed, self.partition, name, fractions)
        self._note_reweight()
        return LazyAwaitable(lambda: asyncio.sleep(0))

    def state_dict(self) -> dict[str, Any]:
        """Return the steps that each task of the partition has yielded, on all of its ranks.

        It blocks while it asks the controller. Call it between steps.
        """
        reply = self._request_blocking(wire.GetPositions, self.partition)
        return FeedState.of(self.partition, self._name or self._loaded_name, reply.tasks).as_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Move the tasks to saved positions, and resume with the first row that is still needed.

        It blocks while it asks the controller, and may be called before or inside the block.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            ConfigError: The state is damaged, or is not that of a feed of this partition.
        """
        state = FeedState.read(state_dict, self)
        self._request_blocking(wire.SeekAll, self.partition, state.positions(self.partition, self))
        self._loaded_name = state.feed or None

    def _resuming_stopped(self) -> Self:
        """Have this feed go on with a stopped one that has the same rows, as the command does."""
        self._resumes_stopped = True
        return self

    def _started_name(self) -> str:
        if self._name is None:
            raise ConfigError(f"{self!r} has not started: enter it with `async with`")
        return self._name

    def _note_reweight(self) -> None:
        if isinstance(self._source, Blend) and not self._source.has_size():
            self.total = None

    def _request_blocking(self, kind: RequestKind[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        address, settings = self._client.connection.address, self._client.settings
        return request_blocking(address, settings, None, kind, *args, **kwargs)

    async def _open(self, resolved: ResolvedSource) -> None:
        """On the runtime's thread: open the feed, and start to follow its assignments."""
        options, runtime = self._options, self._runtime
        first = runtime.new_pool(resolved)
        await first.sample_datasets()
        params = resolved.params(bool(options.ordered), epochs=options.epochs)
        if params.recipe and isinstance(resolved.source, Blend):
            params = replace(params, recipe=replace(params.recipe, reweights=()))
        run, tasks = secrets.token_hex(8), tuple(options.tasks or ())
        key, connection = options.key or self._loaded_name, runtime.client.connection
        opened = await connection.request(
            None, wire.OpenFeed, self.partition, key, run, params, tasks, self._resumes_stopped
        )
        self._name = opened.name
        self._first_batch = opened.position.next if opened.position else 0
        if opened.position:
            await first.start()  # while the caller waits, and so holds no lock that a fork inherits
        else:
            await first.aclose()  # a worker that has sampled the source has nothing more to do

        pool = first if opened.position else None
        filling = asyncio.Lock()  # a cancelled assignment may still go on to close its pool

        async def fill(assignment: wire.FeedAssignment) -> None:
            """Feed one assignment. A loaded state may bring another, even after the last batch."""
            nonlocal pool
            async with filling:
                pool = pool or runtime.new_pool(resolved)
                await pool.feed(assignment, options.epochs, self._count_rows)
                finished, pool = pool, None
                await shielded(finished.aclose())

        runtime.tasks.start(runtime.follow_assignments("", fill))

    def _count_rows(self, job: Job) -> None:
        self.rows += job.size
        if job.phase:
            self._note_reweight()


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
                "plan": _config_keys(position.config),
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
    stored = msgspec.structs.fields(struct)
    return {field.encode_name: getattr(struct, field.name) for field in stored}


def _config_keys(config: wire.TaskConfig) -> dict[str, Any]:
    """A configuration's stored keys, without those unused ones that the first release lacks."""
    unused = {"mini_batches": 1, "passes": 1, "align": 1, "balance_tag": None}.items()
    return {key: value for key, value in _to_keys(config).items() if (key, value) not in unused}


def _from_keys(kind: type[wire.WireStruct], stored: dict[str, Any]) -> wire.WireStruct:
    names = {field.encode_name: field.name for field in msgspec.structs.fields(kind)}
    return kind(**{names[key]: stored[key] for key in stored})

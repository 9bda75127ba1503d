"""Named datasets, each fed anew for every pass that a rank begins."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from types import TracebackType
from typing import Any, NamedTuple, Self

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._api.queue import Queue
from tqasync._feeds.config import DataConfig, DatasetConfig
from tqasync._feeds.jobs import BatchConfig, Job, ResolvedSource, used_up
from tqasync._feeds.placements import WorkerSlot
from tqasync._feeds.pool import WorkerPool
from tqasync._feeds.runtime import FeedRuntime, posts_of
from tqasync._feeds.shard import Shard, ShardId
from tqasync.errors import ConfigError, NotFound
from tqasync.rank import Rank


class _Dataset(NamedTuple):
    ingest: DatasetConfig
    supply: ResolvedSource
    posts: list[WorkerSlot]

    @property
    def on_the_wire(self) -> wire.DatasetSpec:
        split, buffer = bool(self.ingest.split), self.ingest.options.workers.buffer
        return wire.DatasetSpec(
            split, self.supply.params(buffer, ordered=True, order={"split": split})
        )


class DatasetManager:
    """Gives ranks their shards of named `datasets`, and feeds them while it is open.

    Every rank may build the same manager on its own connection. Managers are the same if they
    agree in `key`, `world_size` and the datasets' names. `worker_node_ids` are the ranks' nodes.
    """

    def __init__(
        self,
        tq: Queue,
        datasets: Mapping[str, Any],
        config: DataConfig | None = None,
        world_size: int = 1,
        *,
        worker_node_ids: Sequence[str] | None = None,
        key: str | None = None,
    ) -> None:
        if not isinstance(tq, Queue):
            raise ConfigError(
                f"expected an open tqasync.Queue, not {tq!r}; a queue of tqasync.sync goes with "
                "tqasync.sync.DatasetManager"
            )
        if not isinstance(datasets, Mapping):
            raise ConfigError("datasets must map names to sources, such as {'train': rows}")
        if not isinstance(config, DataConfig | None):
            raise ConfigError(f"config must be a tqasync.DataConfig, not {config!r}")
        self._queue = tq
        self._given = {checks.name("a dataset's name", name): it for name, it in datasets.items()}
        self._config = config or DataConfig()
        self._config._check_names(self._given)
        self._world_size = checks.integer("world_size", world_size)
        self._nodes = worker_node_ids and checks.list_of("worker_node_ids", worker_node_ids)
        self._key = f"{'' if key is None else checks.name('key', key)}/{self._world_size}"
        self._datasets: dict[str, _Dataset] = {}
        self._used: set[str] = set()
        self._engine: FeedRuntime | None = None
        self._catalog: str | None = None

    def __repr__(self) -> str:
        return f"<DatasetManager of {list(self._given)} for {self._world_size} ranks>"

    async def __aenter__(self) -> Self:
        if self._engine:
            raise ConfigError(f"{self!r} was entered before: build another")
        ingests = self._config.configure(self._given, self._world_size, self._nodes)
        if not isinstance(ingests, Mapping) or not all(
            isinstance(it, DatasetConfig) for it in ingests.values()
        ):
            raise ConfigError("configure must return what super().configure does, changed or not")
        self._datasets = {name: await self._look_at(it) for name, it in ingests.items()}
        self._engine = engine = FeedRuntime(self._queue._client, self._queue._address)
        self._catalog = await engine.start(lambda: self._open(engine))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop every worker. The passes are deleted once no rank has this manager open."""
        self._catalog = None
        if self._engine:
            await self._engine.aclose()

    async def get_dataset_shard(
        self, name: str, rank: int | Rank, **stream_arguments: Any
    ) -> Shard:
        """A rank's part of a dataset, or all of one that is not split. This waits for nobody.

        It takes the arguments of `Queue.stream`, and needs none: `fields` are all by default, and
        `batch_size` and `prefetch` are those of the dataset's `ExecutionOptions`.
        """
        if self._engine is None or self._catalog is None:
            raise ConfigError(f"{self!r} is not open: use it inside `async with`")
        if name not in self._datasets:
            raise NotFound(f"there is no dataset {name!r}; the manager has {list(self._datasets)}")
        for refused in stream_arguments.keys() & {"partition", "transform"}:
            raise ConfigError(f"a shard takes no {refused!r}: see ExecutionOptions")
        ingest, manager = self._datasets[name].ingest, self._engine.client.connection.session
        origin = ShardId(self._catalog, manager, name, self._rank(rank), ingest.split)
        options = ingest.options
        defaults = {"task": name, "batch_size": options.batch_size, "prefetch": options.prefetch}
        settings = self._queue._client.settings.model_dump(exclude_unset=True, exclude={"address"})
        return Shard(origin, self._queue.address, settings | defaults | stream_arguments)

    def _rank(self, rank: int | Rank) -> Rank:
        size = self._world_size
        if not isinstance(rank, Rank):
            if checks.integer("rank", rank, least=0) >= size:
                raise ConfigError(f"rank {rank} is out of range for world_size={size}")
            return Rank(rank, size)
        if not (rank.dp_size and rank.replicas) or size not in (
            rank.dp_size,
            rank.dp_size * rank.replicas,
        ):
            raise ConfigError(
                f"{rank} does not fit world_size={size}, which must be its dp_size, or that times "
                "its replicas"
            )
        return rank

    async def _look_at(self, ingest: DatasetConfig) -> _Dataset:
        supply = await ResolvedSource.of(ingest.source, BatchConfig.of(ingest.options))
        surroundings = self._config._training._replace(nodes=ingest.nodes)
        return _Dataset(ingest, supply, await posts_of(ingest.options.workers, surroundings))

    # On the engine's thread

    async def _open(self, engine: FeedRuntime) -> str:
        datasets = {name: it.on_the_wire for name, it in self._datasets.items()}
        caller = self._queue._client.connection.session
        opened = await engine.ask(wire.OpenCatalog, self._key, caller, datasets)
        assert isinstance(opened, wire.CatalogOpened)
        engine.tasks.start(self._follow_orders(engine, opened.catalog))
        return opened.catalog

    async def _follow_orders(self, engine: FeedRuntime, catalog: str) -> None:
        pools = {
            name: engine.pool(it.supply, it.ingest.options.workers, it.posts)
            for name, it in self._datasets.items()
        }

        async def run(order: wire.FeedAssignment) -> None:
            pool = pools[order.dataset]
            await pool.feed(order.partition, order.position.run, self._jobs(pool, order))

        await engine.follow_orders(catalog, run)

    async def _jobs(
        self, pool: WorkerPool, order: wire.FeedAssignment
    ) -> AsyncGenerator[Job, None]:
        supply = pool.supply
        if order.dataset in self._used and not supply.repeatable:
            raise used_up(supply.source)
        self._used.add(order.dataset)
        jobs = supply.jobs(order.partition, order.epoch, 1, order.position, pool.home)
        async with aclosing(jobs):
            async for job in jobs:
                yield job

"""`DatasetManager`: feeds named datasets anew for every pass, and gives ranks their shards."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._api.queue import Queue
from tqasync._client.streaming.options import ShardArguments, lists_keywords
from tqasync._codec.cuda_streams import wait_on_side_streams
from tqasync._feeds.config import DataConfig, DatasetConfig
from tqasync._feeds.length import rows_per_pass
from tqasync._feeds.pool import FeedRuntime, ResolvedSource
from tqasync._feeds.shard import Shard, ShardId
from tqasync._settings import CONTROLLER_SETTINGS
from tqasync.errors import ConfigError, NotFound
from tqasync.rank import Rank

logger = logging.getLogger("tqasync.feeds.pool")


class DatasetManager:
    """Gives ranks their shards of named datasets, and feeds them during its `async with` block.

    Every rank may build the same manager on its own connection. Managers are the same if they
    agree in `key`, `world_size` and the datasets' names. If entering fails or is cancelled,
    nothing of the manager is left running.

    Args:
        tq: An open queue.
        datasets: Each name, with its source.
        config: Which datasets are split, and how each is prepared. By default all are split.
        world_size: The number of ranks.
        worker_node_ids: Ray's ids of the ranks' nodes, on which `Remote` workers are placed.
        key: Tells this job from others on the same queue.

    Raises:
        ConfigError: An argument is wrong, or `config` names a dataset that is not there.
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
        checks.instance("config", config, DataConfig | None, "a tqasync.DataConfig")
        self._queue = tq
        self._sources = {checks.name("a dataset's name", name): datasets[name] for name in datasets}
        wait_on_side_streams(self._sources)  # here, on the caller's thread
        self._config = config or DataConfig()
        self._config._check_names(self._sources)
        self._world_size = checks.integer("world_size", world_size)
        self._nodes = worker_node_ids and checks.list_of("worker_node_ids", worker_node_ids)
        self._key = f"{'' if key is None else checks.name('key', key)}/{self._world_size}"
        self._datasets: dict[str, DatasetConfig] = {}
        self._rows: dict[str, int | str] = {}
        self._latest_shards: dict[ShardId, Shard] = {}
        self._runtime = FeedRuntime(tq._client, tq._address)
        self._catalog: str | None = None

    def __repr__(self) -> str:
        return f"<DatasetManager of {list(self._sources)} for {self._world_size} ranks>"

    async def __aenter__(self) -> Self:
        if self._runtime.started:
            raise ConfigError(f"{self!r} was entered before: build another")
        configs = self._config.configure(self._sources, self._world_size, self._nodes)
        if not isinstance(configs, Mapping) or not all(
            isinstance(config, DatasetConfig) for config in configs.values()
        ):
            raise ConfigError("configure must return what super().configure does, changed or not")
        self._datasets = dict(configs)
        sources = {name: await self._resolve(dataset) for name, dataset in self._datasets.items()}
        self._rows = {name: rows_per_pass(source) for name, source in sources.items()}
        self._catalog = await self._runtime.start(lambda: self._open(sources))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop every worker. The passes are deleted once no rank has this manager open.

        Cancelling this call does not interrupt the closing.
        """
        self._catalog = None
        await self._runtime.aclose()

    @lists_keywords
    async def get_dataset_shard(
        self, name: str, rank: int | Rank, **stream_arguments: Unpack[ShardArguments]
    ) -> Shard:
        """Return a rank's part of a dataset, or all of one that is not split.

        It waits for nobody and begins no pass, so there is nothing to cancel.

        Args:
            name: The dataset's name.
            rank: A number below `world_size`, or a `Rank`.
            **stream_arguments: Those of `Queue.stream` and `connect`, and none is required. By
                default `task` is `name`, `fields` are all, `batch_size` and `prefetch` are those of
                the dataset's `ExecutionOptions`, and the settings are the queue's.

        Raises:
            ConfigError: The manager is not open, `rank` does not fit, or an argument is wrong.
            NotFound: There is no dataset of this name.
        """
        if self._catalog is None:
            raise ConfigError(f"{self!r} is not open: use it inside `async with`")
        if name not in self._datasets:
            raise NotFound(f"there is no dataset {name!r}; the manager has {list(self._datasets)}")
        if "partition" in stream_arguments:
            raise ConfigError("a shard takes no 'partition', since each pass has its own")
        for refused in stream_arguments.keys() & {"transform", "dtypes", "ragged"}:
            raise ConfigError(f"a shard takes no {refused!r}: give it to ExecutionOptions")
        config, manager = self._datasets[name], self._runtime.client.connection.session
        shard_id = ShardId(self._catalog, manager, name, self._checked_rank(rank), config.split)
        tq, options = self._queue, config.options
        defaults = {"task": name, "batch_size": options.batch_size, "prefetch": options.prefetch}
        unset = {key for key in (*defaults, "epoch") if stream_arguments.get(key) is None}
        given = {key: value for key, value in stream_arguments.items() if key not in unset}
        not_inherited = {"address", *CONTROLLER_SETTINGS}
        settings = tq._client.settings.model_dump(exclude_unset=True, exclude=not_inherited)
        arguments, in_order = settings | defaults | given, options.ordered and not options.shuffle
        shard = Shard(shard_id, tq.address, arguments, self._rows[name], in_order)
        if (earlier := self._latest_shards.get(shard_id)) and earlier._passes.has_unused_state:
            logger.warning(
                "%r is a new shard, without the state that was loaded into the last one: "
                "to resume, keep that shard and iterate it in every epoch",
                shard,
            )
        self._latest_shards[shard_id] = shard
        return shard

    async def _resolve(self, dataset: DatasetConfig) -> ResolvedSource:
        threads = self._queue._client.threads
        reserved = self._config._training._replace(nodes=dataset.nodes)
        return await threads.run(ResolvedSource, dataset.source, dataset.options, reserved)

    async def _open(self, sources: dict[str, ResolvedSource]) -> str:
        """On the runtime's thread: join the catalog, start to feed it, and return its name."""
        runtime = self._runtime
        pools = {name: runtime.new_pool(source) for name, source in sources.items()}
        used: set[str] = set()

        async def feed(assignment: wire.FeedAssignment) -> None:
            again = assignment.dataset in used
            used.add(assignment.dataset)
            await pools[assignment.dataset].feed(assignment, 1, again=again)

        for pool in pools.values():  # in turn, since two may be parts of one dataset
            await pool.sample_datasets()
        specs = {}
        for name, source in sources.items():
            split = bool(self._datasets[name].split)
            specs[name] = wire.DatasetSpec(
                split, source.params(source.options.ordered, split=split)
            )
        connection, caller = runtime.client.connection, self._queue._client.connection.session
        opened = await connection.request(None, wire.OpenCatalog, self._key, caller, specs)
        runtime.tasks.start(runtime.follow_assignments(opened.catalog, feed))
        return opened.catalog

    def _checked_rank(self, rank: int | Rank) -> Rank:
        size = self._world_size
        if not isinstance(rank, Rank):
            if checks.integer("rank", rank, least=0) >= size:
                raise ConfigError(f"rank {rank} is out of range for world_size={size}")
            return Rank(rank, size)
        dp_size, replicas = rank.dp_size, rank.replicas
        if not (dp_size and replicas) or size not in (dp_size, dp_size * replicas):
            raise ConfigError(
                f"{rank} does not fit world_size={size}, which must be its dp_size, or that times "
                "its replicas"
            )
        return rank

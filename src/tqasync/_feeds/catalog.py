"""Feeds a `DatasetManager`'s datasets, anew for each pass that the controller assigns."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial

from tqasync import _wire as wire
from tqasync._feeds.config import DataConfig, DatasetConfig
from tqasync._feeds.jobs import BatchConfig, Job, ResolvedSource, exhausted_error
from tqasync._feeds.placements import WorkerSlot
from tqasync._feeds.pool import WorkerPool
from tqasync._feeds.runtime import FeedRuntime, worker_slots_of


class CatalogRuntime(FeedRuntime):
    """A manager's runtime, with a pool for each dataset."""

    async def open(
        self, key: str, config: DataConfig, datasets: Mapping[str, DatasetConfig]
    ) -> str:
        """Join the managers of this `key`, start to feed, and return their catalog's name."""
        sources = {}
        for name, dataset in datasets.items():
            resolved = await ResolvedSource.of(dataset.source, BatchConfig.of(dataset.options))
            reserved = config._training._replace(nodes=dataset.nodes)
            sources[name] = resolved, await worker_slots_of(dataset.options.workers, reserved)
        return await self.start(partial(self._join, key, datasets, sources))

    async def _join(
        self,
        key: str,
        datasets: Mapping[str, DatasetConfig],
        sources: dict[str, tuple[ResolvedSource, list[WorkerSlot]]],
    ) -> str:
        pools: dict[str, WorkerPool] = {}
        specs, used = {}, set[WorkerPool]()
        for name, (resolved, slots) in sources.items():
            split, workers = bool(datasets[name].split), datasets[name].options.workers
            specs[name] = wire.DatasetSpec(
                split, resolved.params(workers.buffer, True, {"split": split})
            )
            pools[name] = self.new_pool(resolved, workers, slots)

        async def jobs(
            pool: WorkerPool, assignment: wire.FeedAssignment
        ) -> AsyncGenerator[Job, None]:
            resolved, position = pool.resolved, assignment.position
            if pool in used and not resolved.repeatable:
                raise exhausted_error(resolved.source)
            used.add(pool)
            batches = resolved.jobs(
                assignment.partition, assignment.epoch, 1, position, pool.user_loop
            )
            async with aclosing(batches):
                async for job in batches:
                    yield job

        async def feed(assignment: wire.FeedAssignment) -> None:
            pool = pools[assignment.dataset]
            await pool.feed(assignment.partition, assignment.position.run, jobs(pool, assignment))

        caller = self.owner.connection.session
        opened = await self.client.connection.request(None, wire.OpenCatalog, key, caller, specs)
        self.tasks.start(self.follow_assignments(opened.catalog, feed))
        return opened.catalog

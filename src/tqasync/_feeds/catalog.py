"""Feeds a `DatasetManager`'s datasets, anew for each pass that the controller assigns."""

from collections.abc import Mapping
from functools import partial

from tqasync import _wire as wire
from tqasync._feeds.config import DataConfig, DatasetConfig, execution_options_of
from tqasync._feeds.jobs import ResolvedSource
from tqasync._feeds.runtime import FeedRuntime


class CatalogRuntime(FeedRuntime):
    """A manager's runtime, with a pool for each dataset."""

    async def open(
        self, key: str, config: DataConfig, datasets: Mapping[str, DatasetConfig]
    ) -> str:
        """Join the managers of this `key`, start to feed, and return their catalog's name."""
        sources = {}
        for name, dataset in datasets.items():
            options = execution_options_of(dataset.options)
            reserved = config._training._replace(nodes=dataset.nodes)
            sources[name] = await ResolvedSource.of(dataset.source, options, reserved)
        splits = {name: bool(dataset.split) for name, dataset in datasets.items()}
        return await self.start(partial(self._join, key, sources, splits))

    async def _join(
        self, key: str, sources: dict[str, ResolvedSource], splits: dict[str, bool]
    ) -> str:
        """On the runtime's thread: open the catalog, and start to follow its assignments."""
        pools = {name: self.new_pool(source) for name, source in sources.items()}
        used: set[str] = set()

        async def feed(assignment: wire.FeedAssignment) -> None:
            again = assignment.dataset in used
            used.add(assignment.dataset)
            await pools[assignment.dataset].feed(assignment, 1, again=again)

        specs = {
            name: wire.DatasetSpec(split, sources[name].params(ordered=True, split=split))
            for name, split in splits.items()
        }
        caller = self.owner.connection.session
        opened = await self.client.connection.request(None, wire.OpenCatalog, key, caller, specs)
        self.tasks.start(self.follow_assignments(opened.catalog, feed))
        return opened.catalog

"""Lets pickles name classes by the module paths and attribute names of an earlier release.

Pickle imports the module that a class was in when it was saved. `AliasFinder` serves the modules
that have since moved. To move or rename a class that users can pickle, give its old path a line in
`_MOVED`; to rename one of its instance attributes, give that a line in `_RENAMED_ATTRIBUTES`.
"""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old path below `tqasync` -> today's. A module's line covers its classes that kept their names.
_MOVED = {
    "client.blocking": "sync",
    "client.entry": "_api.connect",
    "client.loading.loader": "_torch.loader",
    "client.queue": "_api.queue",
    "client.reading.bookmark.Bookmark": "_client.streaming.position.PositionTracker",
    "client.reading.options.Options": "_client.streaming.options.StreamOptions",
    "codec.columns.Objects": "_codec.columns.ObjectColumn",
    "codec.columns.Ragged": "_codec.columns.RaggedColumn",
    "feeds.blocking_manager": "sync",
    "feeds.config": "_feeds.config",
    "feeds.config.Ingest": "_feeds.config.DatasetConfig",
    "feeds.manager": "_api.manager",
    "feeds.placements": "_feeds.placements",
    "feeds.placements.Surroundings": "_feeds.placements.ReservedResources",
    "feeds.shard": "_feeds.shard",
    "feeds.shard.Origin": "_feeds.shard.ShardId",
    "integrations.ray.data_config": "integrations.ray._data_config",
    "integrations.ray.deployment": "integrations.ray._deployment",
    "integrations.transfer_queue.counter": "integrations.transfer_queue._index_service",
    "integrations.transfer_queue.desk.State": (
        "integrations.transfer_queue._index_service.IndexCheckpoint"
    ),
    "integrations.transfer_queue.interface": "integrations.transfer_queue",
    "integrations.transfer_queue.roster.Saved": (
        "integrations.transfer_queue._index_service.SavedIndexTable"
    ),
    "schema": "_schema",
    "sources.base": "sources._base",
    "sources.blend": "sources._blend",
    "sources.cache.Cache": "sources._cache.IndexCache",
    "sources.draws.Draws": "sources._blend_order.BlendOrder",
    "sources.fields.Described": "_codec.columns.NumberColumn",
    "sources.files": "sources._files",
    "sources.formats.corpus.Corpus": "sources._formats.megatron.MegatronIndex",
    "sources.formats.jsonl": "sources._formats.jsonl",
    "sources.formats.lines.Lines": "sources._formats.jsonl.JsonlIndex",
    "sources.formats.megatron": "sources._formats.megatron",
    "sources.formats.parquet": "sources._formats.parquet",
    "sources.formats.row_groups": "sources._formats.row_groups",
    "sources.formats.row_groups._Group": "sources._formats.pieces.RowGroup",
    "sources.formats.row_groups._Held": "sources._formats.pieces.PieceCache",
    "sources.iterables.Iterated": "sources._records.IterableSource",
    "sources.libraries": "sources._datasets",
    "sources.libraries.RayData": "sources._ray_data.RayData",
    "sources.merging": "sources._fields",
    "sources.permutation": "sources._indexing",
    "sources.sequences.Items": "sources._records.SequenceSource",
    "sources.shared_path": "sources._shared_path",
    "sources.splits": "sources._splits",
    "status.snapshot": "status._snapshot",
    "status.snapshot.Status": "status._status.Status",
    "wire.parts.Claim": "_wire.parts.LeaseRef",
    "wire.positions.Mark": "_wire.streams.Watermark",
    "wire.streams.Plan": "_wire.streams.TaskConfig",
    "wire.streams.Terms": "_wire.streams.ConsumerParams",
}

# A class's old path -> its attributes' old names -> today's.
_RENAMED_ATTRIBUTES = {
    "client.reading.options.Options": {"plan": "config", "terms": "params"},
    "feeds.shard._Passes": {"_bookmark": "_tracker"},
}


class AliasFinder:
    """Finds the old modules that `_MOVED` names. It comes last, and so hides no real module.

    It is its own loader. Inheriting from `importlib.abc` would double the time of `import tqasync`.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if any(f"tqasync.{old}.".startswith(f"{fullname}.") for old in _MOVED):
            return ModuleSpec(fullname, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Have the import system make a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("tqasync.")
        vars(module)["__getattr__"] = lambda name: _resolve(old, name)


@cache
def _resolve(module: str, name: str) -> Any:
    old = f"{module}.{name}"
    if old not in _MOVED and module not in _MOVED:
        raise AttributeError(f"module 'tqasync.{module}' has no attribute {name!r}")
    home, _, new_name = (_MOVED.get(old) or f"{_MOVED[module]}.{name}").rpartition(".")
    found = getattr(import_module(f"tqasync.{home}"), new_name)
    if renamed := _RENAMED_ATTRIBUTES.get(old):

        def set_state(instance: Any, state: dict[str, Any]) -> None:
            object.__setattr__(instance, "__class__", found)
            vars(instance).update({renamed.get(key, key): value for key, value in state.items()})

        return type(name, (found,), {"__setstate__": set_state})
    return found

"""Parquet files as a source."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tqasync.errors import ConfigError
from tqasync.sources._base import Chunk, IndexedSource, Order, Rows
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._fields import chosen
from tqasync.sources._files import File, Locations, Options, find, show

if TYPE_CHECKING:
    from tqasync.sources._formats.row_groups import RowGroups


def parquet(
    path: Locations,
    *,
    fields: Iterable[str] | None = None,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> "Parquet":
    """The rows of Parquet files, whatever their names. `fields` are the columns to read."""
    return Parquet(find(path, storage_options), chosen(fields), IndexCache(cache_dir))


class Parquet(IndexedSource):
    def __init__(self, files: list[File], names: list[str] | None, cache: IndexCache) -> None:
        if find_spec("pyarrow") is None:
            raise ConfigError(f"{files[0]} needs pyarrow: pip install 'tqasync[parquet]'")
        self._files = files
        self._names = names
        self._cache = cache
        self._groups: RowGroups | None = None

    def __len__(self) -> int:
        return int(self._laid_out().starts[-1])

    def read(self, rows: Rows) -> Chunk:
        return self._laid_out().read(rows)

    def order(self, seed: int, start: int, stop: int) -> Order:
        return self._laid_out().order(seed, start, stop)

    def _laid_out(self) -> "RowGroups":
        if self._groups is None:
            from tqasync.sources._formats.row_groups import RowGroups

            self._groups = RowGroups(self._files, self._names, self._cache)
        return self._groups

    def __repr__(self) -> str:
        return f"parquet({show(self._files)})"

"""Parquet files as a source."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tqasync.errors import ConfigError
from tqasync.sources._base import Chunk, IndexedSource, Indices, Reordering
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._fields import check_field_names
from tqasync.sources._files import File, Locations, Options, find, show_files

if TYPE_CHECKING:
    from tqasync.sources._formats.row_groups import RowGroups


def parquet(
    path: Locations,
    *,
    fields: Iterable[str] | None = None,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> "Parquet":
    """A source of the rows in Parquet files, whatever their names. It needs the extra `parquet`.

    Their first use, `len` included, reads their footers. Remote files are read where they are.

    Args:
        path: A path, a glob, an fsspec URL, or a list of them. A glob's files are read in name
            order.
        fields: The columns to read. Without them, all files must have the same columns.
        cache_dir: The folder for indexes. By default `TQASYNC_CACHE_DIR`, or else
            `tqasync` in the user's cache folder.
        storage_options: Arguments for the fsspec file system of a URL.

    Raises:
        ConfigError: An argument is wrong, no file matches, or pyarrow is missing. At first use: an
            index is needed, and the cache folder cannot be written.
        SchemaError: At first use: a footer is damaged, or a file lacks a column. At a read: a row
            group is damaged.
        DataLost: At any use: a file has changed or gone since this call.
    """
    return Parquet(find(path, storage_options), check_field_names(fields), IndexCache(cache_dir))


class Parquet(IndexedSource):
    """The source that `parquet` returns. It imports pyarrow and reads footers on first use."""

    def __init__(self, files: list[File], names: list[str] | None, cache: IndexCache) -> None:
        if find_spec("pyarrow") is None:
            raise ConfigError(f"{files[0]} needs pyarrow: pip install 'tqasync[parquet]'")
        self._files = files
        self._names = names
        self._cache = cache
        self._groups: RowGroups | None = None

    def __len__(self) -> int:
        return int(self._row_groups().starts[-1])

    def read(self, rows: Indices) -> Chunk:
        return self._row_groups().read(rows)

    def order(self, seed: int, start: int, stop: int) -> Reordering:
        return self._row_groups().order(seed, start, stop)

    def _row_groups(self) -> "RowGroups":
        if self._groups is None:
            from tqasync.sources._formats.row_groups import RowGroups

            self._groups = RowGroups(self._files, self._names, self._cache)
        return self._groups

    def __repr__(self) -> str:
        return f"parquet({show_files(self._files)})"

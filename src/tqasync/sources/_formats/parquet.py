"""Parquet files as a source."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._fields import check_field_names
from tqasync.sources._files import Locations, Options, find
from tqasync.sources._formats.columnar import ColumnarFiles

if TYPE_CHECKING:
    from tqasync.sources._formats.pieces import PieceReader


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
        path: A path, a folder, a glob, an fsspec URL, or a list of them. The files of a folder or
            a glob are read in name order, and `key=value` folders give columns.
        fields: The columns to read, or else all. A column is None in the files that lack it.
        cache_dir: The folder for indexes. By default `TQASYNC_CACHE_DIR`, or else
            `tqasync` in the user's cache folder.
        storage_options: Arguments for the fsspec file system of a URL.

    Raises:
        ConfigError: An argument is wrong, no file matches, or pyarrow is missing. At first use: an
            index is needed, and the cache folder cannot be written.
        SchemaError: At first use: a footer is damaged, or no file has a column of `fields`. At a
            read: a row group is damaged.
        DataLost: At any use: a file has changed or gone since this call.
    """
    return Parquet(find(path, storage_options), check_field_names(fields), IndexCache(cache_dir))


class Parquet(ColumnarFiles):
    """The source that `parquet` returns."""

    def _open(self) -> "PieceReader":
        from tqasync.sources._formats.row_groups import RowGroups

        return RowGroups(self._files, self._names, self._cache, self._text)

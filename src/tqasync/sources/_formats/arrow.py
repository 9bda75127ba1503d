"""Arrow IPC files as a source."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._fields import check_field_names
from tqasync.sources._files import Locations, Options, find
from tqasync.sources._formats.columnar import ColumnarFiles
from tqasync.sources._saved_dataset import select_shards

if TYPE_CHECKING:
    from tqasync.sources._formats.pieces import PieceReader


def arrow(
    path: Locations,
    *,
    fields: Iterable[str] | None = None,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> "Arrow":
    """A source of the rows in Arrow files, whatever their names. It needs the extra `parquet`.

    They may be IPC files or streams, which includes Feather, with or without compressed buffers.
    Their first use, `len` included, reads the header of each record batch. Remote files are first
    copied to the cache.

    Args:
        path: A path, a folder, a glob, an fsspec URL, or a list of them. The files of a folder or
            a glob are read in name order, and `key=value` folders give columns. A folder from
            Hugging Face's `save_to_disk` is read in the dataset's order.
        fields: The columns to read, or else all. A column is None in the files that lack it.
        cache_dir: The folder for indexes and copies. By default `TQASYNC_CACHE_DIR`, or else
            `tqasync` in the user's cache folder.
        storage_options: Arguments for the fsspec file system of a URL.

    Raises:
        ConfigError: An argument is wrong, no file matches, a folder holds a `DatasetDict`, or
            pyarrow is missing. At first use: the cache folder is needed, and cannot be written.
        SchemaError: A saved dataset lacks a shard. At first use: a file is cut short or is not
            Arrow, or no file has a column of `fields`. At a read: a record batch is damaged.
        DataLost: At any use: a file has changed or gone since this call.
    """
    files = find(path, storage_options, select_shards)
    return Arrow(files, check_field_names(fields), IndexCache(cache_dir))


class Arrow(ColumnarFiles):
    """The source that `arrow` returns."""

    def _open(self) -> "PieceReader":
        from tqasync.sources._formats.record_batches import RecordBatches

        return RecordBatches(self._files, self._names, self._cache, self._text)

    def __repr__(self) -> str:
        return super().__repr__() if self._files else "the saved dataset"

"""The base of the sources of Parquet and Arrow files."""

import copy
from abc import abstractmethod
from collections.abc import Set
from typing import TYPE_CHECKING

from tqasync._checks import require_pyarrow
from tqasync.sources._base import Chunk, IndexedSource, Indices, Reordering
from tqasync.sources._cache import IndexCache
from tqasync.sources._files import File, show_files
from tqasync.sources._fingerprint import Fingerprinter
from tqasync.sources._shares import Extent, file_extents

if TYPE_CHECKING:
    from tqasync.sources._formats.pieces import PieceReader


class ColumnarFiles(IndexedSource):
    """Files that pyarrow decodes. Their first use imports it, and reads their metadata."""

    _text: Set[str] = frozenset()

    def __init__(self, files: list[File], names: list[str] | None, cache: IndexCache) -> None:
        self._files = files
        require_pyarrow(self)
        self._names = names
        self._cache = cache
        self._groups: PieceReader | None = None

    def __len__(self) -> int:
        return int(self._reader().starts[-1])

    def read(self, rows: Indices) -> Chunk:
        return self._reader().read(rows)

    def order(self, seed: int, start: int, stop: int) -> Reordering:
        return self._reader().order(seed, start, stop)

    def with_text(self, names: Set[str]) -> IndexedSource:
        if not any(key in names for file in self._files for key, _ in file.partition):
            return self
        source = copy.copy(self)
        source._text, source._groups = names, None
        return source

    def extents(self, start: int, stop: int) -> list[Extent]:
        urls = (file.url for file in self._files)
        return file_extents(urls, self._reader().file_starts(), start, stop)

    def fingerprint(self, into: Fingerprinter) -> None:
        into.add_files(self._files)

    @abstractmethod
    def _open(self) -> "PieceReader":
        """Import the format's reader, and make one for the files."""

    def _reader(self) -> "PieceReader":
        if self._groups is None:
            self._groups = self._open()
        return self._groups

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({show_files(self._files)})"

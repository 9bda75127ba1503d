"""Megatron's indexed datasets as a source."""

import numpy as np

from tqasync import _checks as checks
from tqasync._codec.columns import RaggedColumn
from tqasync.errors import ConfigError
from tqasync.sources._base import Chunk, IndexedSource, Indices
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._files import File, Locations, Options, find, matches, show_files, urls_of
from tqasync.sources._formats.megatron_index import MegatronIndex
from tqasync.sources._indexing import route_rows


def megatron(
    prefix: Locations,
    seq_length: int | None = None,
    *,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> "Megatron":
    """The column `tokens` of `prefix.bin` and `prefix.idx`.

    A row is a document, or with `seq_length` the next that many tokens, across documents.
    """
    cache, length = IndexCache(cache_dir), checks.integer_or_none("seq_length", seq_length)
    urls = urls_of(prefix)
    pairs = {url.removesuffix(".idx") + ".bin" for url in urls if url.endswith(".idx")}
    corpora = [
        MegatronIndex(idx, _bin_of(idx), cache)
        for url in urls
        if url not in pairs  # a glob finds both files of a pair
        for idx in matches(f"{url}.idx", storage_options)
        or find(url.removesuffix(".bin").removesuffix(".idx") + ".idx", storage_options)
    ]
    return Megatron(corpora, length)


def _bin_of(idx: File) -> File:
    try:
        return File.at(idx.url.removesuffix(".idx") + ".bin", idx.options)
    except FileNotFoundError:
        raise ConfigError(f"{idx} has no .bin file beside it") from None


class Megatron(IndexedSource):
    """The source that `megatron` returns: the rows of its corpora, one after another."""

    def __init__(self, corpora: list[MegatronIndex], length: int | None) -> None:
        self._corpora = corpora
        self._length = length
        self._starts: Indices | None = None
        # Embeddings and losses take int64, and torch can do little with the usual uint16.
        self._dtype = np.result_type(
            *(np.int64 if corpus.dtype.kind in "iu" else corpus.dtype for corpus in corpora)
        )

    def __len__(self) -> int:
        return int(self._row_starts()[-1])

    def read(self, rows: Indices) -> Chunk:
        parts = list(route_rows(self._row_starts(), rows))
        firsts, stops = np.empty((2, len(rows)), np.int64)
        for part, indices, within in parts:
            firsts[indices], stops[indices] = (
                self._corpora[part].spans(within)
                if self._length is None
                else (within * self._length, (within + 1) * self._length)
            )
        offsets = np.append(0, np.cumsum(stops - firsts))
        values = np.empty(offsets[-1], self._dtype)
        for part, indices, _ in parts:
            self._corpora[part].copy(firsts[indices], stops[indices], values, offsets[indices])
        tokens = values.reshape(len(rows), -1) if self._length else RaggedColumn(values, offsets)
        return Chunk({"tokens": tokens}, None, len(rows))

    def _row_starts(self) -> Indices:
        """The row at which each corpus starts, followed by the total."""
        if self._starts is None:
            counts = [0]
            for corpus in self._corpora:
                tokens = corpus.tokens()  # which checks the files before anything is fed
                counts.append(tokens // self._length if self._length else corpus.documents)
            self._starts = np.cumsum(counts)
        return self._starts

    def __repr__(self) -> str:
        return f"megatron({show_files(self._corpora)})"

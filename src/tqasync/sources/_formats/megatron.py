"""Megatron's indexed datasets as a source, and the reader of each pair of files."""

import os
import struct
from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tqasync import _checks as checks
from tqasync._codec.columns import RaggedColumn
from tqasync._schema import OBJECTS, Field
from tqasync.errors import ConfigError, SchemaError
from tqasync.sources._base import Chunk, IndexedSource, Indices
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._fields import column_of, infer_field
from tqasync.sources._files import (
    File,
    Locations,
    Options,
    find,
    find_each,
    is_found,
    map_file,
    matches,
    partition_columns,
    show_files,
    urls_of,
)
from tqasync.sources._fingerprint import Fingerprinter
from tqasync.sources._indexing import route_rows
from tqasync.sources._shares import Extent, file_extents

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_SCAN_SEQUENCES = 1 << 16


def megatron(
    prefix: Locations,
    seq_length: int | None = None,
    *,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> "Megatron":
    """A source of Megatron's indexed datasets, with the column `tokens`.

    Integer tokens come as int64. The first use, `len` included, checks and indexes the files.

    Args:
        prefix: The path of a `.bin` and an `.idx` file, with either suffix or none. It may also be
            a folder, a glob, an fsspec URL, or a list of them.
        seq_length: The tokens in a row, taken across the documents of one pair of files, whose
            leftover tokens are dropped. Without it, a row is a document.
        cache_dir: The folder for indexes, and for copies of remote files. By default
            `TQASYNC_CACHE_DIR`, or else `tqasync` in the user's cache folder.
        storage_options: Arguments for the fsspec file system of a URL.

    Raises:
        ConfigError: An argument is wrong, or a file is missing. At first use: the cache folder
            cannot be written.
        SchemaError: An `.idx` file is truncated, or is not of version 1 of the format. At first
            use: its tables are damaged, or its `.bin` file is too short.
        DataLost: At any use: a file has changed or gone since this call.
    """
    cache, length = IndexCache(cache_dir), checks.integer_or_none("seq_length", seq_length)
    corpora = find_corpora(prefix, cache, storage_options)
    return Megatron(corpora, length, partition_columns([corpus.file for corpus in corpora]))


def find_corpora(prefix: Locations, cache: IndexCache, options: Options) -> list["MegatronIndex"]:
    """The pairs of files that `prefix` stands for."""
    if is_found(prefix):
        files = prefix
    else:
        urls = urls_of(prefix)
        paired = {url.removesuffix(".idx") + ".bin" for url in urls if url.endswith(".idx")}
        files = find_each(
            prefix if isinstance(prefix, str | os.PathLike) else urls,  # an iterator is used up
            lambda url: [] if url in paired else _files_at(url, options),
        )
    named = {file.url for file in files if file.url.endswith(".idx")}
    indexes = [
        file if file.url in named else _beside(file, ".idx")
        for file in files
        if file.url in named or f"{_prefix_of(file)}.idx" not in named  # a pair is read once
    ]
    return [MegatronIndex(idx, _beside(idx, ".bin"), cache) for idx in indexes]


def _files_at(url: str, options: Options) -> list[File]:
    """The files that a prefix, either file's name, a glob or a folder stands for."""
    index = f"{url.removesuffix('.bin').removesuffix('.idx')}.idx"
    return matches(f"{url}.idx", options) or matches(index, options) or find(url, options)


def _prefix_of(file: File) -> str:
    return file.url.removesuffix(".bin").removesuffix(".idx")


def _beside(file: File, suffix: str) -> File:
    """The other file of a pair."""
    try:
        return replace(File.at(_prefix_of(file) + suffix, file.options), partition=file.partition)
    except FileNotFoundError:
        raise ConfigError(f"{file} has no {suffix} file beside it") from None


class Megatron(IndexedSource):
    """The source that `megatron` returns: the rows of its corpora, one after another."""

    _partitions: Mapping[str, tuple[list[Any], Field]] = MappingProxyType({})  # for old pickles

    def __init__(
        self, corpora: list["MegatronIndex"], length: int | None, partitions: dict[str, list[Any]]
    ) -> None:
        self._corpora = corpora
        self._partitions = {
            key: (values, infer_field(values) or OBJECTS)
            for key, values in partitions.items()
            if key != "tokens"
        }
        self._length = length
        self._starts: Indices | None = None
        self._dtype = np.result_type(*(corpus.row_dtype for corpus in corpora))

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
        columns: dict[str, Any] = {"tokens": tokens}
        for key, (by_corpus, field) in self._partitions.items():
            corpora = self._row_starts().searchsorted(rows, "right") - 1
            columns[key] = column_of([by_corpus[corpus] for corpus in corpora.tolist()], field)
        return Chunk(columns, None, len(rows))

    def with_text(self, names: Set[str]) -> IndexedSource:
        partitions = partition_columns([corpus.file for corpus in self._corpora], names)
        return Megatron(self._corpora, self._length, partitions)

    def extents(self, start: int, stop: int) -> list[Extent]:
        urls = (corpus.file.url for corpus in self._corpora)
        return file_extents(urls, self._row_starts(), start, stop)

    def fingerprint(self, into: Fingerprinter) -> None:
        into.add("sequence length", self._length)
        into.add_files([file for corpus in self._corpora for file in corpus.files])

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


class _Paths(NamedTuple):
    idx: Path
    bin: Path
    starts: Path


class MegatronIndex:
    """One corpus: tokens in a .bin file, and the extents of its sequences in an .idx file.

    All sequences, end to end in the order of the .idx, make one stream of tokens.
    """

    def __init__(self, idx: File, bin: File, cache: IndexCache) -> None:
        self._idx, self._bin, self._cache = idx, bin, cache
        self._paths: _Paths | None = None
        with idx.open() as file:
            header = file.read(_HEADER.size)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise SchemaError(f"{idx} is not a Megatron index: it does not start with {_MAGIC!r}")
        self._require_size(_HEADER.size)
        _, version, code, self.sequences, self._bounds = _HEADER.unpack(header)
        if version != 1:
            raise SchemaError(f"{idx} has version {version}, and only version 1 can be read")
        if code not in _DTYPES:
            raise SchemaError(f"{idx} is damaged: {code} is not the code of a dtype")
        self._require_size(_HEADER.size + 12 * self.sequences + 8 * self._bounds)
        self.dtype = np.dtype(_DTYPES[code])
        # Embeddings and losses take int64, and torch can do little with the usual uint16.
        self.row_dtype = np.dtype(np.int64) if self.dtype.kind in "iu" else self.dtype
        self.documents: int = max(self._bounds - 1, 0)

    @property
    def file(self) -> File:
        """The .idx file."""
        return self._idx

    @property
    def files(self) -> tuple[File, File]:
        return self._idx, self._bin

    def __reduce__(self) -> tuple[Any, ...]:
        return MegatronIndex, (self._idx, self._bin, self._cache)  # another host has its own paths

    def tokens(self) -> int:
        return int(map_file(self._prepare().starts).view("<i8")[-1])

    def sequence_starts(self, sequences: Indices) -> Indices:
        """Where in the stream these sequences start. The one after the last starts at its end."""
        return map_file(self._prepare().starts).view("<i8")[sequences]

    def spans(self, documents: Indices) -> tuple[Indices, Indices]:
        """Where in the stream these documents start and stop."""
        paths = self._prepare()
        starts, bounds = map_file(paths.starts).view("<i8"), self._tables(paths.idx)[2]
        return starts[bounds[documents]], starts[bounds[documents + 1]]

    def copy(self, firsts: Indices, stops: Indices, into: NDArray[Any], targets: Indices) -> None:
        """Copy these spans of the token stream to these offsets of `into`."""
        paths = self._prepare()
        starts, pointers = map_file(paths.starts).view("<i8"), self._tables(paths.idx)[1]
        data, width = map_file(paths.bin), self.dtype.itemsize
        sequences = starts.searchsorted(firsts, "right") - 1
        for first, stop, target, sequence in np.stack(
            [firsts, stops, targets, sequences], 1
        ).tolist():
            while first < stop:
                count = min(stop, starts.item(sequence + 1)) - first
                offset = pointers.item(sequence) + (first - starts.item(sequence)) * width
                into[target : target + count] = np.frombuffer(data, self.dtype, count, offset)
                first, target, sequence = first + count, target + count, sequence + 1

    def _require_size(self, size: int) -> None:
        if self._idx.size < size:
            raise SchemaError(
                f"{self._idx} is truncated: it has {self._idx.size} bytes and needs {size}. "
                "Copy or make it again"
            )

    def _tables(self, path: Path) -> tuple[NDArray[np.int32], Indices, Indices]:
        """Each sequence's length and byte offset, and the sequences at which documents start."""
        data, count = map_file(path), self.sequences
        return (
            np.frombuffer(data, "<i4", count, _HEADER.size),
            np.frombuffer(data, "<i8", count, _HEADER.size + 4 * count),
            np.frombuffer(data, "<i8", self._bounds, _HEADER.size + 12 * count),
        )

    def _prepare(self) -> _Paths:
        """Local paths of both files, and of the sequences' starts, which are built if missing."""
        files = self._idx, self._bin
        if self._paths is None or not self._paths.starts.exists():
            idx, bin = (file.on_disk(self._cache) for file in files)
            key = [self._idx.identity(), self._bin.size]
            entry = self._cache.entry("megatron", key, lambda folder: self._build(idx, folder))
            self._paths = _Paths(idx, bin, entry.folder / "starts")
        for file in files:
            if file.is_local:
                file.check()
        return self._paths

    def _build(self, idx: Path, folder: Path) -> None:
        """Check the whole .idx, and note where in the stream each sequence starts."""
        total = 0
        with (folder / "starts").open("wb") as out:
            out.write(bytes(8))
            for first in range(0, self.sequences, _SCAN_SEQUENCES):
                lengths, pointers = (
                    table[first : first + _SCAN_SEQUENCES].astype("<i8")
                    for table in self._tables(idx)[:2]
                )
                if min(lengths.min(), pointers.min()) < 0:
                    raise SchemaError(f"{self._idx} is damaged: a length or an offset is negative")
                if (pointers > self._bin.size - lengths * self.dtype.itemsize).any():
                    raise SchemaError(
                        f"{self._bin} is truncated, or does not belong to {self._idx}, which has "
                        f"sequences beyond its {self._bin.size} bytes"
                    )
                ends = total + lengths.cumsum()
                out.write(ends.astype("<i8").tobytes())
                total = int(ends[-1])
        bounds = self._tables(idx)[2]
        ends_fit = bounds[:1].sum() == 0 and bounds[-1:].sum() == self.sequences
        if not ends_fit or any(
            (np.diff(self._tables(idx)[2][first : first + _SCAN_SEQUENCES + 1]) < 0).any()
            for first in range(0, self._bounds, _SCAN_SEQUENCES)
        ):
            raise SchemaError(
                f"{self._idx} is damaged: its documents' boundaries do not rise from 0 to its "
                f"{self.sequences} sequences"
            )

    def __repr__(self) -> str:
        return repr(self._idx).removesuffix(".idx")

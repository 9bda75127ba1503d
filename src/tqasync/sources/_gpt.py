"""`gpt`, which gives the pre-training samples of Megatron's GPT dataset builder."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqasync import _checks as checks
from tqasync.errors import ConfigError
from tqasync.sources._base import Chunk, IndexedSource, Indices
from tqasync.sources._blend import Blend, parse_list
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._files import Options, map_file
from tqasync.sources._fingerprint import Fingerprinter
from tqasync.sources._formats.megatron import MegatronIndex, find_corpora
from tqasync.sources._shares import PART_NAMES, Extent, Share, normalise, parse_shares
from tqasync.sources._splits import Split

# Both are Megatron's, and decide the order:
_SURPLUS = 0.005  # of samples that each corpus of a blend prepares beyond its quota
_MIXED_LAST_EPOCH = 0.8  # a last epoch that is used less than this is shuffled by itself

_SCAN_SEQUENCES = 1 << 20


def gpt(
    data_path: str | os.PathLike[str] | Iterable[str | os.PathLike[str] | float],
    seq_length: int,
    *,
    split: str | Iterable[float],
    sizes: Iterable[int | None] | None = None,
    seed: int = 1234,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> Split:
    """The train, valid and test samples of Megatron's GPT builder, in the same order.

    Each corpus is split first. A part's documents are shuffled and cut into samples, the samples
    are shuffled, and then the corpora are blended. A row has the columns `tokens` and `labels`: the
    first and the last `seq_length` of `seq_length + 1` tokens.

    Args:
        data_path: The prefix of a `.bin` and an `.idx` file, or Megatron's `--data-path`: a list
            of prefixes, with a weight before each of them or before none.
        seq_length: The tokens in a sample.
        split: The shares of train, valid and test, as for `tqasync.split`.
        sizes: The samples wanted of each part, which may come out larger. A size that is None or
            left out gives one epoch, and so does any size for several corpora without weights.
        seed: The seed of both shuffles.
        cache_dir: The folder for indexes, and for copies of remote files. By default
            `TQASYNC_CACHE_DIR`, or else `tqasync` in the user's cache folder.
        storage_options: Arguments for the fsspec file system of a URL.

    Returns:
        The named tuple `(train, valid, test)`. A part is None if its share is zero, or if it is a
        blend of size zero.

    Raises:
        ConfigError: An argument is wrong, a file is missing, or a part has too few tokens for a
            sample.
        SchemaError: A corpus is damaged. Each is checked and indexed now.
    """
    length = checks.integer("seq_length", seq_length)
    shares, wanted = parse_shares(split), _check_sizes(sizes)
    if (seed := checks.integer("seed", seed, least=0)) >> 32:
        raise ConfigError(f"seed must be below 2**32, as Megatron's is, not {seed}")
    if isinstance(data_path, str) and re.match(r"[\d.]+\s+\S+\s+[\d.]+\s+\S", data_path):
        raise ConfigError(f"data_path={data_path!r} is one string: give its words as a list")
    listed = [os.fspath(data_path)] if isinstance(data_path, str | os.PathLike) else data_path
    prefixes, given = parse_list("data_path", listed)
    if not prefixes:
        raise ConfigError("data_path is empty: give it the prefix of at least one corpus")
    weights = None if given is None else normalise("weights", given).tolist()

    cache, corpora = IndexCache(cache_dir), []
    for prefix in prefixes:
        found = find_corpora(prefix, cache, storage_options)
        if weights and len(found) != 1:
            raise ConfigError(
                f"data_path has one weight for {len(found)} corpora, from {found[0]!r} on: "
                "name each corpus with a weight of its own"
            )
        corpora += [GPTSamples(each, range(each.sequences), length, seed, cache) for each in found]
    return Split(
        *(
            share and _build_part(corpora, weights, share, size, cache_dir)
            for share, size in zip(shares, wanted, strict=True)
        )
    )


def _check_sizes(sizes: Iterable[int | None] | None) -> list[int | None]:
    listed = [] if sizes is None else checks.list_of("sizes", sizes)
    if len(listed) > len(PART_NAMES):
        raise ConfigError(f"sizes has three numbers at most (train, valid, test), not {listed}")
    listed += [None] * (len(PART_NAMES) - len(listed))
    return [None if size is None else checks.integer("a size", size, least=0) for size in listed]


def _build_part(
    corpora: list["GPTSamples"],
    weights: list[float] | None,
    share: Share,
    size: int | None,
    cache_dir: Folder,
) -> IndexedSource | None:
    """One corpus's share, or the blend of every corpus's share."""
    parts = [corpus.part(share) for corpus in corpora]
    is_blend = len(parts) > 1 or weights is not None
    if not is_blend:
        parts = [replace(parts[0], size=size)]
    elif size == 0:
        return None
    elif size and weights:
        quotas = [math.ceil(size * weight) for weight in weights]
        parts = [
            replace(part, size=math.ceil(quota * (1 + _SURPLUS)))
            for part, quota in zip(parts, quotas, strict=True)
        ]
        size = sum(quotas)
    elif size:
        size = min(size, sum(map(len, parts)))
    for part, weight in zip(parts, weights or [1.0] * len(parts), strict=True):
        if weight and not len(part):
            raise ConfigError(
                f"the {share.name} share of {part.corpus!r} has {part.tokens} tokens, and a sample "
                f"needs {part.seq_length + 1}: make the share larger, or 0"
            )
    return Blend(parts, weights, size, cache_dir=cache_dir) if is_blend else parts[0]


@dataclass(eq=False, repr=False)
class GPTSamples(IndexedSource):
    """The samples of some sequences of one corpus, in as many epochs as `size` samples need.

    The sequences of all epochs are shuffled and joined into one stream of tokens. Sample n starts
    at its token `n * seq_length`, and the rows are those samples, shuffled.
    """

    corpus: MegatronIndex
    sequences: range
    seq_length: int
    seed: int
    cache: IndexCache
    size: int | None = None
    _folder: Path | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_folder": None}  # another host has its own paths

    @cached_property
    def tokens(self) -> int:
        """The tokens of one epoch."""
        ends = np.array([self.sequences.start, self.sequences.stop])
        return int(np.diff(self.corpus.sequence_starts(ends))[0])

    def __len__(self) -> int:
        return self._samples_in(self._epochs)

    def read(self, rows: Indices) -> Chunk:
        folder, width = self._index_folder(), self.seq_length + 1
        samples, starts, sequences = (
            map_file(folder / name).view("<i8") for name in ("samples", "starts", "sequences")
        )
        # A piece is what one row takes from one sequence. Its ends are offsets in the stream.
        row_starts = samples[rows] * self.seq_length
        first, last = starts.searchsorted([row_starts, row_starts + self.seq_length], "right") - 1
        counts = last - first + 1
        row = np.repeat(np.arange(len(rows)), counts)
        places = np.arange(len(row)) + (first - (counts.cumsum() - counts))[row]
        begins = np.maximum(starts[places], row_starts[row])
        ends = np.minimum(starts[places + 1], row_starts[row] + width)
        to_corpus = self.corpus.sequence_starts(sequences[places]) - starts[places]

        text = np.empty((len(rows), width), self.corpus.row_dtype)
        targets = row * width + begins - row_starts[row]
        self.corpus.copy(begins + to_corpus, ends + to_corpus, text.reshape(-1), targets)
        return Chunk({"tokens": text[:, :-1].copy(), "labels": text[:, 1:].copy()}, None, len(rows))

    def fingerprint(self, into: Fingerprinter) -> None:
        into.add("seq_length", self.seq_length)
        into.add("seed of the samples", self.seed)
        into.add("sequences", f"{self.sequences.start} to {self.sequences.stop}")
        into.add("epochs", f"{self._epochs}, with {self._mixed_epochs} shuffled together")
        into.add_files(self.corpus.files)

    def extents(self, start: int, stop: int) -> list[Extent]:
        return [Extent(self.corpus.file.url, self.sequences)] if start < stop else []

    def repeats_rows(self) -> bool:
        """Even within one epoch, two samples may have parts of one document."""
        return True

    def part(self, share: Share) -> "GPTSamples":
        cut = share.of(len(self.sequences))
        size = self.size and len(share.of(self.size))
        return replace(self, sequences=self.sequences[cut.start : cut.stop], size=size)

    @property
    def _epochs(self) -> int:
        if not self.size or not self.tokens:
            return 1
        return -(-(self.size * self.seq_length + 1) // self.tokens)

    @property
    def _mixed_epochs(self) -> int:
        """The epochs that are shuffled together: all, or all but the last.

        A run that stops early in the last epoch then still sees all of the others.
        """
        if self.size is None or self._epochs == 1:
            return 1
        in_last = self.size - self._samples_in(self._epochs - 1)
        return self._epochs - (in_last < int(_MIXED_LAST_EPOCH * self._samples_in(1)))

    def _samples_in(self, epochs: int) -> int:
        return max(epochs * self.tokens - 1, 0) // self.seq_length

    def _index_folder(self) -> Path:
        """The index's folder in the cache, where it is built if it is missing."""
        if self._folder is None or not self._folder.exists():
            key = [self.corpus.file.identity(), self.sequences.start, self.sequences.stop]
            key += [self.seq_length, self.seed, self._epochs, self._mixed_epochs]
            self._folder = self.cache.entry("gpt", key, self._build).folder
        return self._folder

    def _build(self, folder: Path) -> None:
        """Write the order of the sequences, where each starts in the stream, and that of the rows.

        `RandomState` gives the same shuffles in every release of NumPy.
        """
        random, mixed = np.random.RandomState(self.seed), self._mixed_epochs
        epoch = np.arange(self.sequences.start, self.sequences.stop, dtype="<i8")
        sequences = np.tile(epoch, self._epochs)
        _shuffle_apart(random, sequences, mixed * len(epoch))
        sequences.tofile(folder / "sequences")

        with (folder / "starts").open("wb") as starts:
            ends = np.zeros(1, "<i8")
            starts.write(ends.tobytes())
            for first in range(0, len(sequences), _SCAN_SEQUENCES):
                some = sequences[first : first + _SCAN_SEQUENCES]
                begins, stops = self.corpus.sequence_starts(np.stack([some, some + 1]))
                ends = ends[-1] + (stops - begins).cumsum()
                starts.write(ends.astype("<i8").tobytes())

        samples = np.arange(len(self), dtype="<i8")
        _shuffle_apart(random, samples, self._samples_in(mixed))
        samples.tofile(folder / "samples")

    def __repr__(self) -> str:
        return f"gpt({self.corpus!r}, sequences {self.sequences.start}:{self.sequences.stop})"


def _shuffle_apart(random: np.random.RandomState, values: NDArray[Any], cut: int) -> None:
    """Shuffle the values before `cut` in place, and then the others."""
    random.shuffle(values[:cut])
    random.shuffle(values[cut:])

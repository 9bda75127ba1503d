"""Takes fingerprints of sources and checksums of batches, to tell whether a resume is exact.

Both depend on values alone: never on a path, a file's times, an object's address or its `repr`.
Saved states hold the results, so a change to what is hashed needs a new name for that entry.
"""

import copy
import sys
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import MsgspecError, msgpack
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tqasync.sources._dataset_state import DatasetState
from tqasync.sources._files import File

# What one source may read. The sources of a blend divide the first two among themselves.
_STORED_ROWS = 256
_FILES = 16
_FEW_ROWS = 8  # of those that take work to make

_COLUMNS = 8
_WHOLE_FILE = 1 << 18  # bytes
_FILE_BLOCK = 4096
_ARRAY_ITEMS = 1024

SAMPLING_SECONDS = 2.0
"""After this long, no further table or dataset is sampled."""


class _Dataset(NamedTuple):
    owner: str
    items: Sized
    row: Callable[[int], Mapping[Any, Any]]


class Fingerprinter:
    """Collects what a source knows of its data, under the names that an error would use.

    A user's dataset is only noted. `sample_datasets` reads it, where the caller finds that safe.
    """

    def __init__(self, *, only_datasets: bool = False) -> None:
        """With `only_datasets`, it reads no file, list or table."""
        self._only_datasets = only_datasets
        self.exact: dict[str, str] = {}
        self.datasets: list[_Dataset] = []
        self._deadline = time.monotonic() + SAMPLING_SECONDS
        self._owner = ""
        self._peers = 1

    def within(self, name: str, peers: int = 1) -> Self:
        """A fingerprinter for a source inside this one, where `peers` sources are to be added."""
        inner = copy.copy(self)
        inner._owner, inner._peers = f" of {name}{self._owner}", self._peers * peers
        return inner

    def add(self, name: str, value: object) -> None:
        """Add a value that errors show."""
        self.exact[name + self._owner] = str(value)

    def add_hash(self, name: str, value: object) -> None:
        self.add(name, f"#{xxh3_64_hexdigest(_encode(value))}")

    def add_files(self, files: Sequence[File]) -> None:
        """Add every file's size and `key=value` folders, and some bytes of some files."""
        self.add("number of files", len(files))
        self.add_hash("sizes or order of files", [(file.size, file.partition) for file in files])
        chosen = [files[n] for n in spread(len(files), max(_FILES // self._peers, 1))]
        if not self._only_datasets and all(file.is_seekable for file in chosen):
            with suppress(Exception):  # of any file system; reading the rows reports it
                self.add_hash("contents of files", [_sample_bytes(file) for file in chosen])

    def add_rows(self, rows: Sequence[Any]) -> None:
        """Add a sample of rows that lie in memory."""
        if not self._only_datasets:
            chosen = spread(len(rows), max(_STORED_ROWS // self._peers, _FEW_ROWS))
            self.add_hash("sampled rows", [_encode(rows[n]) for n in chosen])

    def add_table(self, count: int, read: Callable[[list[int]], Mapping[Any, Any]]) -> None:
        """Add a sample of `count` rows, of which `read` always gives the same columns."""
        if count and not self._only_datasets and time.monotonic() < self._deadline:
            with suppress(Exception):  # the feed reports it, when it comes to that row
                columns = read(spread(count, _FEW_ROWS))
                for name in sorted(columns, key=str)[:_COLUMNS]:
                    self.add_hash(f"sampled rows in column {name!r}", _sample_column(columns[name]))

    def add_dataset(self, items: Sized, row: Callable[[int], Mapping[Any, Any]]) -> None:
        """Note a dataset whose rows a user's code makes on demand."""
        self.datasets.append(_Dataset(self._owner, items, row))

    def sample_datasets(self) -> dict[str, str]:
        """Sample each noted dataset's rows, for as long as there is time."""
        deadline, sampled = time.monotonic() + SAMPLING_SECONDS, {}
        for dataset in self.datasets:
            with suppress(Exception):  # the feed reports it, when it comes to that row
                sampled.update(_sample_dataset(dataset, deadline))
        return sampled


def batch_checksum(columns: Mapping[str, Any], rows: int) -> int:
    """A number above 0 that stands for a batch's length and a sample of its values.

    A column of only None does not count: whether a batch has it depends on the rows read before.
    """
    samples = {name: _sample_column(column) for name, column in columns.items()}
    present = {
        name: sample
        for name, sample in samples.items()
        if type(sample) is not list or any(value is not None for value in sample)
    }
    return xxh3_64_intdigest(_encode(present), seed=rows) % (2**53 - 1) + 1


def spread(count: int, most: int) -> list[int]:
    """At most `most` indices below `count`, evenly spaced from the first to the last."""
    if count <= most:
        return list(range(count))
    return [n * (count - 1) // max(most - 1, 1) for n in range(most)]


def _sample_column(column: Any) -> Any:
    if _is_array(column) and not getattr(column, "is_nested", False):
        return column
    return [column[n] for n in spread(len(column), _FEW_ROWS)]


def _sample_bytes(file: File) -> list[bytes]:
    if file.size <= _WHOLE_FILE:
        return file.read_ranges([(0, file.size)])
    starts = spread(file.size - _FILE_BLOCK + 1, 3)
    return file.read_ranges([(start, start + _FILE_BLOCK) for start in starts])


def _sample_dataset(dataset: _Dataset, deadline: float) -> dict[str, str]:
    """Hash a few rows column by column, and leave out whatever may be random.

    Each row is read twice. A column is left out if the two differ, and so are all if reading draws
    from a generator. The dataset's generators and counters are then put back.
    """
    state, chosen = DatasetState(dataset.items), spread(len(dataset.items), _FEW_ROWS)
    if state.has_iterator:
        return {}
    readings, counted, is_random = [], None, False
    for position in chosen:
        if is_random or time.monotonic() > deadline:
            break
        first, before = _hash_cells(dataset.row(position)), state.numbers()
        readings.append((first, _hash_cells(dataset.row(position))))
        counted = before, state.numbers()
        # After the deadline the caller has gone on, and may be the one that draws.
        is_random = time.monotonic() < deadline and state.undo_draws()
    if counted:
        state.undo_counts(*counted)
    if is_random or time.monotonic() > deadline:
        return {}
    found = {}
    for name in sorted({name for pair in readings for cells in pair for name in cells})[:_COLUMNS]:
        hashes = [first.get(name, "-") for first, _ in readings]
        if hashes == [second.get(name, "-") for _, second in readings]:
            found[f"sampled rows in column {name}{dataset.owner}"] = " ".join(hashes)
    return found


def _hash_cells(row: Mapping[Any, Any]) -> dict[str, str]:
    return {repr(name): xxh3_64_hexdigest(_encode(value))[:4] for name, value in row.items()}


def _encode(value: Any) -> bytes:
    """Bytes that are equal for equal values, in any process. Some unequal values share them."""
    try:
        return msgpack.encode(value, enc_hook=_plain, order="sorted")
    except (MsgspecError, TypeError, ValueError, OverflowError, RuntimeError):
        if isinstance(value, Mapping):  # so that one odd column does not hide the others
            return b"".join(sorted(_encode([name]) + _encode([value[name]]) for name in value))
        return b""


def _plain(value: Any) -> Any:
    """What stands for a value that MessagePack lacks: an array's items, or None."""
    if isinstance(value, np.generic):
        return value.item() if value.dtype.kind in "biufSU" else None
    if _is_array(value):
        return tuple(value.shape), _sample_items(value)
    if isinstance(value, Mapping):
        return dict(value.items())
    return next((kind(value) for kind in (int, float, str) if isinstance(value, kind)), None)


def _sample_items(array: Any) -> bytes | list[Any]:
    """Evenly spaced items of an array or a tensor. An odd stride suits rows of even width."""
    flat = array.reshape(-1)
    items = flat[:: len(flat) // _ARRAY_ITEMS | 1]
    if not isinstance(items, np.ndarray):  # NumPy lacks some of torch's floats
        items = (items.double() if items.is_floating_point() else items).numpy(force=True)
    if items.dtype.kind not in "biuf":
        return list(items.tolist())
    return bytes(items.astype("<f8" if items.dtype.kind == "f" else "<i8").tobytes())


def _is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, (np.ndarray, torch.Tensor) if torch else np.ndarray)

"""Arithmetic on row indices: seeded shuffles, and routing rows to the parts that hold them.

The shuffles take no memory for each row, and are the same with every release of NumPy.
"""

from collections.abc import Iterator
from math import isqrt
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

Indices: TypeAlias = NDArray[np.int64]

_ROUNDS = 4
_ODD, _OTHER_ODD = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_HALF = np.uint64(32)


def derive_seed(seed: int, *path: int) -> int:
    """Derive an independent seed for the part that `path` names."""
    return xxh64_intdigest(repr([int(part) for part in (seed, *path)]).encode())


class Permutation:
    """A seeded bijection on `range(size)`.

    Indices lie on a nearly square grid. A Feistel network slides its rows and columns alternately,
    and is applied again to whatever lands on the few cells past the end.
    """

    def __init__(self, size: int, seed: int) -> None:
        width = isqrt(size) + 1
        self._size = size
        self._width, self._height = np.uint64(width), np.uint64(size // width + 1)
        self._keys = np.array([derive_seed(seed, i) for i in range(2 * _ROUNDS)], np.uint64)

    def __call__(self, rows: Indices) -> Indices:
        moved = self._feistel(rows.astype(np.uint64))
        while (outside := moved >= self._size).any():
            moved[outside] = self._feistel(moved[outside])
        return moved.astype(np.int64)

    def _feistel(self, cells: NDArray[np.uint64]) -> NDArray[np.uint64]:
        y, x = np.divmod(cells, self._width)
        for across, down in self._keys.reshape(-1, 2):
            x = (x + _scramble(y + across)) % self._width
            y = (y + _scramble(x + down)) % self._height
        moved: NDArray[np.uint64] = y * self._width + x
        return moved


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = values * _ODD
    return ((values ^ (values >> _HALF)) * _OTHER_ODD) >> _HALF


class Windowed:
    """A shuffle for rows that are read a run at a time, which mixes `width` runs at once."""

    def __init__(self, starts: Indices, sizes: Indices, width: int, seed: int) -> None:
        self._starts = starts
        self._seed = seed
        self._runs = np.concatenate([[0], sizes.cumsum()])
        self._windows = np.append(self._runs[:-1:width], self._runs[-1])

    def __call__(self, rows: Indices) -> Indices:
        mixed = np.empty_like(rows)
        for window, at, within in route_rows(self._windows, rows):
            start, stop = self._windows[window : window + 2].tolist()
            mixed[at] = start + Permutation(stop - start, derive_seed(self._seed, window))(within)
        runs = self._runs.searchsorted(mixed, "right") - 1
        found: Indices = self._starts[runs] + mixed - self._runs[runs]
        return found


def is_range(rows: Indices) -> bool:
    """Whether each of these rows follows the one before."""
    first = int(rows[0])
    return rows.tobytes() == np.arange(first, first + len(rows)).tobytes()  # the fastest test


def group_indices(parts: NDArray[Any]) -> Iterator[tuple[int, Indices]]:
    """Yield each distinct value of `parts`, in ascending order, with the indices that hold it."""
    if (parts == parts[0]).all():
        yield int(parts[0]), np.arange(len(parts))
        return
    indices = np.argsort(parts, kind="stable")
    for run in np.split(indices, np.flatnonzero(np.diff(parts[indices])) + 1):
        yield int(parts[run[0]]), run


def route_rows(starts: Indices, rows: Indices) -> Iterator[tuple[int, Indices, Indices]]:
    """Route rows to parts that begin at `starts`: files, pieces of a file, or a blend's phases.

    Yields each part, the indices in `rows` that fall in it, and those rows counted from its start.
    """
    for part, indices in group_indices(starts.searchsorted(rows, "right") - 1):
        yield part, indices, rows[indices] - starts[part]

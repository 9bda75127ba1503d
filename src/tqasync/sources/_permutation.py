"""Seeded orders that take no memory for each row, and are the same with every release of NumPy."""

from math import isqrt

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from tqasync.sources._routing import located

_ROUNDS = 4
_ODD, _OTHER_ODD = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_HALF = np.uint64(32)


def derive(seed: int, *path: int) -> int:
    """A seed for one part of something seeded."""
    return xxh64_intdigest(repr([int(it) for it in (seed, *path)]).encode())


class Permutation:
    """Maps `range(size)` onto itself.

    Positions lie on a nearly square grid. A Feistel network slides its rows and columns in turn,
    and moves again whatever lands on the few cells past the end.
    """

    def __init__(self, size: int, seed: int) -> None:
        width = isqrt(size) + 1
        self._size = size
        self._width, self._height = np.uint64(width), np.uint64(size // width + 1)
        self._keys = np.array([derive(seed, i) for i in range(2 * _ROUNDS)], np.uint64)

    def __call__(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        moved = self._move(positions.astype(np.uint64))
        while (outside := moved >= self._size).any():
            moved[outside] = self._move(moved[outside])
        return moved.astype(np.int64)

    def _move(self, cells: NDArray[np.uint64]) -> NDArray[np.uint64]:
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
    """A shuffle for rows that are read a run at a time: it mixes `width` of the runs in turn."""

    def __init__(
        self, starts: NDArray[np.int64], sizes: NDArray[np.int64], width: int, seed: int
    ) -> None:
        self._starts = starts
        self._seed = seed
        self._runs = np.concatenate([[0], sizes.cumsum()])
        self._windows = np.append(self._runs[:-1:width], self._runs[-1])

    def __call__(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        mixed = np.empty_like(positions)
        for window, places, within in located(self._windows, positions):
            start, stop = self._windows[window : window + 2].tolist()
            mixed[places] = start + Permutation(stop - start, derive(self._seed, window))(within)
        runs = self._runs.searchsorted(mixed, "right") - 1
        rows: NDArray[np.int64] = self._starts[runs] + mixed - self._runs[runs]
        return rows

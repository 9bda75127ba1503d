"""Weights from which to draw in proportion, in logarithmic time."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FAN = 32  # a wide tree has few levels, and so few NumPy calls


class SumTree:
    """Each node is summed afresh from its children, so rounding errors never build up."""

    def __init__(self, leaves: int = _FAN) -> None:
        self._levels = [np.zeros(0)]  # the leaves first
        self._grow(leaves)

    @property
    def leaves(self) -> int:
        """How many slots it has room for, on which the outcome of a draw depends."""
        return len(self._levels[0])

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def get(self, slots: ArrayLike) -> NDArray[np.float64]:
        return self._levels[0][np.asarray(slots, np.intp)]

    def set(self, slots: ArrayLike, weights: ArrayLike) -> None:
        nodes = np.asarray(slots, np.intp)
        if not len(nodes):
            return
        if nodes.max() >= len(self._levels[0]):
            self._grow(2 * int(nodes.max()))
        self._levels[0][nodes] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            nodes = np.unique(nodes // _FAN)
            parents[nodes] = children.reshape(-1, _FAN)[nodes].sum(axis=1)

    def draw(self, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Slots, with replacement. The total must be above zero."""
        nodes = np.zeros(count, np.intp)
        for level, luck in zip(
            self._levels[::-1], rng.random((len(self._levels), count)), strict=True
        ):
            sums = level.reshape(-1, _FAN)[nodes].cumsum(axis=1)
            # The first child whose running sum reaches a point in (0, total] has some weight.
            point = np.maximum((1 - luck) * sums[:, -1], np.finfo(float).smallest_subnormal)
            nodes = nodes * _FAN + (sums >= point[:, None]).argmax(axis=1)
        return nodes

    def _grow(self, size: int) -> None:
        self._levels = [_padded(self._levels[0], size)]
        while len(self._levels[-1]) > _FAN:
            sums = self._levels[-1].reshape(-1, _FAN).sum(axis=1)
            self._levels.append(_padded(sums, len(sums)))


def _padded(values: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    return np.pad(values, (0, -(-size // _FAN) * _FAN - len(values)))

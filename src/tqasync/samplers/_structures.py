"""The data structures of the built-in samplers: a deque, a priority queue and a sum tree."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tqasync.protocols import Ids
from tqasync.samplers._order import Keys

_MIN_CAPACITY = 1024
_DRAWS_AT_ONCE = 4096  # each takes half a kilobyte while it descends the tree
_FANOUT = 32  # a wide tree has few levels, and so few NumPy calls


class _Tombstones(set[int]):
    """The removed ids that a structure still stores.

    One stays until it is reached, or until tombstones outnumber the rest. It is never added again,
    since a row that is gone is gone for good.
    """

    def kept(self, ids: Ids) -> slice | NDArray[np.bool_]:
        """An index of those of these ids that are not removed."""
        return ~np.isin(ids, np.fromiter(self, np.int64)) if self else slice(None)

    def pop_kept(self, ids: Ids) -> slice | NDArray[np.bool_]:
        """As `kept`, for a few ids that leave the structure and take their tombstones along."""
        reached = _Tombstones(self.intersection(ids.tolist()))
        self.difference_update(reached)
        return reached.kept(ids)


class IdDeque:
    """A deque of row ids, at eight bytes a row, with removal from the middle.

    Every operation takes amortised constant time.
    """

    def __init__(self) -> None:
        self._buffer: Ids = np.empty(_MIN_CAPACITY, np.int64)
        self._head = self._tail = 0
        self._removed = _Tombstones()

    def __len__(self) -> int:
        return self._tail - self._head - len(self._removed)

    def to_array(self) -> Ids:
        ids = self._buffer[self._head : self._tail]
        return ids[self._removed.kept(ids)]

    def append(self, ids: Ids) -> None:
        if self._tail + len(ids) > len(self._buffer):
            self._reallocate(before=0, after=len(ids))
        self._buffer[self._tail : self._tail + len(ids)] = ids
        self._tail += len(ids)

    def prepend(self, ids: Ids) -> None:
        if len(ids) > self._head:
            self._reallocate(before=len(ids) + len(self) // 8, after=0)
        self._buffer[self._head - len(ids) : self._head] = ids
        self._head -= len(ids)

    def remove(self, ids: Ids) -> None:
        if np.array_equal(self._buffer[self._head : self._tail][: len(ids)], ids):
            self._head += len(ids)  # rows mostly leave oldest first
        else:
            self._removed.update(ids.tolist())
        if len(self._removed) >= len(self):
            self._reallocate(before=0, after=0)

    def take(self, count: int) -> Ids:
        """Remove the first ids, up to `count`."""
        if not self._removed:
            start, self._head = self._head, min(self._head + count, self._tail)
            return self._buffer[start : self._head].copy()
        taken = self._buffer[:0].copy()
        while missing := min(count - len(taken), len(self)):
            ids = self._buffer[self._head : self._head + missing]
            self._head += missing
            taken = np.concatenate([taken, ids[self._removed.pop_kept(ids)]])
        return taken

    def _reallocate(self, *, before: int, after: int) -> None:
        ids, self._removed = self.to_array(), _Tombstones()
        self._buffer = np.empty(max(before + 2 * (len(ids) + after), _MIN_CAPACITY), np.int64)
        self._head, self._tail = before, before + len(ids)
        self._buffer[self._head : self._tail] = ids


class SortedRun(NamedTuple):
    """Row ids with their keys, in the order of the keys."""

    keys: Keys
    ids: Ids

    @classmethod
    def of(cls, *runs: "SortedRun") -> Self:
        keys = np.concatenate([run.keys for run in runs])
        order = keys.argsort(kind="stable")
        return cls(keys[order], np.concatenate([run.ids for run in runs])[order])

    def part(self, index: slice | np.ndarray) -> "SortedRun":
        return SortedRun(self.keys[index], self.ids[index])


_EMPTY = SortedRun(np.empty(0), np.empty(0, np.int64))


class SortedRuns:
    """A priority queue of row ids, at sixteen bytes a row, held as a few sorted runs.

    Runs of like size merge.
    """

    def __init__(self) -> None:
        self._runs: list[SortedRun] = []
        self._removed = _Tombstones()
        self._stored = 0

    def __len__(self) -> int:
        return self._stored - len(self._removed)

    def to_run(self) -> SortedRun:
        run = SortedRun.of(_EMPTY, *self._runs)
        return run.part(self._removed.kept(run.ids))

    def add(self, run: SortedRun) -> None:
        self._stored += (size := len(run.ids))
        merging = [run]
        while self._runs and len(self._runs[-1].ids) <= 8 * size:
            merging.insert(0, self._runs.pop())
            size += len(merging[0].ids)
        self._runs.append(SortedRun.of(*merging))

    def remove(self, ids: Ids) -> None:
        self._removed.update(ids.tolist())
        if len(self._removed) > len(self):
            left = self.to_run()
            self._runs, self._removed, self._stored = [left], _Tombstones(), len(left.ids)

    def take(self, count: int, below: float) -> SortedRun:
        """Remove up to `count` rows with the lowest keys, if those are below this one."""
        taken = _EMPTY
        while missing := count - len(taken.ids):
            runs = self._runs
            heads = [run.part(slice(min(missing, run.keys.searchsorted(below)))) for run in runs]
            if not any(len(head.ids) for head in heads):
                break
            first = self._pop_lowest(heads, missing)
            self._stored -= len(first.ids)
            if self._removed:
                first = first.part(self._removed.pop_kept(first.ids))
            taken = SortedRun.of(taken, first) if len(taken.ids) else first
        return taken

    def _pop_lowest(self, heads: list[SortedRun], count: int) -> SortedRun:
        """Remove the lowest `count` of these first rows of each run."""
        keys = np.concatenate([head.keys for head in heads])
        chosen = keys.argsort(kind="stable")[:count]
        owners = np.repeat(range(len(heads)), [len(head.ids) for head in heads])[chosen]
        used = np.bincount(owners, minlength=len(heads)).tolist()
        pairs = zip(self._runs, used, strict=True)
        self._runs = [run.part(slice(n, None)) for run, n in pairs if n < len(run.ids)]
        return SortedRun(keys[chosen], np.concatenate([head.ids for head in heads])[chosen])


class SumTree:
    """Weights by slot, from which to draw in proportion in logarithmic time.

    Each node is summed afresh from its children, so rounding errors never build up.
    """

    def __init__(self, leaves: int = _FANOUT) -> None:
        self._levels = [np.zeros(0)]  # the leaves first
        self._grow(leaves)

    @property
    def leaves(self) -> int:
        """How many slots it has room for, on which the outcome of a draw depends."""
        return len(self._levels[0])

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, slots: ArrayLike, weights: ArrayLike) -> None:
        nodes = np.asarray(slots, np.intp)
        if not len(nodes):
            return
        if nodes.max() >= len(self._levels[0]):
            self._grow(2 * int(nodes.max()))
        self._levels[0][nodes] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            nodes = np.unique(nodes // _FANOUT)
            parents[nodes] = children.reshape(-1, _FANOUT)[nodes].sum(axis=1)

    def draw(self, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Slots, with replacement. The total must be above zero."""
        uniforms = rng.random((len(self._levels), count))
        if count <= _DRAWS_AT_ONCE:
            return self._descend(uniforms)
        parts = np.array_split(uniforms, -(-count // _DRAWS_AT_ONCE), axis=1)
        return np.concatenate(list(map(self._descend, parts)))

    def _descend(self, uniforms: NDArray[np.float64]) -> NDArray[np.intp]:
        """The slot to which each column leads, with a number in [0, 1) for each level."""
        nodes = np.zeros(uniforms.shape[1], np.intp)
        for level, uniform in zip(self._levels[::-1], uniforms, strict=True):
            sums = level.reshape(-1, _FANOUT)[nodes].cumsum(axis=1)
            # The first child whose running sum reaches a point in (0, total] has some weight.
            point = np.maximum((1 - uniform) * sums[:, -1], np.finfo(float).smallest_subnormal)
            nodes = nodes * _FANOUT + (sums >= point[:, None]).argmax(axis=1)
        return nodes

    def _grow(self, size: int) -> None:
        self._levels = [_padded(self._levels[0], size)]
        while len(self._levels[-1]) > _FANOUT:
            sums = self._levels[-1].reshape(-1, _FANOUT).sum(axis=1)
            self._levels.append(_padded(sums, len(sums)))


def _padded(values: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    return np.pad(values, (0, -(-size // _FANOUT) * _FANOUT - len(values)))

"""Row ids in the order of their keys, at sixteen bytes a row."""

from typing import NamedTuple, Self

import numpy as np

from tqasync.protocols import Ids
from tqasync.samplers._order import Keys


class SortedRun(NamedTuple):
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
    """A priority queue of sorted runs. Those of like size merge, so there are only a few.

    A struck id stays until it is reached, or until the struck outnumber the rest. It is never
    added again, since a row that is gone is gone for good.
    """

    def __init__(self) -> None:
        self._runs: list[SortedRun] = []
        self._struck: set[int] = set()
        self._stored = 0

    def __len__(self) -> int:
        return self._stored - len(self._struck)

    def listed(self) -> SortedRun:
        return self._unstruck(SortedRun.of(_EMPTY, *self._runs), self._struck)

    def add(self, run: SortedRun) -> None:
        self._stored += (size := len(run.ids))
        merging = [run]
        while self._runs and len(self._runs[-1].ids) <= 8 * size:
            merging.insert(0, self._runs.pop())
            size += len(merging[0].ids)
        self._runs.append(SortedRun.of(*merging))

    def strike(self, ids: Ids) -> None:
        self._struck.update(ids.tolist())
        if len(self._struck) > len(self):
            left = self.listed()
            self._runs, self._struck, self._stored = [left], set(), len(left.ids)

    def take(self, count: int, below: float) -> SortedRun:
        """Remove up to `count` rows with the lowest keys, if those are below this one."""
        taken = _EMPTY
        while missing := count - len(taken.ids):
            heads = [it.part(slice(min(missing, it.keys.searchsorted(below)))) for it in self._runs]
            if not any(len(head.ids) for head in heads):
                break
            first = self._cut(heads, missing)
            self._stored -= len(first.ids)
            if struck := self._struck and self._struck.intersection(first.ids.tolist()):
                self._struck -= struck
                first = self._unstruck(first, struck)
            taken = SortedRun.of(taken, first) if len(taken.ids) else first
        return taken

    def _cut(self, heads: list[SortedRun], count: int) -> SortedRun:
        """Remove the lowest `count` of these first rows of each run."""
        keys = np.concatenate([head.keys for head in heads])
        chosen = keys.argsort(kind="stable")[:count]
        owners = np.repeat(range(len(heads)), [len(head.ids) for head in heads])[chosen]
        used = np.bincount(owners, minlength=len(heads)).tolist()
        pairs = zip(self._runs, used, strict=True)
        self._runs = [run.part(slice(n, None)) for run, n in pairs if n < len(run.ids)]
        return SortedRun(keys[chosen], np.concatenate([head.ids for head in heads])[chosen])

    @staticmethod
    def _unstruck(run: SortedRun, struck: set[int]) -> SortedRun:
        return run.part(~np.isin(run.ids, np.fromiter(struck, np.int64)))

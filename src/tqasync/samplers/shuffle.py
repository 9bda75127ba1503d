"""`sampler="shuffle"`: ready rows in a random order that the seed and the epoch decide."""

import numpy as np

from tqasync import checks
from tqasync.protocols import Ids, Request, Rows, Selection
from tqasync.samplers.line import Line


class Shuffle:
    """Draws from all ready rows, or from the oldest `window` of them until those are used up.

    Using a window up before refilling it keeps every row within `window` places of its turn. A
    buffer that is topped up after each draw would hold a few rows, and their blobs, far longer.
    """

    def __init__(self, seed: int = 0, window: int | None = None) -> None:
        self._seed = checks.whole("seed", seed, least=0)
        self._window = checks.whole_or_none("window", window)
        self._rng: np.random.Generator | None = None
        self._pool = Line()
        self._pooled: set[int] = set()  # kept only where a window sets the two lines apart
        self._later = Line()

    def add(self, rows: Rows) -> None:
        if self._window is None:
            self._pool.append(rows.ids)
        elif rows.returned:
            self._later.prepend(rows.ids)
        else:
            self._later.append(rows.ids)

    def retag(self, rows: Rows) -> None:
        pass

    def remove(self, ids: Ids) -> None:
        if self._window is not None:
            pooled = np.array([row in self._pooled for row in ids.tolist()], bool)
            self._later.strike(ids[~pooled])
            ids = ids[pooled]
        self._pool.strike(ids)

    def select(self, request: Request) -> Selection | None:
        if not request.is_met_by(len(self._pool) + len(self._later)):
            return None
        if self._rng is None:
            self._rng = np.random.default_rng([self._seed, request.epoch])
        drawn = [self._pool.take(request.size, self._rng)]
        missing = request.size - len(drawn[0])
        while missing and self._window and self._later:
            window = self._later.take(self._window)
            self._pool.append(window)
            self._pooled = set(window.tolist())
            drawn.append(self._pool.take(missing, self._rng))
            missing -= len(drawn[-1])
        ids = np.concatenate(drawn)
        if self._pooled:
            self._pooled.difference_update(ids.tolist())
        return Selection(ids)

"""`sampler="shuffle"`: ready rows in a random order that the seed and the epoch decide."""

from collections.abc import Mapping
from math import inf
from typing import Any, Self

import numpy as np

from tqasync import _checks as checks
from tqasync.protocols import Ids, PlaceOrder, Request, Rows, Selection
from tqasync.samplers._order import ShuffledOrder
from tqasync.samplers._structures import SortedRun, SortedRuns


class Shuffle:
    """Draws from all ready rows, or from one `window` of consecutive rows after another.

    A row's key follows from its place, so the rows that are left go in the same order whichever
    have gone, and however they were cut into steps. A new sampler thus continues as the last would.

    A window is used up before the next, which keeps every row within `window` of its own place,
    and only once its last row has come, which keeps the order apart from timing.

    A subclass may select in another order, so it has no rewinding, no default window and no line in
    a timeout, unless it overrides `rewind_order`, `with_feed_window` or `explain_wait`.
    """

    _window_is_default = False

    def __init__(self, seed: int = 0, window: int | None = None) -> None:
        self._seed = checks.integer("seed", seed, least=0)
        self._window = checks.integer_or_none("window", window)
        self._queue = SortedRuns()
        self._arrivals: list[tuple[Ids, Ids, bool]] = []  # keys need the epoch, which comes later
        self._removed: list[Ids] = []
        self._count = 0
        self._reach = 0
        self._last_key = 0.0  # the highest key that was drawn

    def order(self, epoch: int) -> ShuffledOrder:
        return ShuffledOrder(self._seed, epoch, self._window)

    @classmethod
    def with_feed_window(cls, window: int, options: Mapping[str, Any]) -> Self | None:
        if cls is not Shuffle or options.get("window") is not None:
            return None
        sampler = cls(**{**options, "window": window})
        sampler._window_is_default = True
        return sampler

    def rewind_order(self, epoch: int) -> PlaceOrder | None:
        return self.order(epoch) if type(self) is Shuffle else None

    @classmethod
    def _full_steps(cls) -> bool:
        return cls is Shuffle

    def explain_wait(self, ready: int, size: int) -> str | None:
        if type(self) is not Shuffle or self._window is None:
            return None
        if not self._window_is_default:
            return f"it shuffles a window of {self._window} rows once the last of them is ready"
        if ready >= size:
            return "it shuffles a feed's rows in windows, each once its last row is ready"
        return None

    def add(self, rows: Rows) -> None:
        self._arrivals.append((rows.ids, rows.places, rows.returned))
        self._count += len(rows.ids)

    def retag(self, rows: Rows) -> None:
        pass

    def remove(self, ids: Ids) -> None:
        self._removed.append(ids)
        self._count -= len(ids)

    def select(self, request: Request) -> Selection | None:
        self._apply_pending(request)
        if not request.is_met_by(self._count):
            return None
        below = inf
        if self._window and not (request.sealed or request.flush or request.crowded):
            whole = max(self._reach, request.reach) // self._window
            below = self._window * max(whole, -(-self._last_key // self._window))
        run = self._queue.take(request.size, below)
        if len(run.ids) < min(request.size, self._count):
            self._queue.add(run)
            return None
        self._count -= len(run.ids)
        self._last_key = max(self._last_key, run.keys[-1])
        return Selection(run.ids)

    def state_dict(self) -> dict[str, Any]:
        return {
            "ladder": tuple(self._queue.to_run()),
            "arrivals": self._arrivals,
            "gone": self._removed,
            "counts": (self._count, self._reach, self._last_key),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._queue.add(SortedRun(*state["ladder"]))
        self._arrivals, self._removed = list(state["arrivals"]), list(state["gone"])
        self._count, self._reach, self._last_key = state["counts"]

    def _apply_pending(self, request: Request) -> None:
        """Apply the additions and removals that came since the last `select`."""
        order, runs = self.order(request.epoch), []
        for ids, places, returned in self._arrivals:
            keys = order.keys(places)
            if self._window is None:
                # Exponential waits have no memory: a newcomer has the chance of any other row.
                keys = (0 if returned else self._last_key) - np.log1p(-keys)
            self._reach = max(self._reach, int(places.max(initial=-1)) + 1)
            runs.append(SortedRun(keys, ids))
        if runs:
            self._queue.add(SortedRun.of(*runs))
        if self._removed:
            self._queue.remove(np.concatenate(self._removed))
        self._arrivals, self._removed = [], []

"""`sampler="priority"`: replay, drawing with replacement in proportion to a tag."""

import json
import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from tqasync import _checks as checks
from tqasync._formatting import show_count, show_value
from tqasync.errors import ConfigError
from tqasync.protocols import Ids, Request, Rows, Selection
from tqasync.samplers._structures import SumTree

_MAX_WEIGHT = 1e290  # no sum of weights below this overflows
_MIN_WEIGHT = 1e-305  # a priority above 0 never underflows to a weight of 0
_ROUNDING = 1e-6  # of a draw, so that ten rows at 0.1 allow one
_SLACK = 2  # steps that are owed before puts wait, so that both sides can work at once


@dataclass(slots=True)
class _Entry:
    id: int
    slot: int
    draws_left: int
    weight: float = 0.0


class Priority:
    """Draws rows with replacement, each with the weight `priority ** alpha`.

    A row retires with its last allowed draw. A row of priority 0 is not drawn while any other is
    left, or may still come.

    With `samples_per_insert`, each new row adds that many to the draws that are *owed*. No more are
    made, and puts wait while too many are. They wait only if a step can be drawn, and a put of any
    size then passes whole, so the two sides never wait for each other.
    """

    def __init__(
        self,
        tag: str = "priority",
        alpha: float = 1.0,
        seed: int = 0,
        min_size: int = 1,
        max_size: int | None = None,
        max_times_sampled: int | None = None,
        samples_per_insert: float | None = None,
    ) -> None:
        self._tag = checks.name("tag", tag)
        if not isinstance(alpha, int | float) or not 0 <= alpha < math.inf:
            raise ConfigError(f"alpha must be a number of at least 0, not {alpha!r}")
        self._alpha = float(alpha)
        self._seed = checks.integer("seed", seed, least=0)
        self._min_size = checks.integer("min_size", min_size)
        self._max_size = checks.integer_or_none("max_size", max_size, least=self._min_size)
        self._max_draws = checks.integer_or_none("max_times_sampled", max_times_sampled) or 2**62
        self._ratio = _checked_ratio(samples_per_insert, self._max_draws)
        self.limits_rate = samples_per_insert is not None
        self._owed = 0.0  # draws, under a rate limit
        self.needs_tags = (self._tag,)
        self._rng: np.random.Generator | None = None
        self._tree = SumTree()
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # the oldest first
        self._slots: list[_Entry] = []
        self._vacant: list[int] = []
        self._available = 0  # draws left in rows that have some weight

    def check_tags(self, tags: Mapping[str, Any]) -> None:
        if self._tag in tags:
            self._weight(tags)

    def explain_wait(self, ready: int, size: int) -> str | None:
        if len(self._entries) < self._min_size and self._min_size > 1:
            return f"it draws nothing until it has min_size={self._min_size:,} rows"
        if self._allowed(size) == size:
            return None
        rows = show_count(math.ceil((size - self._owed - _ROUNDING) / self._ratio), "more row")
        return f"it has samples_per_insert={self._ratio:g}, so its next step needs {rows} to be put"

    def holds_back_puts(self, size: int) -> str | None:
        can_draw = len(self._entries) >= self._min_size and self._available >= size
        if not can_draw or self._owed < self._ratio * self._min_size + _SLACK * size:
            return None
        return f"it is {self._owed:,.0f} draws behind samples_per_insert={self._ratio:g}"

    def add(self, rows: Rows) -> None:
        """Add rows. A returned row gets back one draw, which was never acked."""
        ids = rows.ids.tolist()
        for id in ids:
            entry = self._entries.get(id) or self._insert(id, oldest=rows.returned)
            draws = 1 if rows.returned else self._max_draws
            entry.draws_left += draws
            self._available += draws if entry.weight else 0
        if self.limits_rate:
            self._owed += len(ids) * (1 if rows.returned else self._ratio)
        self.retag(rows)

    def retag(self, rows: Rows) -> None:
        weights = []
        for id, tags in zip(ids := rows.ids.tolist(), rows.tags, strict=True):
            try:
                weights.append(self._weight(tags))
            except ValueError as error:
                raise ValueError(f"row id {id}: {error}; update or clear it") from None
        self._set_weights([self._entries[id] for id in ids], weights)

    def remove(self, ids: Ids) -> None:
        self._retire([self._entries[id] for id in ids.tolist()])
        if not self._entries:  # later rows must not make up for these
            self._owed = 0.0

    def shed(self) -> dict[str, list[int]] | None:
        """Evict the oldest rows beyond `max_size`."""
        excess = len(self._entries) - (self._max_size or len(self._entries))
        if excess <= 0:
            return None
        evicted = list(islice(self._entries.values(), excess))
        self._retire(evicted)
        return {"evicted": [entry.id for entry in evicted]}

    def select(self, request: Request) -> Selection | None:
        if self._rng is None:
            self._rng = np.random.default_rng([self._seed, request.epoch])
        dropped, size = self.shed() or {}, self._allowed(request.size)
        if request.sealed and not size:
            dropped = {"evicted": [*dropped.get("evicted", ()), *self._entries]}
            self._retire(list(self._entries.values()))

        ids: list[int] = []
        kept: list[bool] = []
        probabilities: list[float] = []
        enough = len(self._entries) >= self._min_size and request.is_met_by(
            min(self._available, size)
        )
        while (enough or request.sealed) and self._entries and len(ids) < size:
            if not self._available:
                if not request.sealed:
                    break
                self._set_weights(list(self._entries.values()), [1.0] * len(self._entries))
            for entry, probability, stays in self._draw(size - len(ids), self._rng):
                ids.append(entry.id)
                kept.append(stays)
                probabilities.append(probability)
        if ids and self.limits_rate:
            self._pay(len(ids), request.size)
        return Selection(ids, kept=kept, probabilities=probabilities, dropped=dropped)

    def state_dict(self) -> dict[str, Any]:
        entries = self._entries.values()
        return {
            "entries": np.array([(row.id, row.slot, row.draws_left) for row in entries], np.int64),
            "weights": np.array([entry.weight for entry in entries]),
            "vacant": self._vacant,
            "leaves": self._tree.leaves,
            "owed": self._owed,
            "rng": self._rng and json.dumps(self._rng.bit_generator.state),  # has 128-bit integers
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        entries = [_Entry(*values) for values in state["entries"].tolist()]
        self._entries = OrderedDict((entry.id, entry) for entry in entries)
        self._vacant = list(state["vacant"])
        empty = [_Entry(-1, slot, 0) for slot in self._vacant]
        self._slots = sorted([*entries, *empty], key=lambda entry: entry.slot)
        self._owed = float(state.get("owed", 0.0))
        weights, leaves = state["weights"].tolist(), state["leaves"]
        if (
            [entry.slot for entry in self._slots] != list(range(len(self._slots)))
            or len(self._entries) != len(entries)
            or not all(entry.draws_left > 0 for entry in entries)
            or not all(0 <= weight <= _MAX_WEIGHT for weight in weights)
            or not -1 < self._owed < math.inf
            or not 0 < leaves <= 4 * len(self._slots) + 1024
        ):
            raise ValueError("its parts do not fit together")  # a draw might never end
        self._tree = SumTree(leaves)
        self._set_weights(entries, weights)
        if state["rng"]:
            self._rng = np.random.default_rng()
            self._rng.bit_generator.state = json.loads(state["rng"])

    def _allowed(self, size: int) -> int:
        """How many draws of a step of this size the rate limit allows."""
        return min(size, int(self._owed + _ROUNDING)) if self.limits_rate else size

    def _pay(self, draws: int, size: int) -> None:
        """Count draws as made. No more stay owed than for a full buffer.

        More have come only if nothing held puts back, as before a learner attached. It would
        otherwise draw the few rows that are left for all that were evicted.
        """
        if self._max_size:
            self._owed = min(
                self._owed, self._ratio * (self._max_size + self._min_size) + _SLACK * size
            )
        self._owed -= draws

    def _draw(self, count: int, rng: np.random.Generator) -> list[tuple[_Entry, float, bool]]:
        """Make up to `count` draws, each as its entry, its probability and whether the row stays.

        A draw that hits a row which has just retired is rejected.
        """
        drawn, retired = [], []
        total = whole = self._tree.total
        for slot in self._tree.draw(count, rng).tolist():
            entry = self._slots[slot]
            if entry.draws_left:
                entry.draws_left -= 1
                self._available -= 1
                drawn.append((entry, min(entry.weight / total, 1.0), entry.draws_left > 0))
                if not entry.draws_left:
                    retired.append(entry)
                    total -= entry.weight
                    if total < whole / 2:  # from here most draws would be rejected
                        break
        self._retire(retired)
        return drawn

    def _weight(self, tags: Mapping[str, Any]) -> float:
        priority = tags[self._tag]
        if isinstance(priority, int | float) and 0 <= priority < math.inf:
            if not priority:
                return 0.0
            if self._alpha * math.log(priority) < math.log(_MAX_WEIGHT):
                return max(float(priority**self._alpha), _MIN_WEIGHT)
        raise ValueError(
            f"tag {self._tag!r} must be a finite number of at least 0, not {priority!r}"
        )

    def _insert(self, id: int, *, oldest: bool) -> _Entry:
        entry = _Entry(id, self._vacant.pop() if self._vacant else len(self._slots), 0)
        self._slots[entry.slot : entry.slot + 1] = [entry]
        self._entries[id] = entry
        if oldest:
            self._entries.move_to_end(id, last=False)
        return entry

    def _set_weights(self, entries: list[_Entry], weights: list[float]) -> None:
        for entry, weight in zip(entries, weights, strict=True):
            self._available += entry.draws_left * ((weight > 0) - (entry.weight > 0))
            entry.weight = weight
        self._tree.set([entry.slot for entry in entries], weights)

    def _retire(self, entries: list[_Entry]) -> None:
        self._set_weights(entries, [0.0] * len(entries))
        for entry in entries:
            del self._entries[entry.id]
            self._vacant.append(entry.slot)


def _checked_ratio(ratio: float | None, max_draws: int) -> float:
    """`samples_per_insert` as a float, or 0 for None."""
    if ratio is None:
        return 0.0
    if isinstance(ratio, bool) or not isinstance(ratio, int | float) or not 1e-9 <= ratio <= 1e9:
        raise ConfigError(
            f"samples_per_insert must be a number from 1e-9 to 1e9, not {show_value(ratio)}"
        )
    if ratio > max_draws:
        raise ConfigError(
            f"samples_per_insert must be at most max_times_sampled={max_draws}, not {ratio!r}"
        )
    return float(ratio)

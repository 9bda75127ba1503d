"""Calls a sampler and checks its answers, so that a faulty one fails only its own task."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
from msgspec import msgpack
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_64_intdigest

from tqasync import protocols
from tqasync._controller.feed_interface import window_for, with_feed_offset
from tqasync._controller.scheduling.locality import TaskLocality
from tqasync._controller.state import Ledger, Partition, facts
from tqasync._controller.state.progress import covered, mark_of
from tqasync._controller.state.table import Mask, Slots, Table
from tqasync._controller.state.task import READY, Task
from tqasync._formats.encoding import decode, encode
from tqasync._plugins import supports
from tqasync._schema import FieldKey, field_name
from tqasync._wire import SIZE, TaskConfig, TaskKey, Watermark
from tqasync.errors import ConfigError, SchemaError
from tqasync.protocols import Ids, PlaceOrder, Request, SamplerFactory, Selection
from tqasync.samplers._order import SupportsFullSteps

logger = logging.getLogger("tqasync.controller.dealing.sampling")

T = TypeVar("T")

_FEW_ROWS = 128  # up to which a set is quicker than NumPy


class TaskFault(ConfigError):
    """A task cannot go on. The message is the end of a sentence that starts with the task."""


@dataclass(slots=True)
class TableRows:
    """The `Rows` that samplers get. A column is read only if it is asked for."""

    table: Table
    slots: Slots
    returned: bool = False

    @property
    def ids(self) -> Ids:
        return self.table.ids[self.slots]

    @property
    def places(self) -> Ids:
        return self.table.places(self.slots)

    @property
    def tags(self) -> Sequence[Mapping[str, Any]]:
        encoded = self.table.values("tags", self.slots) or [None] * len(self.slots)
        return [msgpack.decode(tags) if tags else {} for tags in encoded]

    @property
    def groups(self) -> Ids:
        groups = self.table.values("group", self.slots) or [None] * len(self.slots)
        return np.array([group.id if group else 0 for group in groups], np.int64)

    @property
    def versions(self) -> Ids:
        return self.table.column("version", np.int64)[self.slots]

    def lengths(self, field: FieldKey) -> Ids:
        name = field_name(field)
        if name not in self.table.fields:
            raise KeyError(name)
        return self.table.cells_at(self.slots, [name])[:, 0, SIZE].astype(np.int64)


class Choice(NamedTuple):
    """A `Selection` that has been checked. `size` is in rows or groups, as `batch_size` is."""

    ids: Ids
    size: int
    sizes: list[int] | None
    kept: Mask | None
    probabilities: NDArray[np.float64] | None
    dropped: dict[str, Ids]
    slots: Slots
    """Those of `ids`, until rows next come or go."""

    def split(self, count: int) -> list["Choice"]:
        """Cut a plain choice of rows into so many of one size."""
        if count == 1:
            return [self]
        pairs = zip(self.ids.reshape(count, -1), self.slots.reshape(count, -1), strict=True)
        return [Choice(ids, len(ids), None, None, None, {}, slots) for ids, slots in pairs]

    @property
    def digest(self) -> int:
        return xxh3_64_intdigest(b"".join(map(bytes, [self.ids, *self.dropped.values()])))


class CheckedSampler:
    """Wraps a sampler: validates its selections, and turns its exceptions into `TaskFault`."""

    def __init__(
        self, factory: SamplerFactory, ledger: Ledger, partition: Partition, config: TaskConfig
    ) -> None:
        self._name = config.sampler
        self._ledger = ledger
        self._partition = partition
        self._table = partition.table
        self.journaled_as: TaskKey | None = None
        """The task under which each call that changes the sampler is journaled, if it is."""

        self.locality: TaskLocality | None = None
        self.follows_feeds = supports(factory, protocols.SupportsFeedWindow)
        try:
            self._inner = sampler = self._make(factory, config)
            grouped = supports(sampler, protocols.SupportsWholeGroups) and sampler.whole_groups
            tags = sampler.needs_tags if supports(sampler, protocols.SupportsNeedsTags) else ()
            self.whole_groups, self.needs_tags = bool(grouped), tuple(map(str, tags))
            self._shedder = sampler if supports(sampler, protocols.SupportsShed) else None
            limiter = sampler if supports(sampler, protocols.SupportsRateLimit) else None
            self._limiter = limiter if limiter is not None and limiter.limits_rate else None
            self._checker = sampler if supports(sampler, protocols.SupportsCheckTags) else None
            self._stateful = sampler if supports(sampler, protocols.SupportsStateDict) else None
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"sampler {self._name!r} refused sampler_options={config.sampler_options}: {error}"
            ) from error
        self.limits_rate = self._limiter is not None
        self.is_replay_buffer = self.limits_rate or self._shedder is not None
        kind = type(sampler)  # since a wrapper that forwards the method may still select otherwise
        self.awaits_full_steps = issubclass(kind, SupportsFullSteps) and kind._full_steps()
        """Whether it promises what `SupportsFullSteps` says."""

        required = ("add", "retag", "remove", "select")
        if missing := [name for name in required if not hasattr(sampler, name)]:
            raise ConfigError(
                f"sampler {self._name!r} lacks {', '.join(missing)}: see `tqasync.Sampler`"
            )

    def _make(self, factory: SamplerFactory, config: TaskConfig) -> protocols.Sampler:
        """Call the factory, with a feed's window or the rows' locality if it can use them."""
        options, made = dict(config.sampler_options), None
        if config.lockstep:
            window = window_for(self._ledger, self._partition, config)
            if window and supports(factory, protocols.SupportsFeedWindow):
                made = factory.with_feed_window(window, options)
        elif self._partition.blobs.has_units and supports(factory, protocols.SupportsLocality):
            self.locality = TaskLocality(self._partition, config)
            made = factory.with_unit_locality(self.locality, options)
        return factory(**options) if made is None else made

    def order(self, epoch: int) -> PlaceOrder | None:
        """The order in which the sampler takes rows that are ready in time, if it states one.

        Its class must state it: a wrapper that forwards `rewind_order` may still change the order.
        """
        if not supports(type(self._inner), protocols.SupportsRewind):
            return None
        try:
            return cast(protocols.SupportsRewind, self._inner).rewind_order(epoch)
        except (Exception, SystemExit) as error:
            raise ConfigError(f"sampler {self._name!r} raised {error!r}") from error

    def mark_of(self, slots: Slots, order: PlaceOrder | None) -> Watermark:
        """The watermark of a step of these rows."""
        try:
            mark = mark_of(self._table, slots, order)
            mark = with_feed_offset(self._ledger, self._partition, slots, order, mark)
            fits = type(mark.reach) is int and 0 < mark.reach < 2**53 and 0 <= mark.cursor < inf
        except (Exception, SystemExit) as error:
            raise self.fault(f"raised {error!r}") from error
        if not fits and order is not None:
            raise self.fault(
                f"gave the key {mark.cursor!r} and the reach {mark.reach!r}: a key must be finite "
                "and not negative, and a reach an int above 0"
            )
        return mark

    def covered(self, slots: Slots, order: PlaceOrder, mark: Watermark) -> Mask:
        """Which of these rows come no later than a watermark's last."""
        return self._call(lambda: covered(self._table, slots, order, mark))

    def explain_wait(self, ready: int, size: int) -> str | None:
        """The sampler's own reason for selecting nothing. A failure to give one fails no task."""
        try:
            if not supports(sampler := self._inner, protocols.SupportsExplainWait):
                return None
            return str(sampler.explain_wait(ready, size) or "")
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a plugin can raise anything
            return f"its sampler's explain_wait raised {error!r}"

    def holds_back_puts(self, size: int) -> str:
        """The sampler's reason for making new rows wait. Empty if they need not."""
        if (sampler := self._limiter) is None:
            return ""
        return self._call(lambda: str(sampler.holds_back_puts(size) or ""))

    def add(self, slots: Slots, *, returned: bool) -> None:
        if len(slots):
            if self.journaled_as:  # or else the ids need not be looked up
                self._note("return" if returned else "add", self._table.ids[slots])
            self._call(lambda: self._inner.add(TableRows(self._table, slots, returned)))

    def retag(self, slots: Slots) -> None:
        if len(slots):
            self._note("retag", self._table.ids[slots])
            self._call(lambda: self._inner.retag(TableRows(self._table, slots)))

    def remove(self, ids: Ids, *, cleared: bool = False) -> None:
        """Remove rows. The call is not journaled for `cleared` ones, since their whole clear is."""
        if len(ids):
            if self.journaled_as and not cleared:
                self._note("remove", ids.copy())
            self._call(lambda: self._inner.remove(ids))

    def _note(self, what: Literal["add", "return", "retag", "remove"], ids: Ids) -> None:
        if self.journaled_as:
            self._ledger.note(facts.SamplerNotified(self.journaled_as, what, ids))

    def save(self) -> bytes | None:
        """The sampler's encoded state, or None if it has none or fails to give it."""
        if (sampler := self._stateful) is None:
            return None
        try:
            return encode(self._call(lambda: sampler.state_dict()))
        except (TaskFault, TypeError, ValueError, OverflowError, RecursionError) as error:
            logger.warning("sampler %r is saved without its state: %s", self._name, error)
            return None

    def load(self, state: bytes) -> None:
        if (sampler := self._stateful) is None:
            raise self.fault("cannot load a state")
        try:
            decoded = decode(Any, state)
        except (TypeError, ValueError) as error:
            raise self.fault(f"has a damaged state: {error}") from None
        self._call(lambda: sampler.load_state_dict(decoded))

    def check_tags(self, encoded: list[bytes | None]) -> None:
        """Let the sampler refuse a write whose tags it could not use."""
        if self._checker is None:
            return
        for row, tags in enumerate(encoded):
            try:
                if tags:
                    self._checker.check_tags(msgpack.decode(tags))
            except (Exception, SystemExit) as error:
                raise SchemaError(f"sampler {self._name!r} refuses row {row}: {error}") from error

    def select(self, task: Task, request: Request) -> Choice | None:
        """The next step and the rows to drop; None if the sampler has neither."""
        selection = self._call(lambda: self._inner.select(request))
        return None if selection is None else self._accept(task, selection, request)

    def shed(self, task: Task) -> Choice | None:
        """The rows that the sampler drops as soon as others come."""
        if (sampler := self._shedder) is None:
            return None
        dropped = self._call(lambda: sampler.shed())
        return None if dropped is None else self._accept(task, Selection(dropped=dropped), None)

    def _accept(self, task: Task, selection: object, request: Request | None) -> Choice | None:
        """Check and journal the answer to a request, or without one the rows that were shed."""
        size = request.size if request else 0
        if not isinstance(selection, Selection):
            raise self.fault(f"returned {type(selection).__name__}, not a Selection or None")
        if not isinstance(selection.dropped, (dict, Mapping)):
            raise self.fault(f"dropped {selection.dropped!r:.80}, not a mapping of ids by reason")
        ids = self._array(selection.ids, np.int64)
        dropped = {str(why): self._array(rows, np.int64) for why, rows in selection.dropped.items()}
        sizes = None if selection.sizes is None else self._array(selection.sizes, np.int64).tolist()
        kept = probabilities = None
        if selection.kept is not None:
            kept = self._array(selection.kept, np.bool_, len(ids))
        if selection.probabilities is not None:
            probabilities = self._array(selection.probabilities, np.float64, len(ids))
        count = len(ids) if sizes is None else len(sizes)
        if sizes is not None and (sum(sizes) != len(ids) or min(sizes, default=1) < 1):
            raise self.fault(f"cut {len(ids)} rows into groups of {sizes}")
        if count > size:
            counted = "rows" if sizes is None else "groups"
            raise self.fault(f"selected {count} {counted} for a step of {size}")

        named = np.concatenate([ids, *dropped.values()]) if dropped else ids
        slots = self._table.slots_of(named)
        if task.states[slots].tobytes().count(READY) < len(named):
            slots, found = self._table.search(named)
            wrong = named[~found | (task.states[slots] != READY)]
            raise self.fault(f"selected rows that it does not hold: {wrong[:8].tolist()}")
        leaving = named if kept is None else np.concatenate([ids[~kept], named[len(ids) :]])
        if not _are_distinct(leaving):
            raise self.fault("selected a row twice")
        if dropped and not set(ids.tolist()).isdisjoint(named[len(ids) :].tolist()):
            raise self.fault("selected a row that it also dropped")
        if not len(named):
            return None
        choice = Choice(ids, count, sizes, kept, probabilities, dropped, slots[: len(ids)])
        if self.journaled_as:
            self._ledger.note(facts.SamplerSelected(self.journaled_as, request, choice.digest))
        return choice

    def fault(self, what: str) -> TaskFault:
        return TaskFault(f"has failed: sampler {self._name!r} {what}")

    def _call(self, call: Callable[[], T]) -> T:
        """Run the plugin's code. Looking up a method may run it too, so `call` must do that."""
        try:
            return call()
        except (Exception, SystemExit) as error:
            raise self.fault(f"raised {error!r}") from error

    def _array(self, values: object, dtype: DTypeLike, length: int | None = None) -> NDArray[Any]:
        try:
            array = np.asarray(values)
        except (ValueError, TypeError):
            array = np.asarray(None)
        fits = (
            array.dtype == dtype or not array.size or np.can_cast(array.dtype, dtype, "same_kind")
        )
        if array.ndim != 1 or not fits or length not in (None, len(array)):
            raise self.fault(f"gave {values!r:.80}, which is not a flat list of row ids or values")
        return array.astype(dtype)


def _are_distinct(ids: Ids) -> bool:
    if len(ids) > _FEW_ROWS and (ids[1:] > ids[:-1]).all():
        return True
    return len(set(ids.tolist())) == len(ids)

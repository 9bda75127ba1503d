"""Calls a sampler and checks its answers, so that a faulty one fails only its own task."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from msgspec import msgpack
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_64_intdigest

from tqasync._controller.state import facts
from tqasync._controller.state.table import Mask, Slots, Table
from tqasync._controller.state.task import READY, Task
from tqasync._formats.encoding import Decoder, encode
from tqasync._schema import FieldKey, field_name
from tqasync._wire import SIZE, TaskConfig, TaskKey
from tqasync.errors import ConfigError, SchemaError
from tqasync.protocols import Ids, Request, SamplerFactory, Selection
from tqasync.samplers._order import FifoOrder, Order
from tqasync.samplers.fifo import Fifo
from tqasync.samplers.shuffle import Shuffle

logger = logging.getLogger("tqasync.controller.dealing.sampling")

T = TypeVar("T")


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
        index = self.table.fields[field_name(field)]
        return np.asarray(self.table.cells[self.slots, index, SIZE], np.int64)


class Choice(NamedTuple):
    """A `Selection` that has been checked. `size` is in rows or groups, as `batch_size` is."""

    ids: Ids
    size: int
    sizes: list[int] | None
    kept: Mask | None
    probabilities: NDArray[np.float64] | None
    dropped: dict[str, Ids]

    @property
    def digest(self) -> int:
        return xxh3_64_intdigest(b"".join(map(bytes, [self.ids, *self.dropped.values()])))


class CheckedSampler:
    """Wraps a sampler: validates its selections, and turns its exceptions into `TaskFault`."""

    def __init__(self, factory: SamplerFactory, config: TaskConfig, table: Table) -> None:
        self._name = config.sampler
        self._table = table
        self.recorder: (
            tuple[TaskKey, Callable[[facts.SamplerNotified | facts.SamplerSelected], None]] | None
        ) = None
        """The task, and the function that journals every call that changes the sampler."""

        try:
            self.inner = sampler = factory(**config.sampler_options)
            self.whole_groups = bool(getattr(sampler, "whole_groups", False))
            self.needs_tags = tuple(map(str, getattr(sampler, "needs_tags", ())))
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"sampler {config.sampler!r} refused "
                f"sampler_options={config.sampler_options}: {error}"
            ) from error
        required = ("add", "retag", "remove", "select")
        if missing := [name for name in required if not hasattr(sampler, name)]:
            raise ConfigError(
                f"sampler {config.sampler!r} lacks {', '.join(missing)}: see `tqasync.Sampler`"
            )

    def order(self, epoch: int) -> Order | None:
        """The order in which the sampler takes rows that are ready in time, if that is known."""
        if type(self.inner) is Shuffle:
            return self.inner.order(epoch)
        return FifoOrder() if type(self.inner) is Fifo else None

    def add(self, slots: Slots, *, returned: bool) -> None:
        if len(slots):
            self._record_call("return" if returned else "add", slots=slots)
            self._call("add", TableRows(self._table, slots, returned))

    def retag(self, slots: Slots) -> None:
        if len(slots):
            self._record_call("retag", slots=slots)
            self._call("retag", TableRows(self._table, slots))

    def remove(self, ids: Ids) -> None:
        if len(ids):
            self._record_call("remove", ids=ids)
            self._call("remove", ids)

    def remove_cleared(self, ids: Ids) -> None:
        """Remove rows without journaling the call: the journal has their whole clear already."""
        if len(ids):
            self._call("remove", ids)

    def _record_call(
        self,
        what: Literal["add", "return", "retag", "remove"],
        *,
        slots: Slots | None = None,
        ids: Ids | None = None,
    ) -> None:
        if self.recorder:
            task, note = self.recorder
            ids = self._table.ids[slots] if ids is None else ids.copy()
            note(facts.SamplerNotified(task, what, ids))

    def _record_choice(self, request: Request | None, choice: Choice | None) -> Choice | None:
        if choice and self.recorder:
            task, note = self.recorder
            note(facts.SamplerSelected(task, request, choice.digest))
        return choice

    def save(self) -> bytes | None:
        """The sampler's encoded state, or None if it has none or fails to give it."""
        try:
            return encode(self._call("state_dict")) if hasattr(self.inner, "state_dict") else None
        except (TaskFault, TypeError, ValueError, OverflowError, RecursionError) as error:
            logger.warning("sampler %r is saved without its state: %s", self._name, error)
            return None

    def load(self, state: bytes) -> None:
        try:
            self._call("load_state_dict", Decoder[Any](Any).decode(state))
        except (TypeError, ValueError) as error:
            raise self.fault(f"has a damaged state: {error}") from None

    def check_tags(self, encoded: list[bytes | None]) -> None:
        """Let the sampler refuse a write whose tags it could not use."""
        check: Callable[[dict[str, Any]], None] | None = getattr(self.inner, "check_tags", None)
        for row, tags in enumerate(encoded if check else ()):
            try:
                if tags and check:
                    check(msgpack.decode(tags))
            except (Exception, SystemExit) as error:
                raise SchemaError(f"sampler {self._name!r} refuses row {row}: {error}") from error

    def select(self, task: Task, request: Request) -> Choice | None:
        """The next step and the rows to drop; None if the sampler has neither."""
        selection = self._call("select", request)
        if selection is None:
            return None
        return self._record_choice(request, self._checked(task, selection, request.size))

    def shed(self, task: Task) -> Choice | None:
        """The rows that the sampler drops as soon as others come."""
        dropped = self._call("shed") if hasattr(self.inner, "shed") else None
        if dropped is None:
            return None
        return self._record_choice(None, self._checked(task, Selection(dropped=dropped), 0))

    def _checked(self, task: Task, selection: object, size: int) -> Choice | None:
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
        if task.states[self._table.slots_of(named)].tobytes().count(READY) < len(named):
            slots, found = self._table.search(named)
            wrong = named[~found | (task.states[slots] != READY)]
            raise self.fault(f"selected rows that it does not hold: {wrong[:8].tolist()}")
        leaving = named if kept is None else np.concatenate([ids[~kept], named[len(ids) :]])
        if len(set(leaving.tolist())) < len(leaving):
            raise self.fault("selected a row twice")
        if dropped and not set(ids.tolist()).isdisjoint(named[len(ids) :].tolist()):
            raise self.fault("selected a row that it also dropped")
        return Choice(ids, count, sizes, kept, probabilities, dropped) if len(named) else None

    def fault(self, what: str) -> TaskFault:
        return TaskFault(f"has failed: sampler {self._name!r} {what}")

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self.inner, method)(*arguments)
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

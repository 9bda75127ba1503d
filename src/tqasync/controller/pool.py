"""A task's ready rows: keeps its sampler told, and checks what the sampler answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from msgspec import msgpack

from tqasync.controller.partition import Partition
from tqasync.controller.table import Slots, Table
from tqasync.controller.task import READY, WAITING, News, Task
from tqasync.errors import ConfigError
from tqasync.protocols import Ids, Request, Sampler, Selection
from tqasync.schema import FieldKey, field_name
from tqasync.wire import SIZE

T = TypeVar("T")


class SamplerFault(Exception):
    """The sampler raised or broke its contract. This fails its own task, and no other."""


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
    def tags(self) -> Sequence[Mapping[str, Any]]:
        encoded = self.table.values("tags", self.slots) or [None] * len(self.slots)
        return [msgpack.decode(tags) if tags else {} for tags in encoded]

    def lengths(self, field: FieldKey) -> Ids:
        index = self.table.fields[field_name(field)]
        return np.asarray(self.table.cells[self.slots, index, SIZE], np.int64)


class Pool:
    def __init__(self, partition: Partition, task: Task, sampler: Sampler) -> None:
        self._partition = partition
        self._table = partition.table
        self._task = task
        self._sampler = sampler
        self._unseen = 0  # the first id that has not been looked at
        self.fields: tuple[str, ...] | None = None
        task.news = News()

    def close(self) -> None:
        """Forget the sampler. The next one is told of every row again."""
        slots = self._table.live()
        self._task.mark(slots[self._task.states[slots] == READY], WAITING)
        self._task.news = None

    def refresh(self, next_row: int) -> None:
        """Tell the sampler what has happened to the rows."""
        table, news = self._table, self._task.news
        assert news is not None
        if self.fields is None:
            self.fields = self._partition.resolve(self._task.plan.fields)
            if self.fields is None:
                self._task.news = News()
                return
        if news.removed:
            self._call(self._sampler.remove, _drain(news.removed))
        if news.retagged:
            slots = table.slots_of(np.unique(_drain(news.retagged)))
            if len(slots := slots[self._task.states[slots] == READY]):
                self._call(self._sampler.retag, TableRows(table, slots))
        if news.returned:
            self._admit(table.slots_of(_drain(news.returned)), returned=True)
        if news.updated:
            ids = np.unique(_drain(news.updated))
            self._admit(table.slots_of(ids[ids < self._unseen]))
        if self._unseen < next_row:
            slots, self._unseen = table.live(self._unseen), next_row
            self._admit(slots)

    def _admit(self, slots: Slots, *, returned: bool = False) -> None:
        assert self.fields is not None
        waiting = self._task.states[slots] == WAITING
        if len(slots := slots[waiting & self._table.having(slots, self.fields)]):
            self._task.mark(slots, READY)
            self._call(self._sampler.add, TableRows(self._table, slots, returned))

    def select(self, request: Request) -> tuple[Ids, dict[str, Ids]] | None:
        """The rows of the next step and those to drop; None if the sampler has neither."""
        selection = self._call(self._sampler.select, request)
        if selection is None:
            return None
        if not isinstance(selection, Selection):
            raise SamplerFault(f"returned {type(selection).__name__}, not a Selection or None")
        if not isinstance(selection.dropped, Mapping):
            raise SamplerFault(f"dropped {selection.dropped!r:.80}, not a dict of rows by reason")
        ids = _as_ids(selection.ids)
        dropped = {str(why): _as_ids(rows) for why, rows in selection.dropped.items()}
        if len(ids) > request.size:
            raise SamplerFault(f"selected {len(ids)} rows for a step of {request.size}")
        named = np.concatenate([ids, *dropped.values()])
        slots, found = self._table.search(named)
        if len(wrong := named[~found | (self._task.states[slots] != READY)]):
            raise SamplerFault(f"selected rows that it does not hold: {wrong[:8].tolist()}")
        if len(set(named.tolist())) < len(named):
            raise SamplerFault("selected a row twice")
        return (ids, dropped) if len(named) else None

    def _call(self, method: Callable[[Any], T], argument: object) -> T:
        try:
            return method(argument)
        except (Exception, SystemExit) as error:
            raise SamplerFault(f"raised {error!r}") from error


def build_sampler(factory: Callable[..., Sampler], name: str, options: dict[str, Any]) -> Sampler:
    try:
        sampler = factory(**options)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"sampler {name!r} refused sampler_options={options}: {error}") from error
    if missing := [it for it in ("add", "retag", "remove", "select") if not hasattr(sampler, it)]:
        raise ConfigError(f"sampler {name!r} lacks {', '.join(missing)}: see `tqasync.Sampler`")
    return sampler


def _drain(parts: list[Ids]) -> Ids:
    ids = np.concatenate(parts)
    parts.clear()
    return ids


def _as_ids(ids: object) -> Ids:
    try:
        array = np.asarray(ids)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise SamplerFault(f"selected {ids!r:.80}, which is not a flat list of row ids")
    return array.astype(np.int64)

"""What the ledger remembers of one partition, and how writes and removals change it."""

from collections.abc import Iterable
from functools import reduce

import numpy as np
from msgspec import msgpack

from tqasync.controller import facts
from tqasync.controller.blobs import Blobs, Usage
from tqasync.controller.table import Slots, Table
from tqasync.controller.task import SETTLED, Task
from tqasync.schema import Schema, leaves
from tqasync.wire import BLOB, Cells, Labels, Layout, TaskKey, weight


class Partition:
    def __init__(self, name: str, blobs: Blobs, usage: Usage) -> None:
        self.name = name
        self.blobs = blobs
        self.usage = usage
        self.schema = Schema()
        self.table = Table()
        self.ids_by_key: dict[str, int] = {}
        self.tasks: dict[TaskKey, Task] = {}
        self.freed = 0
        self.readers = 0  # calls of `get` that are under way
        self.sealed = False
        self.sealed_by: set[str] = set()
        self.error: str | None = None

    def __str__(self) -> str:
        return f"partition {self.name!r}"

    def passes(self, name: str) -> list[Task]:
        """The epochs of a task, the one most recently begun last."""
        return [task for task in self.tasks.values() if task.key[1] == name]

    def resolve(self, wanted: Iterable[str]) -> tuple[str, ...] | None:
        """The fields that these names select, or None while one of them selects nothing."""
        selected = [leaves(name, self.schema.fields) for name in wanted]
        if not all(selected):
            return None
        return tuple(dict.fromkeys(name for names in selected for name in names))

    def labels(self, slots: Slots) -> Labels:
        table = self.table
        ids = table.ids[slots].tobytes()
        return Labels(ids, table.values("key", slots), table.values("tags", slots))

    def layout(self, names: Iterable[str], cells: Cells) -> Layout:
        fields = {name: self.schema.fields[name] for name in names}
        return Layout(len(cells), fields, cells.tobytes(), self.blobs.named_in(cells))

    def write(self, fact: facts.Written, first_id: int) -> int:
        """Apply a write, giving new rows ids from `first_id` on. Returns how many were new."""
        cells, row = fact.cells, 0
        for blob in fact.blobs:
            references = blob.rows * len(fact.fields)
            number = self.blobs.add(blob.name, blob.nbytes, self.usage, references)
            cells[row : row + blob.rows, :, BLOB] = number
            row += blob.rows
        if fact.ids is None:
            self._append(first_id, fact.fields, cells, fact.keys, fact.tags)
            return fact.rows

        new = (fact.ids == facts.NEW).nonzero()[0].tolist()
        old = (fact.ids >= 0).nonzero()[0].tolist()
        if new:
            keys = fact.keys and [fact.keys[row] for row in new]
            tags = fact.tags and [fact.tags[row] for row in new]
            self._append(first_id, fact.fields, cells[new], keys, tags)
        if old:
            tags = fact.tags and [fact.tags[row] for row in old]
            self._update(self.table.slots_of(fact.ids[old]), fact.fields, cells[old], tags)
        if len(new) + len(old) < fact.rows:
            self.blobs.unpin(cells[fact.ids == facts.SKIP])
        return len(new)

    def _append(
        self,
        first_id: int,
        fields: Iterable[str],
        cells: Cells,
        keys: list[str] | None,
        tags: list[bytes | None] | None,
    ) -> None:
        table = self.table
        slots = table.append(first_id, len(cells))
        if list(fields) == list(table.fields):
            table.cells[slots] = cells
        else:
            table.cells[slots, table.indexes(fields)] = cells
        if keys:
            self.ids_by_key.update(zip(keys, range(first_id, first_id + len(keys)), strict=True))
            table.column("key", object)[slots] = keys
            self.usage.hold(weight(keys))
        if tags:
            table.column("tags", object)[slots] = tags
            self.usage.hold(weight(tags))

    def _update(
        self, slots: Slots, fields: Iterable[str], cells: Cells, tags: list[bytes | None] | None
    ) -> None:
        table = self.table
        place = slots[:, None], np.array(table.indexes(fields), np.intp)
        self.blobs.unpin(table.cells[place])
        table.cells[place] = cells
        if tags:
            column = table.column("tags", object)
            before = column[slots].tolist()
            column[slots] = after = list(map(_merge, before, tags))
            self.usage.hold(weight(after) - weight(before))
        ids = table.ids[slots]
        for task in self.tasks.values():
            if task.news:
                task.news.updated.append(ids)
                if tags:
                    task.news.retagged.append(ids)

    def remove(self, slots: Slots) -> None:
        table = self.table
        for task in self.tasks.values():
            task.forget(slots)
        self.blobs.unpin(table.cells.take(slots, axis=0))
        for key in table.values("key", slots) or ():
            self.ids_by_key.pop(key, None)
        for name in ("key", "tags"):
            if values := table.values(name, slots):
                self.usage.hold(-weight(values))
                table.columns[name][slots] = None
        table.remove(slots)

    def free_settled(self, slots: Slots) -> None:
        """Remove those of these rows that every declared task has settled, in some epoch."""
        if not self.schema.declared.tasks:
            return
        for name in self.schema.declared.tasks:
            settled = [task.states[slots] == SETTLED for task in self.passes(name)]
            if not settled:
                return
            slots = slots[reduce(np.logical_or, settled)]
        if len(slots):
            self.freed += len(slots)
            self.remove(slots)


def _merge(old: bytes | None, new: bytes | None) -> bytes | None:
    if old is None or new is None:
        return old or new
    return msgpack.encode(msgpack.decode(old) | msgpack.decode(new))

"""What the actor decides: which index a row has, who has consumed it, and what a batch holds."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import tqasync
from tqasync.integrations.transfer_queue import _objects as objects
from tqasync.integrations.transfer_queue._columns import form_name
from tqasync.integrations.transfer_queue._index_table import IndexTable, SavedIndexTable
from tqasync.integrations.transfer_queue.samplers import BaseSampler
from tqasync.integrations.transfer_queue.store import Store, anonymous_key


class IndexedRows(NamedTuple):
    """Some indexes, and the rows of those that have one. The others are reserved, or cleared."""

    indexes: list[int]
    positions: list[int]
    """Where in `indexes` each of `rows` belongs."""

    rows: tqasync.BatchMeta


class Shortage(NamedTuple):
    """Why a fetch gives nothing."""

    ready: int
    polling: bool


@dataclass
class IndexCheckpoint:
    """What a checkpoint keeps beside the queue's own.

    Checkpoints pickle it: its module, its name and its attributes' names are stored.
    """

    next_index: int
    rosters: dict[str, SavedIndexTable]
    sampler: Any


class PartitionView:
    """What a sampler is given as `partition`: the tags of the rows that have the wanted fields."""

    def __init__(self, rows: tqasync.BatchMeta, roster: IndexTable) -> None:
        self.partition_id = rows.partition
        self._rows = rows
        self._roster = roster

    @cached_property
    def custom_meta(self) -> dict[int, dict[Any, Any]]:
        known, tags = self._roster.index_of, objects.from_native(self._rows.tags)
        return {known[id]: tag for id, tag in zip(self._rows.ids, tags, strict=True) if id in known}

    def get_custom_meta(self, global_indices: Iterable[int]) -> dict[int, dict[Any, Any]]:
        return {it: self.custom_meta[it] for it in global_indices if it in self.custom_meta}


class IndexService:
    """Its calls must be made one at a time. An index is never reused."""

    def __init__(self, store: Store, sampler: BaseSampler, polling: bool, reservation: int) -> None:
        self._store = store
        self._queue = store.queue
        self._sampler = sampler
        self._polling = polling
        self._reservation = reservation
        self._rosters: dict[str, IndexTable] = {}
        self._next_index = 0
        self._next_id: int | None = None
        run = secrets.token_hex(4)
        self._anonymous_keys = (anonymous_key(f"{run}-{serial}") for serial in count())

    # Rows

    async def insert(self, partition: str, size: int) -> IndexedRows:
        """New rows, with no key and no field."""
        if size < 1:
            raise ValueError(f"batch_size must be at least 1, not {size}")
        keys = [next(self._anonymous_keys) for _ in range(size)]
        rows = await self._queue.put(partition, keys=keys)
        # Ids are consecutive across the queue, so only after a gap can a keyed put come first.
        if rows.ids[0] != self._next_id:
            for roster in self._rosters.values():
                roster.complete = False
        self._next_id = rows.ids[-1] + 1
        if (roster := self._roster(partition)).complete:
            roster.add(rows)
        return await self._numbered(rows)

    async def retrieve(self, partition: str, keys: list[str], create: bool) -> IndexedRows:
        if create:
            await self._queue.put(partition, keys=list(dict.fromkeys(keys)))
        return await self._numbered(await self._store.find(partition, keys))

    async def locate(self, partition: str, indexes: list[int], claim: bool = False) -> IndexedRows:
        """With `claim`, reserved indexes get their rows."""
        roster = self._rosters.get(partition) or IndexTable(self._allocate, 0)
        if claim and (claimed := set(indexes).intersection(roster.reserved)):
            keys = {next(self._anonymous_keys): index for index in sorted(claimed)}
            roster.add(await self._queue.put(partition, keys=list(keys)), keys)
            for index in claimed:
                roster.reserved.remove(index)
        named = [(at, *roster.rows[it]) for at, it in enumerate(indexes) if it in roster.rows]
        rows = await self._store.find(partition, [key for _, _, key in named])
        ids = set(rows.ids)
        named = [row for row in named if row[1] in ids]
        if len(named) < len(rows):  # a key was cleared and put again
            kept = {id for _, id, _ in named}
            rows = rows[[id in kept for id in rows.ids]]
        return IndexedRows(indexes, [at for at, _, _ in named], rows)

    async def everything(self, partition: str) -> IndexedRows:
        if (roster := await self._current(partition)) is None:
            raise ValueError(f"there is no partition {partition!r}")
        return await self.locate(partition, roster.indexes())

    async def notice(self, partition: str) -> None:
        await self._current(partition)

    async def clear(self, partition: str, indexes: list[int]) -> None:
        if rows := (await self.locate(partition, indexes)).rows:
            await self._queue.clear(rows)
            self._rosters[partition].remove(rows.ids)

    async def delete(self, partition: str) -> None:
        if partition in await self._store.partitions():
            await self._queue.delete(partition)
        self._rosters.pop(partition, None)
        self._sampler.clear_cache(partition)

    # Consumption

    async def fetch(
        self, partition: str, fields: list[str], size: int, task: str, config: dict[str, Any]
    ) -> IndexedRows | Shortage:
        rows = await self._queue.find(partition, fields=list(map(form_name, fields)))
        roster = await self._knowing(rows)
        known = map(roster.index_of.get, rows.ids)
        ready = sorted({it for it in known if it is not None} - roster.consumed[task])
        if len(ready) < size and not self._sampler.has_cached_result(partition, task, config):
            return Shortage(len(ready), self._polling)
        view = PartitionView(rows, roster)
        sampled, consumed = self._sampler(ready, size, partition=view, **config)
        if not len(sampled):
            if self._polling:
                return Shortage(len(ready), polling=True)
            raise RuntimeError(f"the sampler chose none of {len(ready)} ready rows; {size} are due")
        selection = await self.locate(partition, list(map(int, sampled)))
        roster.consumed[task].update(it for it in map(int, consumed) if it in roster.rows)
        return selection

    async def consumption(self, partition: str, task: str) -> tuple[list[int], list[bool]] | None:
        if (roster := await self._current(partition)) is None:
            return None
        indexes, marks = roster.indexes(), roster.consumed[task]
        return indexes, [index in marks for index in indexes]

    async def exhausted(self, partition: str, task: str, config: dict[str, Any] | None) -> bool:
        """Whether every row is consumed, and no replica's batch is remembered for this reader."""
        _, marks = await self.consumption(partition, task) or ([], [])
        cached = config and self._sampler.has_cached_result(partition, task, config)
        return bool(marks) and all(marks) and not cached

    async def production(
        self, partition: str, fields: Sequence[str]
    ) -> tuple[list[int], list[list[bool]]] | None:
        """For each field, oldest first, which rows have it. None if one has never been put."""
        status = (await self._queue.status()).partitions.get(partition)
        wanted = set(map(form_name, fields))
        if not (status and wanted and wanted <= status.fields.keys()):
            return None
        names = [name for name in status.fields if name in wanted]
        having = [await self._queue.find(partition, fields=[name]) for name in names]
        if (roster := await self._current(partition)) is None:
            return None
        indexes = roster.indexes()
        produced = [set(map(roster.index_of.get, rows.ids)) for rows in having]
        return indexes, [[index in rows for index in indexes] for rows in produced]

    async def reset(self, partition: str, task: str | None) -> None:
        if roster := self._rosters.get(partition):
            for name in list(roster.consumed) if task is None else [task]:
                roster.consumed.pop(name, None)

    # Checkpoints

    async def save(self, url: str) -> IndexCheckpoint:
        for partition in await self._store.partitions():
            await self._current(partition)
        await self._queue.checkpoint(url)
        rosters = {partition: roster.save() for partition, roster in self._rosters.items()}
        return IndexCheckpoint(self._next_index, rosters, self._sampler.save_checkpoint())

    async def load(self, url: str, state: IndexCheckpoint) -> None:
        """Replace everything."""
        for partition in await self._store.partitions():
            await self.delete(partition)
        await self._queue.restore(url)
        self._next_index, self._next_id = state.next_index, None
        self._rosters = {
            partition: IndexTable(self._allocate, self._reservation).load(
                saved, await self._queue.find(partition)
            )
            for partition, saved in state.rosters.items()
        }
        self._sampler.load_checkpoint(state.sampler)

    # Keeping up with the queue

    def _allocate(self, size: int) -> range:
        self._next_index += size
        return range(self._next_index - size, self._next_index)

    def _roster(self, partition: str) -> IndexTable:
        if partition not in self._rosters:
            self._rosters[partition] = IndexTable(self._allocate, self._reservation)
        return self._rosters[partition]

    async def _current(self, partition: str) -> IndexTable | None:
        rows = await self._queue.find(partition)
        if not rows and partition not in await self._store.partitions():
            return None
        self._roster(partition).match(rows)
        return self._rosters[partition]

    async def _knowing(self, rows: tqasync.BatchMeta) -> IndexTable:
        """The roster, with these rows in it unless they have just been cleared."""
        roster = self._rosters.get(rows.partition)
        if rows and not (roster and roster.index_of.keys() >= set(rows.ids)):
            roster = await self._current(rows.partition)  # all, to keep the order of their puts
        return roster or IndexTable(self._allocate, 0)

    async def _numbered(self, rows: tqasync.BatchMeta) -> IndexedRows:
        known = (await self._knowing(rows)).index_of
        if not known.keys() >= set(rows.ids):
            rows = rows[[id in known for id in rows.ids]]
        return IndexedRows([known[id] for id in rows.ids], list(range(len(rows))), rows)

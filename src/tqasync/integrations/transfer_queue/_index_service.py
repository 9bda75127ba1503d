"""The index service: gives rows their global indexes, tracks consumption, runs the sampler.

Clients call it over HTTP and not through Ray, which a loader's forked worker cannot use.
"""

import asyncio
import logging
import pickle
import secrets
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, ClassVar, NamedTuple

import cloudpickle
from aiohttp import web
from msgspec import Struct
from yaml.representer import Representer

import tqasync
from tqasync._async.tasks import shielded
from tqasync._net.address import Address
from tqasync._server.listener import bind, serving
from tqasync._settings import Settings
from tqasync.integrations.transfer_queue._encoding import anonymous_key, header_name, user_tags
from tqasync.integrations.transfer_queue.samplers import BaseSampler
from tqasync.integrations.transfer_queue.store import Store

logger = logging.getLogger("tqasync.integrations.transfer_queue.counter")


class ControllerInfo(Struct, frozen=True):
    """The addresses and limits that a client needs: a config's `controller.zmq_info`.

    The addresses hold a token, which `repr` hides.
    """

    queue: str
    index_service: str
    row_limit: int | None
    reservation: int

    path: ClassVar[str] = "/desk"
    """Where at its address the index service takes calls."""

    def __repr__(self) -> str:
        return f"ControllerInfo({Address.parse(self.queue)})"


# Programs log their config with `OmegaConf.to_yaml`, which would spell out every attribute.
Representer.add_multi_representer(ControllerInfo, lambda out, info: out.represent_str(repr(info)))


class IndexedRows(NamedTuple):
    """Global indexes, with the rows of those that have one. The others are reserved or cleared."""

    indexes: list[int]
    positions: list[int]
    """Where in `indexes` each of `rows` belongs."""

    rows: tqasync.BatchMeta


class Shortage(NamedTuple):
    """The reply to a fetch that found no batch: the ready rows' count, and `polling_mode`."""

    ready: int
    polling: bool


@dataclass
class SavedIndexTable:
    """An `IndexTable` by key.

    Checkpoints pickle this class, so its path and its attributes' names are part of their format.
    """

    indexes: dict[str, int]
    reserved: list[int]
    consumed: dict[str, set[int]]
    ids: dict[str, int] | None = None
    """Each key's row, to tell it from one that was put under that key during the save."""


class IndexTable:
    """One partition's global indexes: those in use, those reserved, and those consumed.

    Keyed calls bypass the index service, which finds their rows only by listing the queue.
    An index stands for a row's id, not for its key: a key that is cleared and put again is a new
    row, which no task has consumed.
    """

    def __init__(self, allocate: Callable[[int], range], reservation: int) -> None:
        self._allocate = allocate
        self._reservation = reservation
        self.index_of: dict[int, int] = {}  # by id
        self.rows: dict[int, tuple[int, str]] = {}  # by index: the id and the key
        self.reserved: deque[int] = deque()
        self.consumed: defaultdict[str, set[int]] = defaultdict(set)
        self.complete = False
        """Whether the queue is known to hold no row of this partition that is not listed here."""

    def add(self, rows: tqasync.BatchMeta, indexes: Mapping[str, int] | None = None) -> None:
        """Give new rows the next indexes, in order, or the index that `indexes` has for a key."""
        for id, key in zip(rows.ids, rows.keys, strict=True):
            if id not in self.index_of and key is not None:
                index = indexes[key] if indexes and key in indexes else self._next_index()
                self.index_of[id], self.rows[index] = index, (id, key)

    def sync(self, all_rows: tqasync.BatchMeta) -> None:
        """Make the table list exactly these rows."""
        self.remove(self.index_of.keys() - set(all_rows.ids))
        self.add(all_rows)
        self.complete = True

    def remove(self, ids: Iterable[int]) -> None:
        removed = [self.index_of.pop(id) for id in ids if id in self.index_of]
        for index in removed:
            del self.rows[index]
        for consumed in self.consumed.values():
            consumed.difference_update(removed)

    def indexes(self) -> list[int]:
        """All indexes in order, with those that are reserved for rows yet to come."""
        return sorted([*self.rows, *self.reserved])

    def save(self) -> SavedIndexTable:
        indexes = {key: index for index, (_, key) in self.rows.items()}
        ids = {key: id for id, key in self.rows.values()}
        return SavedIndexTable(indexes, list(self.reserved), dict(self.consumed), ids)

    def load(self, saved: SavedIndexTable, all_rows: tqasync.BatchMeta) -> None:
        if saved.indexes or saved.reserved:
            self._reservation = 0
        self.reserved = deque(saved.reserved)
        indexes = saved.indexes
        if saved.ids is not None:
            restored = set(all_rows.ids)
            indexes = {key: indexes[key] for key, id in saved.ids.items() if id in restored}
        self.add(all_rows, indexes)
        for task, consumed in saved.consumed.items():
            self.consumed[task] = consumed & self.rows.keys()

    def _next_index(self) -> int:
        if self._reservation:
            self.reserved.extend(self._allocate(self._reservation))
            self._reservation = 0
        return self.reserved.popleft() if self.reserved else self._allocate(1)[0]


@dataclass
class IndexCheckpoint:
    """The index service's state, which a checkpoint keeps beside the queue's own.

    Checkpoints pickle this class, so its path and its attributes' names are part of their format.
    `rosters` holds each partition's index table.
    """

    next_index: int
    rosters: dict[str, SavedIndexTable]
    sampler: Any


class PartitionView:
    """A sampler's `partition` argument: the tags of the rows that have the wanted fields."""

    def __init__(self, rows: tqasync.BatchMeta, table: IndexTable) -> None:
        self.partition_id = rows.partition
        self._rows = rows
        self._table = table

    @cached_property
    def custom_meta(self) -> dict[int, dict[Any, Any]]:
        known, tags = self._table.index_of, user_tags(self._rows.tags)
        return {known[id]: tag for id, tag in zip(self._rows.ids, tags, strict=True) if id in known}

    def get_custom_meta(self, global_indices: Iterable[int]) -> dict[int, dict[Any, Any]]:
        return {i: self.custom_meta[i] for i in global_indices if i in self.custom_meta}


class IndexService:
    """Keeps an `IndexTable` for each partition, and answers the clients' calls by index.

    Calls must be made one at a time. An index is never reused.
    """

    def __init__(self, store: Store, sampler: BaseSampler, polling: bool, reservation: int) -> None:
        self._store = store
        self._queue = store.queue
        self._sampler = sampler
        self._polling = polling
        self._tables = defaultdict[str, IndexTable](lambda: IndexTable(self._allocate, reservation))
        self._next_index = 0
        self._next_id: int | None = None
        prefix = secrets.token_hex(4)
        self._anonymous_keys = (anonymous_key(f"{prefix}-{serial}") for serial in count())

    # Rows

    async def insert(self, partition: str, size: int) -> IndexedRows:
        """Add rows that have no key and no field."""
        if size < 1:
            raise ValueError(f"batch_size must be at least 1, not {size}")
        keys = [next(self._anonymous_keys) for _ in range(size)]
        rows = await self._queue.put(partition, keys=keys)
        # Ids are consecutive across the queue, so only after a gap can a keyed put come first.
        if rows.ids[0] != self._next_id:
            for table in self._tables.values():
                table.complete = False
        self._next_id = rows.ids[-1] + 1
        if (table := self._tables[partition]).complete:
            table.add(rows)
        return await self._with_indexes(rows)

    async def retrieve(self, partition: str, keys: list[str], create: bool) -> IndexedRows:
        """Look up rows by key. With `create`, missing keys get new rows."""
        if create:
            await self._queue.put(partition, keys=list(dict.fromkeys(keys)))
        return await self._with_indexes(await self._store.find(partition, keys))

    async def locate(self, partition: str, indexes: list[int], create: bool = False) -> IndexedRows:
        """Look up rows by index. With `create`, reserved indexes get their rows."""
        table = self._tables.get(partition) or IndexTable(self._allocate, 0)
        if create and (reserved := set(indexes).intersection(table.reserved)):
            keys = {next(self._anonymous_keys): index for index in sorted(reserved)}
            table.add(await self._queue.put(partition, keys=list(keys)), keys)
            for index in reserved:
                table.reserved.remove(index)
        entries = [
            (at, *table.rows[index]) for at, index in enumerate(indexes) if index in table.rows
        ]
        rows = await self._store.find(partition, [key for _, _, key in entries])
        ids = set(rows.ids)
        entries = [row for row in entries if row[1] in ids]
        if len(entries) < len(rows):  # a key was cleared and put again
            kept = {id for _, id, _ in entries}
            rows = rows[[id in kept for id in rows.ids]]
        return IndexedRows(indexes, [at for at, _, _ in entries], rows)

    async def locate_all(self, partition: str) -> IndexedRows:
        """Every index of a partition, with its row."""
        if (table := await self._refresh(partition)) is None:
            raise ValueError(f"there is no partition {partition!r}")
        return await self.locate(partition, table.indexes())

    async def index_new_rows(self, partition: str) -> None:
        """Give indexes to the rows that keyed puts have added to a partition."""
        await self._refresh(partition)

    async def clear(self, partition: str, indexes: list[int]) -> None:
        if rows := (await self.locate(partition, indexes)).rows:
            await self._queue.clear(rows)
            self._tables[partition].remove(rows.ids)

    async def delete(self, partition: str) -> None:
        if partition in await self._store.partitions():
            await self._queue.delete(partition)
        self._tables.pop(partition, None)
        self._sampler.clear_cache(partition)

    # Consumption

    async def fetch(
        self, partition: str, fields: list[str], size: int, task: str, config: dict[str, Any]
    ) -> IndexedRows | Shortage:
        """Have the sampler choose a batch from the task's ready rows, and mark what it consumes."""
        rows = await self._queue.find(partition, fields=list(map(header_name, fields)))
        table = await self._table_covering(rows)
        known = map(table.index_of.get, rows.ids)
        ready = sorted({index for index in known if index is not None} - table.consumed[task])
        if len(ready) < size and not self._sampler.has_cached_result(partition, task, config):
            return Shortage(len(ready), self._polling)
        view = PartitionView(rows, table)
        sampled, consumed = self._sampler(ready, size, partition=view, **config)
        if not len(sampled):
            if self._polling:
                return Shortage(len(ready), polling=True)
            raise RuntimeError(f"the sampler chose none of {len(ready)} ready rows; {size} are due")
        selection = await self.locate(partition, list(map(int, sampled)))
        table.consumed[task].update(index for index in map(int, consumed) if index in table.rows)
        return selection

    async def consumption(self, partition: str, task: str) -> tuple[list[int], list[bool]] | None:
        """A partition's indexes, and for each whether the task has consumed it."""
        if (table := await self._refresh(partition)) is None:
            return None
        indexes, consumed = table.indexes(), table.consumed[task]
        return indexes, [index in consumed for index in indexes]

    async def exhausted(self, partition: str, task: str, config: dict[str, Any] | None) -> bool:
        """Whether every row is consumed, and the sampler has cached no batch for this reader."""
        _, consumed = await self.consumption(partition, task) or ([], [])
        cached = config and self._sampler.has_cached_result(partition, task, config)
        return bool(consumed) and all(consumed) and not cached

    async def production(
        self, partition: str, fields: Sequence[str]
    ) -> tuple[list[int], list[list[bool]]] | None:
        """A partition's indexes, and for each field, oldest first, which rows have it.

        None if one of the fields has never been put.
        """
        status = (await self._queue.status()).partitions.get(partition)
        wanted = set(map(header_name, fields))
        if not (status and wanted and wanted <= status.fields.keys()):
            return None
        names = [name for name in status.fields if name in wanted]
        found = [await self._queue.find(partition, fields=[name]) for name in names]
        if (table := await self._refresh(partition)) is None:
            return None
        indexes = table.indexes()
        produced = [set(map(table.index_of.get, rows.ids)) for rows in found]
        return indexes, [[index in rows for index in indexes] for rows in produced]

    async def reset(self, partition: str, task: str | None) -> None:
        """Mark a partition's rows as unconsumed, for one task or for all."""
        if table := self._tables.get(partition):
            for name in list(table.consumed) if task is None else [task]:
                table.consumed.pop(name, None)

    # Checkpoints

    async def save(self, url: str) -> IndexCheckpoint:
        """Checkpoint the queue to `url`, and return the service's own state."""
        for partition in await self._store.partitions():
            await self._refresh(partition)
        await self._queue.checkpoint(url)
        tables = {partition: table.save() for partition, table in self._tables.items()}
        return IndexCheckpoint(self._next_index, tables, self._sampler.save_checkpoint())

    async def load(self, url: str, state: IndexCheckpoint) -> None:
        """Replace the queue's rows, the tables and the sampler's state with a checkpoint's."""
        for partition in await self._store.partitions():
            await self.delete(partition)
        await self._queue.restore(url)
        self._next_index, self._next_id = state.next_index, None
        self._tables.clear()
        for partition, saved in state.rosters.items():
            self._tables[partition].load(saved, await self._queue.find(partition))
        self._sampler.load_checkpoint(state.sampler)

    # Keeping up with the queue

    def _allocate(self, size: int) -> range:
        self._next_index += size
        return range(self._next_index - size, self._next_index)

    async def _refresh(self, partition: str) -> IndexTable | None:
        """Bring a partition's table up to date with the queue. None if there is no partition."""
        if (rows := await self._store.all_rows(partition)) is None:
            return None
        self._tables[partition].sync(rows)
        return self._tables[partition]

    async def _table_covering(self, rows: tqasync.BatchMeta) -> IndexTable:
        """The partition's table, which lists these rows unless they have just been cleared."""
        table = self._tables.get(rows.partition)
        if rows and not (table and table.index_of.keys() >= set(rows.ids)):
            table = await self._refresh(rows.partition)  # all, to keep the order of their puts
        return table or IndexTable(self._allocate, 0)

    async def _with_indexes(self, rows: tqasync.BatchMeta) -> IndexedRows:
        """Pair rows with their indexes, leaving out rows that have just been cleared."""
        known = (await self._table_covering(rows)).index_of
        if not known.keys() >= set(rows.ids):
            rows = rows[[id in known for id in rows.ids]]
        return IndexedRows([known[id] for id in rows.ids], list(range(len(rows))), rows)


@asynccontextmanager
async def serve_index(
    queue_address: str,
    settings: Settings,
    sampler: BaseSampler,
    *,
    polling: bool,
    row_limit: int | None,
    reservation: int,
) -> AsyncIterator[ControllerInfo]:
    """Serve an `IndexService` for the queue at this address, under the queue's token."""
    lock = asyncio.Lock()

    async def handle(request: web.Request) -> web.Response:
        body = await request.read()
        async with lock:
            try:
                method, arguments, keywords = pickle.loads(body)
                reply = cloudpickle.dumps((None, await method(service, *arguments, **keywords)))
            except Exception as error:
                logger.exception("a request to the TransferQueue controller has failed")
                reply = pickle.dumps((f"{type(error).__name__}: {error}", None))
        return web.Response(body=reply)

    async def handle_shielded(request: web.Request) -> web.Response:
        return await shielded(handle(request))

    route = web.post(ControllerInfo.path, handle_shielded)
    async with tqasync.connect(queue_address) as queue:
        service = IndexService(Store(queue, row_limit), sampler, polling, reservation)
        sock, address = bind(settings, Address.parse(queue_address).token)
        with sock:
            async with serving(sock, address, [route], settings):
                yield ControllerInfo(queue_address, address.reveal(), row_limit, reservation)

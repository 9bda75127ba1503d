"""Reads and writes rows by key, through the public calls of a `Queue` and never the actor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict

import tqasync
from tqasync.integrations.transfer_queue import _encoding as encoding
from tqasync.integrations.transfer_queue._encoding import Column, Headers, header_name, values_name


class StorageKeyNotFoundError(KeyError):
    """A row was cleared, or lacks a field, by the time that it is read."""


@dataclass(slots=True)
class Write:
    """A keyed put, ready for the queue."""

    partition: str
    keys: list[str]
    columns: dict[str, Column]
    tags: list[dict[str, Any]]


@dataclass(slots=True)
class Written:
    """The result of a put: its rows' tags, and the fields that all of the rows now have."""

    tags: list[dict[Any, Any]]
    fields: list[str]


class Store:
    """Wraps a `Queue`: converts fields and tags, and enforces `total_storage_size`."""

    def __init__(self, queue: tqasync.Queue, row_limit: int | None) -> None:
        self.queue = queue
        self._row_limit = row_limit

    async def find(
        self, partition: str, keys: Sequence[str], fields: Sequence[str] | None = None
    ) -> tqasync.BatchMeta:
        """Find the rows of these keys that have these native fields. Missing keys are skipped."""
        while True:
            try:
                return await self.queue.find(partition, keys=keys, fields=fields)
            except tqasync.NotFound as error:
                if not (missing := set(error.keys).intersection(keys)):
                    raise
                keys = [key for key in keys if key not in missing]

    async def partitions(self) -> list[str]:
        return list((await self.queue.status()).partitions)

    async def all_rows(self, partition: str) -> tqasync.BatchMeta | None:
        """Every row of a partition, or None if there is no such partition."""
        rows = await self.queue.find(partition)
        return rows if rows or partition in await self.partitions() else None

    async def listing(self, partition: str | None) -> dict[str, dict[str, Any]]:
        """The tags of every keyed row, by partition and then by the user's key."""
        listed = {}
        for name in await self.partitions() if partition is None else [partition]:
            if (rows := await self.all_rows(name)) is not None:
                tags = dict(zip(rows.keys, encoding.decode_tags(rows.tags), strict=True))
                keys = encoding.native_keys(rows)
                if len(keys) < len(rows) or (keys and min(keys)[0] == encoding.SPECIAL_PREFIX):
                    tags = {encoding.user_key(key): tag for key, tag in tags.items()}
                    tags.pop(None, None)
                listed[name] = tags
        return listed  # type: ignore[return-value]

    async def put(self, write: Write) -> tqasync.BatchMeta:
        if write.columns:
            await self._check_row_limit(write.partition, write.keys)
        table = encoding.native_table(write.columns)
        tags = write.tags if any(write.tags) else None
        return await self.queue.put(write.partition, table, keys=write.keys, tags=tags)

    async def update(
        self, rows: tqasync.BatchMeta, data: Mapping[str, Column], tags: Sequence[Mapping[Any, Any]]
    ) -> None:
        """Add these fields, and leave each row with exactly these tags."""
        if data:
            await self._check_row_limit(rows.partition, encoding.native_keys(rows))
        changes = [
            encoding.encode_tag(new, old.keys() - new.keys())
            for old, new in zip(encoding.decode_tags(rows.tags), tags, strict=True)
        ]
        if data or any(changes):
            table = encoding.native_table(data)
            await self.queue.update(rows, table, tags=changes if any(changes) else None)

    async def read(self, rows: tqasync.BatchMeta, fields: Sequence[str]) -> TensorDict:
        """Read fields as a batch."""
        raw, offsets = await self._get(rows, fields), dict[bytes, Any]()
        batch = {field: encoding.read_column(field, *raw[field], offsets) for field in fields}
        return TensorDict(batch, batch_size=[len(rows)])

    async def read_rows(
        self, rows: tqasync.BatchMeta, fields: Sequence[str]
    ) -> dict[str, list[Any]]:
        """Read fields as lists, with a value for each row."""
        raw = await self._get(rows, fields)
        return {field: encoding.read_rows(*raw[field]) for field in fields}

    async def headers(self, rows: tqasync.BatchMeta, fields: Sequence[str]) -> list[Headers]:
        """Read the fields' headers without their values."""
        if not fields:
            return []
        batch = await self.queue.get(rows, [header_name(field) for field in fields])
        return [batch.get(header_name(field)).numpy() for field in fields]

    async def _get(
        self, rows: tqasync.BatchMeta, fields: Sequence[str]
    ) -> dict[str, tuple[Any, Headers]]:
        names = [name(field) for field in fields for name in (values_name, header_name)]
        try:
            batch = await self.queue.get(rows, names)
        except tqasync.NotFound as error:
            raise StorageKeyNotFoundError(f"these rows cannot be read: {error}") from error
        return {
            field: (batch.get(values_name(field)), batch.get(header_name(field)).numpy())
            for field in fields
        }

    async def _check_row_limit(self, partition: str, keys: Sequence[str]) -> None:
        """Raise if giving these keys data would exceed `total_storage_size`."""
        if (limit := self._row_limit) is None:
            return
        partitions = (await self.queue.status()).partitions
        markers = [status.fields.get(encoding.STORED) for status in partitions.values()]
        stored = sum([marker.rows for marker in markers if marker])
        if stored + len(keys) <= limit:
            return
        new = len(keys) - len(await self.find(partition, keys, [encoding.STORED]))
        if new and stored + new > limit:
            raise RuntimeError(
                f"Storage capacity exceeded: {stored} rows are stored, this put adds {new}, and "
                f"total_storage_size is {limit}. Clear rows that are done with, or raise it"
            )

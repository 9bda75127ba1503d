"""TransferQueue's client, which addresses rows by global index."""

import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

import numpy as np
import torch
from tensordict import TensorDict

import tqasync
from tqasync._async.tasks import exponential_backoff, retry
from tqasync._codec.cuda_streams import wait_on_side_streams
from tqasync._formatting import abbreviate
from tqasync.integrations.transfer_queue import _encoding as encoding
from tqasync.integrations.transfer_queue._config import check_backend
from tqasync.integrations.transfer_queue._connection import (
    CallPair,
    PendingCall,
    ShimConnection,
    call_pair,
)
from tqasync.integrations.transfer_queue._encoding import Column, Parser, native_key, user_key
from tqasync.integrations.transfer_queue._index_service import (
    ControllerInfo,
    IndexedRows,
    IndexService,
)
from tqasync.integrations.transfer_queue.keyed_meta import key_list
from tqasync.integrations.transfer_queue.metadata import BatchMeta, describe_field, split_indexes
from tqasync.integrations.transfer_queue.store import StorageKeyNotFoundError

logger = logging.getLogger("tqasync.integrations.transfer_queue.indexed")

FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.25

P = ParamSpec("P")
R = TypeVar("R")

IndexMarks: TypeAlias = tuple[torch.Tensor, torch.Tensor] | tuple[None, None]


class TooFewRows(RuntimeError):
    """Without `polling_mode`, a fetch has timed out waiting for enough ready rows."""


def _methods(method: Callable[P, Coroutine[Any, Any, R]]) -> CallPair[P, R]:
    """Make a client's blocking and async methods that run `method` on its connection's thread."""

    @wraps(method)
    def prepare(*args: P.args, **kwargs: P.kwargs) -> PendingCall[R]:
        return cast(TransferQueueClient, args[0])._conn, method(*args, **kwargs)

    return call_pair(prepare)


class TransferQueueClient:
    """Puts, fetches and clears rows. Each call has an `async_` version.

    Any thread or event loop may call. Get a client from `get_client`, or make one from a config's
    `controller.zmq_info`.
    """

    def __init__(
        self,
        client_id: str,
        controller_info: ControllerInfo,
        zmq_io_threads: int | None = None,
        zmq_max_sockets: int | None = None,
    ) -> None:
        if not isinstance(controller_info, ControllerInfo):
            raise (ValueError if controller_info is None else TypeError)(
                "controller_info must be `controller.zmq_info` of the config that init() or the "
                f"controller's get_config returns, not {controller_info!r}"
            )
        self.client_id = client_id
        self._last_conn = ShimConnection(controller_info)

    @property
    def _conn(self) -> ShimConnection:
        if self._last_conn.thread.inherited:  # a forked child needs a connection of its own
            self._last_conn = ShimConnection(self._last_conn.info)
        return self._last_conn

    def initialize_storage_manager(self, manager_type: str, config: Any) -> None:
        """Check the backend's name. The controller tells a client where its storage is."""
        check_backend(manager_type)

    def close(self) -> None:
        self._last_conn.close()

    def _put(
        self,
        data: TensorDict,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: Parser | None = None,
    ) -> PendingCall[BatchMeta]:
        """Add rows to a partition, or fields to the rows of `metadata` along with its tags."""
        if metadata is None and partition_id is None:
            raise ValueError("put needs a partition_id for new rows, or metadata for old ones")
        size = data.batch_size[0]
        if not size or (metadata is not None and metadata.size != size):
            wanted = "some" if metadata is None else metadata.size or "a metadata with some"
            raise ValueError(f"this put has {size} rows, but needs {wanted}")
        packed = encoding.pack(data, size, data_parser)
        if metadata is not None:
            wait_on_side_streams(metadata.custom_meta)

        async def write() -> BatchMeta:
            if metadata is None:
                return (await self._add_rows(str(partition_id), packed, size)).add_fields(data)
            await self._update_rows(metadata, packed)
            return metadata.add_fields(data)

        return self._conn, write()

    async def _get_meta(
        self,
        data_fields: list[str],
        batch_size: int,
        partition_id: str,
        mode: str = "fetch",
        task_name: str | None = None,
        sampling_config: dict[str, Any] | None = None,
    ) -> BatchMeta:
        """Describe a batch of rows.

        `mode` "fetch" consumes a batch, "force_fetch" names every row, "insert" adds empty rows.
        """
        fields = list(data_fields or ())
        if mode == "force_fetch":
            selection = await self._conn.rpc(IndexService.locate_all, partition_id)
            return await self._describe(selection, fields)
        if mode not in ("fetch", "insert"):
            raise RuntimeError(f"mode must be 'fetch', 'force_fetch' or 'insert', not {mode!r}")
        if data_fields is None or batch_size is None:
            raise RuntimeError(f"mode {mode!r} needs data_fields and a batch_size")
        if mode == "insert":
            indexes: list[int] = []
            if batch_size:
                indexes, _, _ = await self._conn.rpc(IndexService.insert, partition_id, batch_size)
            schema = {field: describe_field() for field in fields}
            return BatchMeta(indexes, [partition_id] * len(indexes), schema)
        if task_name is None:
            raise RuntimeError("mode 'fetch' needs a task_name")
        config = dict(sampling_config or {})
        return await self._fetch(partition_id, fields, batch_size, task_name, config)

    async def _get_data(self, metadata: BatchMeta) -> TensorDict:
        """Read the fields that `metadata` names, for its rows."""
        if not metadata or not (fields := metadata.field_names):
            return TensorDict({}, batch_size=[0])
        parts = [part async for part in self._locate(metadata, create=False)]
        if missing := next((missing for _, _, missing in parts if missing), None):
            raise StorageKeyNotFoundError(missing)
        if len(parts) == 1:
            return await self._conn.store.read(parts[0][1], fields)
        table: dict[str, list[Any]] = {field: [None] * metadata.size for field in fields}
        for positions, rows, _ in parts:
            for field, values in (await self._conn.store.read_rows(rows, fields)).items():
                for position, value in zip(positions, values, strict=True):
                    table[field][position] = value
        batch = {field: encoding.stack(field, values) for field, values in table.items()}
        return TensorDict(batch, batch_size=[metadata.size])

    def _set_custom_meta(self, metadata: BatchMeta) -> PendingCall[None]:
        """Replace the tags of these rows with the meta's."""
        wait_on_side_streams(metadata.custom_meta)
        return self._conn, self._update_rows(metadata, {})

    async def _clear_samples(self, metadata: BatchMeta) -> None:
        for partition, _, indexes in split_indexes(metadata):
            await self._conn.rpc(IndexService.clear, partition, indexes)

    async def _clear_partition(self, partition_id: str) -> None:
        await self._conn.rpc(IndexService.delete, partition_id)

    async def _get_consumption_status(self, task_name: str, partition_id: str) -> IndexMarks:
        """The partition's indexes, and a 1 for each that the task has consumed."""
        found = await self._conn.rpc(IndexService.consumption, partition_id, task_name)
        return _to_tensors(*found) if found else (None, None)

    async def _get_production_status(self, data_fields: list[str], partition_id: str) -> IndexMarks:
        """The partition's indexes, and for each a row with a 1 for every field that it has."""
        fields = list(data_fields or ())
        found = await self._conn.rpc(IndexService.production, partition_id, fields)
        if not found:
            return None, None
        indexes, by_field = _to_tensors(*found)
        return indexes, by_field.T.contiguous()

    async def _check_consumption_status(self, task_name: str, partition_id: str) -> bool:
        return await self._conn.rpc(IndexService.exhausted, partition_id, task_name, None)

    async def _check_production_status(self, data_fields: list[str], partition_id: str) -> bool:
        found = await self._conn.rpc(IndexService.production, partition_id, list(data_fields or ()))
        return found is not None and all(map(all, found[1]))

    async def _reset_consumption(self, partition_id: str, task_name: str | None = None) -> bool:
        await self._conn.rpc(IndexService.reset, partition_id, task_name)
        return True

    async def _get_partition_list(self) -> list[str]:
        return await self._conn.store.partitions()

    async def _kv_retrieve_meta(
        self, keys: list[str] | str, partition_id: str, create: bool = False
    ) -> BatchMeta:
        """Describe these keys' rows, with the fields that all of them have.

        Missing keys are left out, or with `create` get new rows.
        """
        names = list(map(native_key, key_list(keys)))
        selection = await self._conn.rpc(IndexService.retrieve, partition_id, names, create)
        return await self._describe(selection, None)

    async def _kv_retrieve_keys(
        self, global_indexes: list[int] | int, partition_id: str
    ) -> list[str | None]:
        """Each index's key, or None if it has none."""
        indexes = [global_indexes] if isinstance(global_indexes, int) else global_indexes
        if not isinstance(indexes, list) or not all(isinstance(index, int) for index in indexes):
            raise TypeError(f"global_indexes must be an int or a list of them, not {indexes!r}")
        if not indexes:
            raise ValueError("global_indexes is empty")
        _, positions, rows = await self._conn.rpc(IndexService.locate, partition_id, indexes)
        if not rows and partition_id not in await self._conn.store.partitions():
            raise RuntimeError(f"there is no partition {partition_id!r}")
        keys = dict(zip(positions, map(user_key, rows.keys), strict=True))
        return [keys.get(position) for position in range(len(indexes))]

    async def _kv_list(self, partition_id: str | None = None) -> dict[str, dict[str, Any]]:
        return await self._conn.store.listing(partition_id)

    async def _fetch(
        self, partition: str, fields: list[str], size: int, task: str, config: dict[str, Any]
    ) -> BatchMeta:
        """Consume a batch. Without `polling_mode`, retry until there is one or time is up."""
        # TransferQueue gives up at its first check that comes after its timeout.
        timeout = max(
            float(os.environ.get("TQ_CONTROLLER_GET_METADATA_TIMEOUT", 1)),
            float(os.environ.get("TQ_CONTROLLER_GET_METADATA_CHECK_INTERVAL", 5)),
        )

        async def attempt() -> BatchMeta:
            answer = await self._conn.rpc(IndexService.fetch, partition, fields, size, task, config)
            if isinstance(answer, IndexedRows):
                meta = await self._describe(answer, fields)
                meta.production_status[:] = 1
                for field in fields:  # with no field, a batch that was cleared would read as empty
                    meta.field_schema.setdefault(field, describe_field())
                return meta
            if answer.polling:
                return BatchMeta.empty()
            raise TooFewRows(
                f"Timeout: task {task!r} needs {size} rows of partition {partition!r} with the "
                f"fields {fields}, and {answer.ready} are ready after {timeout:.3g} s. Set "
                "controller.polling_mode, or raise TQ_CONTROLLER_GET_METADATA_TIMEOUT"
            )

        # Keyed puts bypass the index service, so it cannot notify this call of new rows.
        pauses = exponential_backoff(FIRST_PAUSE, _LONGEST_PAUSE, time.monotonic() + timeout)
        return await retry(attempt, pauses, on=TooFewRows)

    async def _wait_for_tag(
        self, partition_id: str, tag: str, values: Sequence[str], timeout: float | None = None
    ) -> bool:
        """Wait until a row's `tag` has one of the string `values`. TransferQueue lacks this call.

        A row ends only one wait for these values, in any process, even if it took its value before
        the call. So list the rows after each wait. Returns False if `timeout` seconds pass first,
        or if the partition is removed.
        """
        if isinstance(values, str) or {type(text) for text in (tag, *values)} != {str}:
            raise TypeError(f"give a tag's name and a list of strings, not {tag!r} and {values!r}")
        return await self._conn.store.wait_for_tag(partition_id, tag, sorted(values), timeout)

    async def _describe(self, selection: IndexedRows, fields: Sequence[str] | None) -> BatchMeta:
        """Build a selection's `BatchMeta`, with `fields` or else the fields that all rows have.

        A row is ready if it has each of those fields that any selected row has.
        """
        indexes, positions, rows = selection
        fields = encoding.fields_among(rows.fields) if fields is None else fields
        tags: list[dict[Any, Any]] = [{}] * len(indexes)
        for position, tag in zip(positions, encoding.user_tags(rows.tags), strict=True):
            tags[position] = tag
        schema: dict[str, dict[str, Any]] = {}
        counts = np.zeros(len(indexes), np.int64)
        async for field, positions, headers in self._read_headers(selection, fields):
            padded = np.zeros((len(indexes), headers.shape[1]), np.int64)
            padded[positions] = headers
            schema[field] = encoding.schema_of(padded)
            counts[positions] += 1
        ready = (counts == len(schema)) & bool(schema)
        return BatchMeta(indexes, [rows.partition] * len(indexes), schema, ready, custom_meta=tags)

    async def _read_headers(
        self, selection: IndexedRows, fields: Sequence[str]
    ) -> AsyncIterator[tuple[str, list[int], encoding.Headers]]:
        """Yield each field that some rows have, with those rows' positions and headers."""
        _, positions, rows = selection
        if not rows:
            return
        wanted, store = list(dict.fromkeys(fields)), self._conn.store
        common = [field for field in wanted if encoding.header_name(field) in rows.fields]
        with suppress(tqasync.NotFound):  # some have just been cleared
            for field, headers in zip(common, await store.headers(rows, common), strict=True):
                wanted.remove(field)
                yield field, positions, headers
        position_of = dict(zip(rows.keys, positions, strict=True))
        keys = encoding.native_keys(rows)
        for field in wanted:
            while found := await store.find(rows.partition, keys, [encoding.header_name(field)]):
                with suppress(tqasync.NotFound):
                    [headers] = await store.headers(found, [field])
                    yield field, [position_of[key] for key in found.keys], headers
                    break

    async def _add_rows(self, partition: str, data: dict[str, Column], size: int) -> BatchMeta:
        """Insert rows at new indexes, and write their fields."""
        indexes, _, rows = await self._conn.rpc(IndexService.insert, partition, size)
        try:
            await self._conn.store.update(rows, data, [{}] * len(rows))
        except BaseException:
            # Rows that never get their fields would keep the partition from ever being consumed.
            with suppress(RuntimeError):
                await self._conn.rpc(IndexService.clear, partition, indexes)
            raise
        return BatchMeta(indexes, [partition] * size)

    async def _update_rows(self, meta: BatchMeta, data: dict[str, Column]) -> None:
        """Add fields to the meta's rows, and store its tags."""
        async for positions, rows, missing in self._locate(meta, create=True):
            if missing:
                logger.warning("%s, so nothing is written to them", missing)
            if rows:
                part = data
                if len(positions) != meta.size:
                    part = {field: column.take(positions) for field, column in data.items()}
                tags = [meta.custom_meta[row] for row in positions]
                await self._conn.store.update(rows, part, tags)

    async def _locate(
        self, meta: BatchMeta, *, create: bool
    ) -> AsyncIterator[tuple[list[int], tqasync.BatchMeta, str | None]]:
        """Look up a meta's rows in the queue. With `create`, reserved indexes get rows.

        Yields for each partition the rows' positions in the meta, the rows, and a message if some
        are missing.
        """
        for partition, positions, indexes in split_indexes(meta):
            _, found, rows = await self._conn.rpc(IndexService.locate, partition, indexes, create)
            missing = sorted(set(indexes) - {indexes[position] for position in found})
            shown = abbreviate(map(str, missing), len(missing))
            message = f"partition {partition!r} has no rows at the indexes {shown}"
            yield [positions[position] for position in found], rows, message if missing else None

    put, async_put = call_pair(_put)
    get_meta, async_get_meta = _methods(_get_meta)
    get_data, async_get_data = _methods(_get_data)
    set_custom_meta, async_set_custom_meta = call_pair(_set_custom_meta)
    clear_samples, async_clear_samples = _methods(_clear_samples)
    clear_partition, async_clear_partition = _methods(_clear_partition)
    get_consumption_status, async_get_consumption_status = _methods(_get_consumption_status)
    get_production_status, async_get_production_status = _methods(_get_production_status)
    check_consumption_status, async_check_consumption_status = _methods(_check_consumption_status)
    check_production_status, async_check_production_status = _methods(_check_production_status)
    reset_consumption, async_reset_consumption = _methods(_reset_consumption)
    get_partition_list, async_get_partition_list = _methods(_get_partition_list)
    kv_retrieve_meta, async_kv_retrieve_meta = _methods(_kv_retrieve_meta)
    kv_retrieve_keys, async_kv_retrieve_keys = _methods(_kv_retrieve_keys)
    kv_list, async_kv_list = _methods(_kv_list)
    wait_for_tag, async_wait_for_tag = _methods(_wait_for_tag)


def _to_tensors(indexes: list[int], marks: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(indexes, dtype=torch.int64), torch.tensor(marks, dtype=torch.int8)

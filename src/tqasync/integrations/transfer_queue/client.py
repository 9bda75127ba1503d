"""TransferQueue's client. Each call has an `async_` twin, and works from any thread or loop."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import torch
from tensordict import TensorDict

from tqasync.integrations.transfer_queue import _indexed as indexed
from tqasync.integrations.transfer_queue._config import check_backend
from tqasync.integrations.transfer_queue._connection import Job, ShimConnection, twins
from tqasync.integrations.transfer_queue._index_client import ControllerInfo
from tqasync.integrations.transfer_queue._index_service import IndexService
from tqasync.integrations.transfer_queue._keyed import key_list
from tqasync.integrations.transfer_queue._packing import Parser, pack
from tqasync.integrations.transfer_queue.metadata import BatchMeta
from tqasync.integrations.transfer_queue.store import native_key, user_key

P = ParamSpec("P")
R = TypeVar("R")

Marks: TypeAlias = tuple[torch.Tensor, torch.Tensor] | tuple[None, None]


def _on_link(
    method: Callable[Concatenate["TransferQueueClient", P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate["TransferQueueClient", P], Job[R]]:
    @wraps(method)
    def start(self: "TransferQueueClient", /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        return Job(self._link, method(self, *args, **kwargs))

    return start


class TransferQueueClient:
    """Get one from `get_client`, or make one from a config's `controller.zmq_info`."""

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
        self._connected = ShimConnection(controller_info)

    @property
    def _link(self) -> ShimConnection:
        if self._connected.inherited:  # by a forked child, which needs its own
            self._connected = ShimConnection(self._connected.info)
        return self._connected

    def initialize_storage_manager(self, manager_type: str, config: Any) -> None:
        """Only checks the backend's name, since the controller tells a client of its storage."""
        check_backend(manager_type)

    def close(self) -> None:
        self._connected.close()

    def _put(
        self,
        data: TensorDict,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: Parser | None = None,
    ) -> Job[BatchMeta]:
        """Add rows to a partition, or fields to the rows of `metadata` along with its tags."""
        if metadata is None and partition_id is None:
            raise ValueError("put needs a partition_id for new rows, or metadata for old ones")
        size, link = data.batch_size[0], self._link
        if not size or (metadata is not None and metadata.size != size):
            wanted = "some" if metadata is None else metadata.size or "a metadata with some"
            raise ValueError(f"this put has {size} rows, but needs {wanted}")
        columns = pack(data, size, data_parser)

        async def write() -> BatchMeta:
            if metadata is None:
                return (await indexed.add(link, str(partition_id), columns, size)).add_fields(data)
            await indexed.update(link, metadata, columns)
            return metadata.add_fields(data)

        return Job(link, write())

    @_on_link
    async def _get_meta(
        self,
        data_fields: list[str],
        batch_size: int,
        partition_id: str,
        mode: str = "fetch",
        task_name: str | None = None,
        sampling_config: dict[str, Any] | None = None,
    ) -> BatchMeta:
        """`mode` "fetch" consumes a batch, "force_fetch" names every row, "insert" makes some."""
        link, fields = self._link, list(data_fields or ())
        if mode == "force_fetch":
            everything = await link.ask(IndexService.everything, partition_id)
            return await indexed.describe(link, everything, fields)
        if mode not in ("fetch", "insert"):
            raise RuntimeError(f"mode must be 'fetch', 'force_fetch' or 'insert', not {mode!r}")
        if data_fields is None or batch_size is None:
            raise RuntimeError(f"mode {mode!r} needs data_fields and a batch_size")
        if mode == "insert":
            return await indexed.insert(link, partition_id, fields, batch_size)
        if task_name is None:
            raise RuntimeError("mode 'fetch' needs a task_name")
        config = dict(sampling_config or {})
        return await indexed.fetch(link, partition_id, fields, batch_size, task_name, config)

    @_on_link
    async def _get_data(self, metadata: BatchMeta) -> TensorDict:
        return await indexed.read(self._link, metadata or BatchMeta.empty())

    @_on_link
    async def _set_custom_meta(self, metadata: BatchMeta) -> None:
        """Replace the tags of these rows with the meta's."""
        await indexed.update(self._link, metadata, {})

    @_on_link
    async def _clear_samples(self, metadata: BatchMeta) -> None:
        await indexed.clear(self._link, metadata)

    @_on_link
    async def _clear_partition(self, partition_id: str) -> None:
        await self._link.ask(IndexService.delete, partition_id)

    @_on_link
    async def _get_consumption_status(self, task_name: str, partition_id: str) -> Marks:
        """The partition's indexes, and a 1 for each that the task has consumed."""
        found = await self._link.ask(IndexService.consumption, partition_id, task_name)
        return _marks(*found) if found else (None, None)

    @_on_link
    async def _get_production_status(self, data_fields: list[str], partition_id: str) -> Marks:
        """The partition's indexes, and for each a row with a 1 for every field that it has."""
        found = await self._link.ask(IndexService.production, partition_id, list(data_fields or ()))
        if not found:
            return None, None
        indexes, by_field = _marks(*found)
        return indexes, by_field.T.contiguous()

    @_on_link
    async def _check_consumption_status(self, task_name: str, partition_id: str) -> bool:
        return await self._link.ask(IndexService.exhausted, partition_id, task_name, None)

    @_on_link
    async def _check_production_status(self, data_fields: list[str], partition_id: str) -> bool:
        found = await self._link.ask(IndexService.production, partition_id, list(data_fields or ()))
        return found is not None and all(map(all, found[1]))

    @_on_link
    async def _reset_consumption(self, partition_id: str, task_name: str | None = None) -> bool:
        await self._link.ask(IndexService.reset, partition_id, task_name)
        return True

    @_on_link
    async def _get_partition_list(self) -> list[str]:
        return await self._link.store.partitions()

    @_on_link
    async def _kv_retrieve_meta(
        self, keys: list[str] | str, partition_id: str, create: bool = False
    ) -> BatchMeta:
        """These keys' rows, with the fields that all have. Missing ones are made, or left out."""
        names = list(map(native_key, key_list(keys)))
        selection = await self._link.ask(IndexService.retrieve, partition_id, names, create)
        return await indexed.describe(self._link, selection, None)

    @_on_link
    async def _kv_retrieve_keys(
        self, global_indexes: list[int] | int, partition_id: str
    ) -> list[str | None]:
        """Each index's key, or None if it has none."""
        indexes = [global_indexes] if isinstance(global_indexes, int) else global_indexes
        if not isinstance(indexes, list) or not all(isinstance(it, int) for it in indexes):
            raise TypeError(f"global_indexes must be an int or a list of them, not {indexes!r}")
        if not indexes:
            raise ValueError("global_indexes is empty")
        _, positions, rows = await self._link.ask(IndexService.locate, partition_id, indexes)
        if not rows and partition_id not in await self._link.store.partitions():
            raise RuntimeError(f"there is no partition {partition_id!r}")
        keys = dict(zip(positions, map(user_key, rows.keys), strict=True))
        return [keys.get(position) for position in range(len(indexes))]

    @_on_link
    async def _kv_list(self, partition_id: str | None = None) -> dict[str, dict[str, Any]]:
        return await self._link.store.listing(partition_id)

    put, async_put = twins(_put)
    get_meta, async_get_meta = twins(_get_meta)
    get_data, async_get_data = twins(_get_data)
    set_custom_meta, async_set_custom_meta = twins(_set_custom_meta)
    clear_samples, async_clear_samples = twins(_clear_samples)
    clear_partition, async_clear_partition = twins(_clear_partition)
    get_consumption_status, async_get_consumption_status = twins(_get_consumption_status)
    get_production_status, async_get_production_status = twins(_get_production_status)
    check_consumption_status, async_check_consumption_status = twins(_check_consumption_status)
    check_production_status, async_check_production_status = twins(_check_production_status)
    reset_consumption, async_reset_consumption = twins(_reset_consumption)
    get_partition_list, async_get_partition_list = twins(_get_partition_list)
    kv_retrieve_meta, async_kv_retrieve_meta = twins(_kv_retrieve_meta)
    kv_retrieve_keys, async_kv_retrieve_keys = twins(_kv_retrieve_keys)
    kv_list, async_kv_list = twins(_kv_list)


def _marks(indexes: list[int], marks: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(indexes, dtype=torch.int64), torch.tensor(marks, dtype=torch.int8)

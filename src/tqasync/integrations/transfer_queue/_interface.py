"""TransferQueue's functions. Each keyed one has an `async_` twin."""

from os import PathLike
from pathlib import Path
from typing import Any

from tensordict import TensorDict, TensorDictBase

from tqasync.integrations.transfer_queue import _checkpoints as checkpoints
from tqasync.integrations.transfer_queue import _keyed as keyed
from tqasync.integrations.transfer_queue._connection import Job, ShimConnection, twins
from tqasync.integrations.transfer_queue._packing import Parser, pack, pack_row
from tqasync.integrations.transfer_queue._session import Session
from tqasync.integrations.transfer_queue.client import TransferQueueClient
from tqasync.integrations.transfer_queue.keyed_meta import KVBatchMeta, check_unique

# These functions take no client, so here the layer has to keep one for the process.
_session = Session()


def init(conf: Any = None) -> Any:
    """Start the system with this config, a dict or OmegaConf's, and return the whole config.

    If it runs already, only attach this process to it, and return `conf` as it was given.
    """
    return _session.init(conf)


def close() -> None:
    """Stop the system for every process, and remove its actors."""
    _session.close()


def get_client() -> TransferQueueClient:
    """This process's client, after `init`."""
    return _session.get_client()


def get_metrics_endpoint() -> str | None:
    """The host and port that serve /metrics, if the config has `metrics.enabled`."""
    return _session.get_metrics_endpoint()


def save_checkpoint(
    checkpoint_dir: str | PathLike[str],
    *,
    include_storage: bool = True,
    metadata: dict[str, Any] | None = None,
) -> None:
    """Save indexes, consumption, the sampler, and rows, whatever `include_storage` says."""
    checkpoints.save(_initialized_link(), Path(checkpoint_dir).absolute(), metadata or {})


def load_checkpoint(checkpoint_dir: str | PathLike[str]) -> None:
    """Replace all that the system holds with a checkpoint. Its clients stay connected."""
    checkpoints.load(_initialized_link(), Path(checkpoint_dir).absolute())


def _kv_put(
    key: str,
    partition_id: str,
    fields: TensorDict | dict[str, Any] | None = None,
    tag: dict[str, Any] | None = None,
    data_parser: Parser | None = None,
) -> Job[KVBatchMeta]:
    """Add or replace fields of one row, and merge `tag` into its tags."""
    if fields is None and tag is None:
        raise ValueError("kv_put needs fields or a tag")
    link, keys = _link(), keyed.key_list([key])
    if fields is None or isinstance(fields, dict):
        columns = pack_row(fields, data_parser) if fields else {}
    elif isinstance(fields, TensorDictBase):
        columns = pack(fields, 1, data_parser)
    else:
        raise ValueError(f"fields must be a dict or a TensorDict, not {type(fields).__name__}")
    return Job(link, keyed.put(link, keys, partition_id, columns, [tag or {}]))


def _kv_batch_put(
    keys: list[str],
    partition_id: str,
    fields: TensorDict | None = None,
    tags: list[dict[str, Any]] | None = None,
    data_parser: Parser | None = None,
) -> Job[KVBatchMeta]:
    """As `kv_put`, for a row per key. All are written, or none."""
    if fields is None and tags is None:
        raise ValueError("kv_batch_put needs fields or tags")
    if fields is not None and fields.batch_size[0] != len(keys):
        raise ValueError(f"there are {len(keys)} keys, but fields has {fields.batch_size[0]} rows")
    link, keys = _link(), keyed.key_list(keys)
    if tags is not None and len(tags) != len(keys):
        raise ValueError(f"there are {len(keys)} keys, but {len(tags)} tags")
    check_unique("keys", keys)
    columns = {} if fields is None else pack(fields, len(keys), data_parser)
    return Job(link, keyed.put(link, keys, partition_id, columns, tags or [{}] * len(keys)))


def _kv_batch_get(
    keys: list[str] | str, partition_id: str, select_fields: list[str] | str | None = None
) -> Job[TensorDict]:
    """The rows in the order of `keys`. Missing keys, and fields that a row lacks, are left out."""
    link = _link()
    return Job(link, keyed.get(link, keyed.key_list(keys), partition_id, _listed(select_fields)))


def _kv_batch_get_by_meta(
    meta: KVBatchMeta, select_fields: list[str] | str | None = None
) -> Job[TensorDict]:
    """As `kv_batch_get`, for the meta's keys and, by default, its fields."""
    if meta.partition_id is None:
        raise ValueError("this KVBatchMeta has no partition_id")
    wanted = _listed(select_fields)
    if wanted is not None and (meta.fields is None or not set(wanted) <= set(meta.fields)):
        raise ValueError(f"{wanted} are not all among the meta's fields, {meta.fields}")
    return _kv_batch_get(meta.keys, meta.partition_id, meta.fields if wanted is None else wanted)


def _kv_list(partition_id: str | None = None) -> Job[dict[str, dict[str, Any]]]:
    """By partition and then by key, the tags of every keyed row, oldest first."""
    link = _link()
    return Job(link, link.store.listing(partition_id))


def _kv_clear(keys: list[str] | str, partition_id: str) -> Job[None]:
    """Remove those of these rows that are there."""
    link = _link()
    return Job(link, keyed.clear(link, keyed.key_list(keys), partition_id))


kv_put, async_kv_put = twins(_kv_put)
kv_batch_put, async_kv_batch_put = twins(_kv_batch_put)
kv_batch_get, async_kv_batch_get = twins(_kv_batch_get)
kv_batch_get_by_meta, async_kv_batch_get_by_meta = twins(_kv_batch_get_by_meta)
kv_list, async_kv_list = twins(_kv_list)
kv_clear, async_kv_clear = twins(_kv_clear)


def _link() -> ShimConnection:
    return _session.attached_client()._link


def _initialized_link() -> ShimConnection:
    try:
        return get_client()._link
    except AssertionError as error:
        raise RuntimeError(str(error)) from None


def _listed(fields: list[str] | str | None) -> list[str] | None:
    return [fields] if isinstance(fields, str) else fields

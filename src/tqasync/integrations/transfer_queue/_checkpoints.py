"""Saves and loads checkpoints: the queue's own, the index service's state, the user's metadata.

A new checkpoint is written beside the old one, and replaces it only once it is complete.
"""

import json
import os
import pickle
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
from fsspec.implementations.local import LocalFileSystem

from tqasync._formats import checkpoint_file
from tqasync._formats.common import sync_path
from tqasync.errors import Error
from tqasync.integrations.transfer_queue._connection import ShimConnection
from tqasync.integrations.transfer_queue._index_service import IndexCheckpoint, IndexService
from tqasync.integrations.transfer_queue._lifecycle import get_client

T = TypeVar("T")

_VERSION = 1
_METADATA = "metadata.json"  # programs read its "user_metadata" themselves
_STATE = "controller_state.pkl"
_QUEUE = "queue"


def save_checkpoint(
    checkpoint_dir: str | os.PathLike[str],
    *,
    include_storage: bool = True,
    metadata: dict[str, Any] | None = None,
) -> None:
    """Save indexes, consumption, the sampler, and rows, whatever `include_storage` says."""
    conn, folder = _initialized_connection(), Path(checkpoint_dir).absolute()
    summary = {"storage_saved": True, "user_metadata": metadata or {}, "tqasync_format": _VERSION}
    text = json.dumps(summary, indent=2)
    new, old = _sibling(folder, "tmp"), _sibling(folder, "old")
    _recover(folder)
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir(parents=True)
    try:
        state = conn.call(conn.rpc(IndexService.save, str(new / _QUEUE)))
        if not (new / _QUEUE).exists():
            raise RuntimeError(
                f"the controller wrote its rows to a {folder.parent} that is not this node's: "
                "save to a folder that every node sees"
            )
        for name, data in {_STATE: cloudpickle.dumps(state), _METADATA: text.encode()}.items():
            (new / name).write_bytes(data)
            sync_path(new / name)
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        new.rename(folder)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        _recover(folder)
    shutil.rmtree(old, ignore_errors=True)


def load_checkpoint(checkpoint_dir: str | os.PathLike[str]) -> None:
    """Replace all that the system holds with a checkpoint. Its clients stay connected."""
    conn, folder = _initialized_connection(), Path(checkpoint_dir).absolute()
    _recover(folder)
    summary = _read(folder / _METADATA, lambda data: dict(json.loads(data)))
    if (version := summary.get("tqasync_format")) != _VERSION:
        writer = "TransferQueue itself" if version is None else "another release of tqasync"
        raise RuntimeError(f"the checkpoint {folder} was written by {writer}: load it with that")
    state: IndexCheckpoint = _read(folder / _STATE, pickle.loads)
    if conn.call(conn.store.partitions()):
        _verify(folder / _QUEUE)
    conn.call(conn.rpc(IndexService.load, str(folder / _QUEUE), state))


def _initialized_connection() -> ShimConnection:
    try:
        return get_client()._conn
    except AssertionError as error:
        raise RuntimeError(str(error)) from None


def _read(path: Path, parse: Callable[[bytes], T]) -> T:
    data = path.read_bytes()
    try:
        return parse(data)
    except Exception as error:
        raise RuntimeError(f"{path} is damaged, or needs code that is missing: {error}") from error


def _verify(folder: Path) -> None:
    """Read the queue's checkpoint through, since a restore first deletes the current rows."""
    try:
        with closing(checkpoint_file.CheckpointReader(LocalFileSystem(), str(folder))) as reader:
            for _ in reader.begin()[0].frames:
                reader.next()
    except Error as error:
        raise RuntimeError(f"cannot restore {folder}: {error}") from error


def _sibling(folder: Path, suffix: str) -> Path:
    return folder.with_name(f"{folder.name}.{suffix}")


def _recover(folder: Path) -> None:
    """Undo a replacement that stopped between its two renames."""
    if not folder.exists() and (old := _sibling(folder, "old")).exists():
        old.rename(folder)

"""A checkpoint's folder: the queue's own checkpoint, the actor's state, and the user's metadata.

A new one is made beside the old, which it replaces only once it is whole.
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
from tqasync.errors import Error
from tqasync.integrations.transfer_queue._connection import Job, ShimConnection
from tqasync.integrations.transfer_queue._index_service import IndexCheckpoint, IndexService

T = TypeVar("T")

_VERSION = 1
_METADATA = "metadata.json"  # programs read its "user_metadata" themselves
_STATE = "controller_state.pkl"
_QUEUE = "queue"


def save(link: ShimConnection, folder: Path, metadata: dict[str, Any]) -> None:
    summary = {"storage_saved": True, "user_metadata": metadata, "tqasync_format": _VERSION}
    text = json.dumps(summary, indent=2)
    new, old = _beside(folder, "tmp"), _beside(folder, "old")
    _recover(folder)
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir(parents=True)
    try:
        state = Job(link, link.ask(IndexService.save, str(new / _QUEUE))).wait()
        if not (new / _QUEUE).exists():
            raise RuntimeError(
                f"the controller wrote its rows to a {folder.parent} that is not this node's: "
                "save to a folder that every node sees"
            )
        _write(new / _STATE, cloudpickle.dumps(state))
        _write(new / _METADATA, text.encode())
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        new.rename(folder)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        _recover(folder)
    shutil.rmtree(old, ignore_errors=True)


def load(link: ShimConnection, folder: Path) -> None:
    _recover(folder)
    summary = _read(folder / _METADATA, lambda data: dict(json.loads(data)))
    if (version := summary.get("tqasync_format")) != _VERSION:
        writer = "TransferQueue itself" if version is None else "another release of tqasync"
        raise RuntimeError(f"the checkpoint {folder} was written by {writer}: load it with that")
    state: IndexCheckpoint = _read(folder / _STATE, pickle.loads)
    if Job(link, link.store.partitions()).wait():
        _verify(folder / _QUEUE)
    Job(link, link.ask(IndexService.load, str(folder / _QUEUE), state)).wait()


def _read(path: Path, parse: Callable[[bytes], T]) -> T:
    data = path.read_bytes()
    try:
        return parse(data)
    except Exception as error:
        raise RuntimeError(f"{path} is damaged, or needs code that is missing: {error}") from error


def _verify(folder: Path) -> None:
    """Rows must be cleared before a restore, so first see that there are some to replace them."""
    try:
        with closing(checkpoint_file.CheckpointReader(LocalFileSystem(), str(folder))) as reader:
            for _ in reader.begin()[0].frames:
                reader.next()
    except Error as error:
        raise RuntimeError(f"cannot restore {folder}: {error}") from error


def _beside(folder: Path, suffix: str) -> Path:
    return folder.with_name(f"{folder.name}.{suffix}")


def _recover(folder: Path) -> None:
    """Undo a replacement that stopped between its two renames."""
    if not folder.exists() and (old := _beside(folder, "old")).exists():
        old.rename(folder)


def _write(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())

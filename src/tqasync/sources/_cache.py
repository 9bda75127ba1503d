"""The on-disk cache of sources' indexes, each built by the first process that needs it.

An entry is a folder, named by a hash of all that it depends on, which appears whole or not at all.
A lock file beside it admits one builder. So hosts that share the folder build once, the
others build once each, and no rank ever waits for one that does not come.
"""

import errno
import json
import logging
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from uuid import uuid4

from xxhash import xxh3_128_hexdigest

from tqasync._formats.common import sync_path
from tqasync.errors import ConfigError

logger = logging.getLogger("tqasync.sources.cache")

Folder: TypeAlias = str | os.PathLike[str] | None

FORMAT = 1
_MANIFEST = "manifest.json"
_WARN_AFTER, _POLL = 30.0, 0.01  # seconds


class CacheEntry(NamedTuple):
    """A finished entry: its folder, and the JSON value that its builder returned."""

    folder: Path
    metadata: Any


class IndexCache:
    """Finds and builds entries in the chosen folder, or else in the user's cache folder."""

    def __init__(self, folder: Folder) -> None:
        chosen = folder or os.environ.get("TQASYNC_CACHE_DIR")
        if chosen and "://" in os.fspath(chosen):
            raise ConfigError(
                "`cache_dir=` or TQASYNC_CACHE_DIR must be a folder's path, not a URL"
            )
        self._chosen = Path(chosen).expanduser().absolute() if chosen else None

    def find(self, kind: str, key: Any) -> CacheEntry | None:
        return _load(self._entry_path(kind, key))

    def entry(self, kind: str, key: Any, build: Callable[[Path], Any]) -> CacheEntry:
        """The entry for `key`. If there is none, `build` fills a folder and returns metadata."""
        path = self._entry_path(kind, key)
        if entry := _load(path):
            return entry
        with _build_lock(path) as scratch:
            return _load(path) or _build(path, scratch, build)

    def _entry_path(self, kind: str, key: Any) -> Path:
        # The default is looked up each time, since this object may be unpickled on another host.
        root = self._chosen or (
            Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tqasync"
        )
        return root / f"v{FORMAT}" / f"{kind}-{xxh3_128_hexdigest(json.dumps(key).encode())}"


def _load(path: Path) -> CacheEntry | None:
    """The entry at this path, or None if it is missing or incomplete."""
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        whole = all((path / name).stat().st_size == n for name, n in manifest["files"].items())
        return CacheEntry(path, manifest["facts"]) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


@contextmanager
def _build_lock(path: Path) -> Iterator[Path]:
    """Wait for any other builder of this entry, and yield a scratch path to build it in.

    `FileLock` is avoided: from Python 3.12 on it adds an audit hook, which slows every `id` and
    `deepcopy` of the user's process for good.
    """
    import filelock  # which takes a while, and only a builder needs

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise ConfigError(
            f"cannot keep an index in {path.parent} ({error.strerror}): "
            "set `cache_dir=` or TQASYNC_CACHE_DIR to a folder that can be written"
        ) from None
    locked = False
    try:
        locked = _acquire(lock, path)
        # Some file systems lock within a host only. A host's next builder clears what a killed
        # one left.
        yield Path(f"{path}.{socket.gethostname() if locked else uuid4().hex}.partial")
    finally:
        if locked:  # closing is not enough while a forked child has the descriptor
            filelock.unlock_descriptor(lock)
        os.close(lock)


def _acquire(lock: int, path: Path) -> bool:
    """Take the lock, or return False where the file system has none.

    Without locks several processes may build, and the first one wins.
    """
    from filelock import lock_descriptor

    try:
        for _ in range(int(_WARN_AFTER / _POLL)):
            if lock_descriptor(lock, blocking=False):
                return True
            time.sleep(_POLL)
        logger.warning("still waiting for the process that builds the index %s", path)
        return lock_descriptor(lock)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False


def _build(path: Path, scratch: Path, build: Callable[[Path], Any]) -> CacheEntry:
    """Build an entry in `scratch`, and publish it by an atomic rename."""
    logger.info("building the index %s", path)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        metadata = build(scratch)
        files = {file.name: file.stat().st_size for file in scratch.iterdir()}
        for name in files:  # so that no crash leaves a file with its size but other contents
            sync_path(scratch / name)
        manifest = json.dumps({"files": files, "facts": metadata})
        (scratch / _MANIFEST).write_text(manifest)
        if path.exists() and not _load(path):
            shutil.rmtree(path, ignore_errors=True)
        try:
            scratch.rename(path)
        except OSError:
            if not _load(path):
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return CacheEntry(path, json.loads(manifest)["facts"])

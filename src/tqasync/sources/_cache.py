"""A folder of indexes, each built by the first process that needs it.

An entry is a folder, named by a hash of all that it depends on, which appears whole or not at all.
Builders take turns by a lock on a file beside it. So hosts that share the folder build once, the
others build once each, and no rank ever waits for one that does not come.
"""

import errno
import fcntl
import json
import logging
import os
import shutil
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from uuid import uuid4

from xxhash import xxh3_128_hexdigest

from tqasync.errors import ConfigError

logger = logging.getLogger("tqasync.sources.cache")

Folder: TypeAlias = str | os.PathLike[str] | None

FORMAT = 1
_MANIFEST = "manifest.json"
_WARN_AFTER = 30.0


class CacheEntry(NamedTuple):
    folder: Path
    facts: Any


class IndexCache:
    def __init__(self, folder: Folder) -> None:
        chosen = folder or os.environ.get("TQASYNC_CACHE_DIR")
        if chosen and "://" in os.fspath(chosen):
            raise ConfigError("cache_dir (or TQASYNC_CACHE_DIR) must be a folder's path, not a URL")
        self._chosen = Path(chosen).expanduser().absolute() if chosen else None

    def find(self, kind: str, key: Any) -> CacheEntry | None:
        return _load(self._place(kind, key))

    def entry(self, kind: str, key: Any, build: Callable[[Path], Any]) -> CacheEntry:
        """The entry for `key`. If there is none, `build` fills a folder and returns its facts."""
        place = self._place(kind, key)
        if entry := _load(place):
            return entry
        with _turn(place) as scratch:
            return _load(place) or _build(place, scratch, build)

    def _place(self, kind: str, key: Any) -> Path:
        # The default is that of the host on which this copy finds itself.
        root = self._chosen or (
            Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tqasync"
        )
        return root / f"v{FORMAT}" / f"{kind}-{xxh3_128_hexdigest(json.dumps(key).encode())}"


def _load(place: Path) -> CacheEntry | None:
    """None unless the entry is there and whole."""
    try:
        manifest = json.loads((place / _MANIFEST).read_bytes())
        whole = all((place / name).stat().st_size == n for name, n in manifest["files"].items())
        return CacheEntry(place, manifest["facts"]) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


@contextmanager
def _turn(place: Path) -> Iterator[Path]:
    """Wait for any other builder of this entry. Gives a name under which to build it."""
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(f"{place}.lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise ConfigError(
            f"cannot keep an index in {place.parent} ({error.strerror}): "
            "set cache_dir or TQASYNC_CACHE_DIR to a folder that can be written"
        ) from None
    locked = False
    try:
        locked = _acquire(lock, place)
        # Some file systems lock within a host only. A host's next builder clears what a killed
        # one left.
        yield Path(f"{place}.{socket.gethostname() if locked else uuid4().hex}.partial")
    finally:
        if locked:  # closing is not enough while a forked child has the descriptor
            fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)


def _acquire(lock: int, place: Path) -> bool:
    """False where the file system has no locks. Then several may build, and the first one wins."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        message = "still waiting for the process that builds the index %s"
        warning = threading.Timer(_WARN_AFTER, logger.warning, (message, place))
        warning.daemon = True
        warning.start()
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        finally:
            warning.cancel()
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _build(place: Path, scratch: Path, build: Callable[[Path], Any]) -> CacheEntry:
    logger.info("building the index %s", place)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        facts = build(scratch)
        files = {path.name: _flush(path) for path in scratch.iterdir()}
        manifest = json.dumps({"files": files, "facts": facts})
        (scratch / _MANIFEST).write_text(manifest)
        if place.exists() and not _load(place):
            shutil.rmtree(place, ignore_errors=True)
        try:
            scratch.rename(place)
        except OSError:
            if not _load(place):
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return CacheEntry(place, json.loads(manifest)["facts"])


def _flush(path: Path) -> int:
    """Its size, once a crash can no longer leave it that size with other contents."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path.stat().st_size

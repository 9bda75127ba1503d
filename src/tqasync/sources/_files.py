"""Finds the files that a path, a glob or a URL names, and notices when one of them changes."""

import glob
import mmap
import os
import shutil
import socket
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeAlias
from urllib.parse import urlsplit
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from tqasync.errors import ConfigError, DataLost
from tqasync.sources._cache import IndexCache

Location: TypeAlias = str | os.PathLike[str]
Locations: TypeAlias = Location | Iterable[Location]
Options: TypeAlias = Mapping[str, Any] | None

_STAMPS = (
    "ETag", "etag", "generation", "CRC", "blob_id", "sha",
    "LastModified", "Last-Modified", "mtime", "modify", "created",
)  # fmt: skip
_SAMPLE_BYTES = 4096


@dataclass(frozen=True, repr=False)
class File:
    """A file as it was when it was found. `url` is an absolute path if the file is local."""

    url: str
    options: Options
    size: int
    stamp: str
    host: str = field(default_factory=socket.gethostname)
    sighting: str = field(default_factory=lambda: uuid4().hex, compare=False)
    """Stands in for a stamp in the cache, since a file that has none may change unnoticed."""

    @classmethod
    def at(cls, url: str, options: Options) -> "File":
        return cls(url, options, *_stat(url, options))

    @property
    def is_local(self) -> bool:
        return _is_local(self.url)

    def open(self) -> IO[bytes]:
        if self.is_local:
            return open(self.url, "rb")
        system, path = _filesystem(self.url, self.options)
        file: IO[bytes] = system.open(path, "rb")
        weakref.finalize(file, id, system)  # an archive's system closes its files when it is freed
        return file

    def check(self) -> None:
        """Raise `DataLost` if the file has changed, since its index would then give wrong rows."""
        try:
            size, stamp = _stat(self.url, self.options)
        except OSError as error:
            raise DataLost(f"{self} cannot be read on {socket.gethostname()}: {error}") from None
        own_copy = self.is_local and self.host != socket.gethostname()
        if size != self.size or (stamp != self.stamp and not own_copy):
            raise DataLost(f"{self} has changed since its source was made: make the source again")

    def identity(self) -> list[Any]:
        """A cache key that differs whenever the file's contents do."""
        self.check()
        if not self.is_local:
            return [self.url, self.size, self.stamp or self.sighting]
        with self.open() as file:
            status = os.fstat(file.fileno())
            # Two writes within one tick of the kernel's clock have the same times.
            ends = file.read(_SAMPLE_BYTES) + os.pread(
                file.fileno(), _SAMPLE_BYTES, max(self.size - _SAMPLE_BYTES, 0)
            )
        times = [status.st_mtime_ns, status.st_ctime_ns]
        return [os.path.realpath(self.url), self.size, *times, xxh3_64_hexdigest(ends)]

    def on_disk(self, cache: IndexCache) -> Path:
        """A local path: that of the file itself, or of a cached copy of a remote one."""
        if self.is_local:
            self.check()
            return Path(self.url)
        return cache.entry("copy", self.identity(), self._copy).folder / "data"

    def _copy(self, folder: Path) -> None:
        with self.open() as file, (folder / "data").open("wb") as copy:
            shutil.copyfileobj(file, copy, 1 << 20)
        self.check()

    def __repr__(self) -> str:
        return _redact(self.url)


def urls_of(where: Locations) -> list[str]:
    """Check a path, glob, URL or list of them, and return them as a list of strings."""
    several = isinstance(where, Iterable) and not isinstance(where, str | bytes)
    locations: list[Any] = list(where) if several else [where]  # type: ignore[arg-type]
    if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
        raise ConfigError(f"expected a path, a glob, a URL or a list of them, not {where!r:.80}")
    urls = [os.fspath(location).removeprefix("file://") for location in locations]
    return [os.path.expanduser(url) if _is_local(url) else url for url in urls]


def find(where: Locations, options: Options) -> list[File]:
    """The files in the order given, and each glob's in the order of their names."""
    files = []
    for url in urls_of(where):
        if not (found := matches(url, options)):
            raise ConfigError(_explain_no_match(url))
        files += found
    return files


def matches(url: str, options: Options) -> list[File]:
    """The files that a name or a glob matches. A file with this very name wins over the glob."""
    if _is_local(url):
        paths = [url] if os.path.exists(url) else sorted(glob.glob(url, recursive=True))
        return [File.at(str(Path(name).absolute()), None) for name in paths if os.path.isfile(name)]
    system, path = _filesystem(url, options)
    system.invalidate_cache()
    if system.isfile(path):
        return [File.at(url, options)]
    if not glob.has_magic(path):
        return []
    _, chained, outer = url.partition("::")
    found = sorted(
        name for name, info in system.glob(path, detail=True).items() if info["type"] == "file"
    )
    return [File.at(system.unstrip_protocol(name) + chained + outer, options) for name in found]


def name_of(file: File) -> str:
    """The file's own name, in lower case."""
    path = file.url if file.is_local else file.url.partition("::")[0].partition("?")[0]
    return path.rpartition("/")[2].lower()


def show_files(files: Sequence[object]) -> str:
    return f"{files[0]}" + (f" and {len(files) - 1} more" if len(files) > 1 else "")


def map_file(path: Path) -> NDArray[np.uint8]:
    """Memory-map a file's bytes. A mapping lasts for one read, so that its pages never add up."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _is_local(url: str) -> bool:
    return "://" not in url


def _stat(url: str, options: Options) -> tuple[int, str]:
    """A file's size, and a stamp that changes with its contents, or "" if it has none."""
    if _is_local(url):
        status = os.stat(url)
        return status.st_size, str(status.st_mtime_ns)
    system, path = _filesystem(url, options)
    system.invalidate_cache()
    info = system.info(path)
    return info["size"], next((str(info[key]) for key in _STAMPS if info.get(key)), "")


def _filesystem(url: str, options: Options) -> tuple[Any, str]:
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url, **(options or {}))
    except (ImportError, ValueError) as error:
        raise ConfigError(f"cannot open {_redact(url)}: {error}") from None
    return system, path


def _explain_no_match(url: str) -> str:
    if _is_local(url) and os.path.isdir(url):
        return f"{url} is a folder: name its files with a glob, such as {url}/*.parquet"
    if _is_local(url) and os.path.exists(url):
        return f"{url} is not a regular file, and cannot be read twice: save it to one first"
    return f"{_redact(url)}: " + ("No file matches" if glob.has_magic(url) else "No such file")


def _redact(url: str) -> str:
    """The URL without its password or signature."""
    if _is_local(url):
        return url
    parts = urlsplit(url)
    if parts.password:
        url = url.replace(f":{parts.password}@", ":***@", 1)
    return url.partition("?")[0] if "=" in parts.query else url

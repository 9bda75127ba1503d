"""Finds the files that a path, folder, glob or URL names, and notices when one of them changes."""

import glob
import logging
import mmap
import os
import posixpath
import shutil
import socket
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, product, takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, TypeAlias, TypeGuard
from urllib.parse import unquote, urlsplit
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from tqasync.errors import ConfigError, DataLost
from tqasync.sources._cache import IndexCache
from tqasync.sources._numbers import plain_numbers
from tqasync.sources._suffixes import Format, compression_of, format_of, is_data, is_marker

logger = logging.getLogger("tqasync.sources.files")

Location: TypeAlias = str | os.PathLike[str]
Locations: TypeAlias = Location | Iterable[Location]
Options: TypeAlias = Mapping[str, Any] | None

_STAMPS = (
    "ETag", "etag", "generation", "CRC", "blob_id", "sha",
    "LastModified", "Last-Modified", "mtime", "modify", "created",
)  # fmt: skip
_SAMPLE_BYTES = 4096
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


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
    partition: tuple[tuple[str, str], ...] = ()
    """The key and value of each `key=value` folder that a folder, a glob or a list led through."""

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

    @property
    def is_seekable(self) -> bool:
        """Whether a few of its bytes can be read alone. A web server or an archive may not."""
        return self.is_local or not ("::" in self.url or self.url.startswith(("http:", "https:")))

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes from each start to each stop, with no reading ahead."""
        if self.is_local:
            with self.open() as file:
                return [os.pread(file.fileno(), stop - start, start) for start, stop in ranges]
        system, path = _filesystem(self.url, self.options)
        return [
            system.cat_file(path, start=start, end=stop) if stop else b"" for start, stop in ranges
        ]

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

    def __fspath__(self) -> str:
        return self.url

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


def is_found(where: object) -> TypeGuard[list[File]]:
    """Whether these are files that were found already, to tell their format."""
    return isinstance(where, list) and bool(where) and all(type(file) is File for file in where)


def find(
    where: Locations, options: Options, select: Callable[[list[File]], list[File]] = list
) -> list[File]:
    """The files in the order given, and each glob's or folder's in the order of their names.

    `select` picks the data files among those found in folders. Only it can leave none.
    """
    if is_found(where):
        return where
    return find_each(where, lambda url: matches(url, options) or _in_folders(url, options, select))


def find_each(where: Locations, files_at: Callable[[str], list[File]]) -> list[File]:
    """The files at each location, with the `key=value` folders that a list spells out.

    A list may be what a glob matched, so it stands for the deepest folder that all its locations
    share and that is not itself `key=value`. The folders below that one count.
    """
    found = [(url, file) for url in urls_of(where) for file in files_at(url)]
    if isinstance(where, str | os.PathLike):
        return [file for _, file in found]
    spelled = [_spelled_folders(url, file) for url, file in found]
    shared = len([*takewhile(lambda names: len(set(names)) == 1, zip(*spelled, strict=False))])
    while shared and _partition_of([spelled[0][shared - 1]]):
        shared -= 1
    return [
        replace(file, partition=_partition_of(folders[shared:]) + file.partition)
        for folders, (_, file) in zip(spelled, found, strict=True)
    ]


def _spelled_folders(url: str, file: File) -> list[str]:
    """The names of the folders above a file that the URL which found it spells out."""
    above = _path_of(file).split("/")[:-1]
    return [name for name in url.partition("::")[0].split("/") if name in above]


def _partition_of(folders: Iterable[str]) -> tuple[tuple[str, str], ...]:
    pairs = (folder.partition("=") for folder in folders)
    return tuple((unquote(key), unquote(text)) for key, sign, text in pairs if key and sign)


def matches(url: str, options: Options) -> list[File]:
    """The files that a name or a glob matches. A file with this very name wins over the glob."""
    tree = _Tree(url, options)
    if tree.is_file():
        return [File.at(url if tree.system else str(Path(url).absolute()), tree.options)]
    paths = tree.data_files()
    if paths and not url.partition("::")[0].endswith("**"):
        names = map(posixpath.basename, tree.glob("directory"))
        if folders := [name for name in names if not name.startswith((".", "_"))]:
            logger.warning(
                "%s matches files, so the folders that it matches (%s) are passed over: "
                "list a folder by its path to read it",
                _redact(url),
                show_files(folders),
            )
    return list(map(tree.file, paths))


def partition_columns(files: Sequence[File], text: Set[str] = frozenset()) -> dict[str, list[Any]]:
    """The columns that `key=value` folders give: for each key, its value for each of the files.

    A value is None for a file outside such a folder, and for Hive's default partition. A column
    holds numbers only if each prints as its folder spells it, which `3.10` does not, and if its key
    is not among `text`. A file's own column of that name wins.
    """
    partitions = [dict(file.partition) for file in files]
    columns = {}
    for key in dict.fromkeys(key for partition in partitions for key in partition):
        texts = [partition.get(key, _HIVE_NULL) for partition in partitions]
        known = [each for each in texts if each != _HIVE_NULL]
        numbers = [] if key in text else plain_numbers(known) or []
        values = dict(zip(known, numbers if [*map(str, numbers)] == known else known, strict=True))
        columns[key] = [values.get(each) for each in texts]
    return columns


def _in_folders(
    url: str, options: Options, select: Callable[[list[File]], list[File]]
) -> list[File]:
    """The data files of the folder that a name gives, or of those that a glob matches."""
    tree = _Tree(url, options)
    files, passed_over = [], []
    # `**` matches a folder and also those within it.
    for path in dict.fromkeys(chain.from_iterable(map(tree.walk, tree.glob("directory")))):
        names = [*tree.discovered_folders(path), posixpath.basename(path)]
        if not is_data("/".join(names)):
            continue
        # By Hadoop's convention, such as `_temporary` and `_delta_log`.
        if not any(name.startswith("_") and "=" not in name for name in names):
            files.append(tree.file(path))
        elif format_of(names[-1]):
            passed_over.append(tree.file(path))
    if passed_over:
        logger.warning(
            "%s passed over, for a name that starts with '_': list a file by its path to read it",
            show_files(passed_over),
        )
    if not files:
        raise ConfigError(_explain_no_match(url, options))
    files = select(files)
    _require_one_format(url, options, files)
    return files


def _require_one_format(url: str, options: Options, files: list[File]) -> None:
    formats: dict[Format | None, list[File]] = defaultdict(list)
    for file in files:
        formats[format_of(name_of(file))].append(file)
    if len(formats) > 1 and formats.keys() != {"json", "jsonl"}:
        known = (group for name, group in formats.items() if name)
        largest = max(known, key=lambda group: sum(file.size for file in group))
        advice = "pass a list of the files to read"
        if globs := list(map(_redact, _globs_for(url, options, largest))):
            advice = f"choose with a glob, such as {' and '.join(map(repr, globs))}"
        examples = " and ".join(repr(group[0]) for group in formats.values())
        raise ConfigError(
            f"{_redact(url)} holds files of several formats, such as {examples}: {advice}"
        )


def _globs_for(url: str, options: Options, files: list[File]) -> list[str]:
    """Globs that match these files of a folder and no others: one for each suffix, or none."""
    folder, chained, outer = url.partition("::")
    if _Tree(url, options).is_folder():
        folder = glob.escape(folder)
    by_suffix = defaultdict(list)
    for file in files:
        name = posixpath.basename(_path_of(file))
        by_suffix[".".join(name.split(".")[-2 if compression_of(name) else -1 :])].append(name)
    globs = {}
    for (suffix, names), depth in product(by_suffix.items(), ("", "**/")):
        pattern = f"{folder.removesuffix('/')}/{depth}*.{suffix}{chained}{outer}"
        if sorted(map(posixpath.basename, _Tree(pattern, options).data_files())) == sorted(names):
            globs[suffix] = pattern
    return list(globs.values()) if len(globs) == len(by_suffix) else []


class _Tree:
    """Lists what a path, a glob or a URL names. `system` is None for the local file system."""

    def __init__(self, url: str, options: Options) -> None:
        self.system: Any
        self.system, self._path = (None, url) if _is_local(url) else _filesystem(url, options)
        self.options = options if self.system else None
        self._outer = "".join(url.partition("::")[1:])
        if self.system:
            self.system.invalidate_cache()

    def is_file(self) -> bool:
        return bool((self.system or os.path).isfile(self._path))

    def is_folder(self) -> bool:
        return bool((self.system or os.path).isdir(self._path))

    def glob(self, kind: Literal["file", "directory"]) -> list[str]:
        """The sorted paths of this kind that match. A folder with the very name wins."""
        return sorted(path for path, found in self._kinds.items() if found == kind)

    def data_files(self) -> list[str]:
        """The paths of the files that match, without markers, unless it asks for `cache-*`."""
        paths = self.glob("file")
        if posixpath.basename(self._path).startswith("cache-"):
            return paths
        return [path for path in paths if not is_marker(posixpath.basename(path))]

    @cached_property
    def _kinds(self) -> dict[str, str]:
        """The kind of each path that matches, once even if `**/**` reaches it in several ways."""
        if self.is_folder():
            return {self._path: "directory"}
        if not glob.has_magic(self._path):
            return {}
        if self.system:
            found = self.system.glob(self._path, detail=True)
            return {path: info["type"] for path, info in found.items()}
        return {
            path: "file"
            if os.path.isfile(path)
            else "directory"
            if os.path.isdir(path)
            else "other"
            for path in glob.glob(self._path, recursive=True)
        }

    def walk(self, folder: str) -> list[str]:
        """The sorted paths of all files below a folder."""
        return sorted(self.system.find(folder) if self.system else _walk(folder))

    def discovered_folders(self, path: str) -> list[str]:
        """The names of the folders on a listed path that the user did not spell out."""
        spelled = PurePosixPath(self._path.lstrip("/")).parts
        fixed = next((n for n, part in enumerate(spelled) if glob.has_magic(part)), len(spelled))
        folders = PurePosixPath(path.lstrip("/")).parts[fixed:-1]
        return [folder for folder in folders if folder not in spelled[fixed:]]

    def file(self, path: str) -> File:
        """The file at a path that was listed, with the `key=value` folders that led to it.

        A folder that the path spells out is no partition: it may as well be `runs/lr=0.1`.
        """
        partition = _partition_of(self.discovered_folders(path))
        if self.system:
            url = self.system.unstrip_protocol(path) + self._outer
        else:
            url = str(Path(path).absolute())
        try:
            return replace(File.at(url, self.options), partition=partition)
        except OSError as error:
            raise ConfigError(f"cannot read {_redact(url)}: {error}") from None


def _walk(folder: str) -> Iterator[str]:
    """The files below a local folder, through links, but not in hidden folders.

    A folder is listed once, even if a link such as `latest` also leads to it.
    """
    seen = {os.path.realpath(folder)}

    def refuse(error: OSError) -> None:
        raise ConfigError(f"cannot list {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visible = [Path(parent, name) for name in sorted(folders) if not name.startswith(".")]
        folders.clear()
        for path in sorted(visible, key=Path.is_symlink):
            if (target := os.path.realpath(path)) not in seen:
                seen.add(target)
                folders.append(path.name)
        yield from (os.path.join(parent, name) for name in names)


def name_of(file: File) -> str:
    """The file's own name, in lower case."""
    return _path_of(file).rpartition("/")[2].lower()


def _path_of(file: File) -> str:
    return file.url if file.is_local else file.url.partition("::")[0].partition("?")[0]


def show_files(files: Sequence[object]) -> str:
    return f"{files[0]}" + (f" and {len(files) - 1} more" if len(files) > 1 else "")


def map_file(path: Location) -> NDArray[np.uint8]:
    """Memory-map a file's bytes. A mapping lasts for one read, so that its pages never add up."""
    with open(path, "rb", buffering=0) as file:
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


def _explain_no_match(url: str, options: Options) -> str:
    if not glob.has_magic(url) and _Tree(url, options).glob("directory"):
        return f"{_redact(url)} is a folder with no data files"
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

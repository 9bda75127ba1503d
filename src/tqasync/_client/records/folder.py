"""A record's folder: its files' names, its manifests, and all its I/O. Every call here blocks.

It needs no pyarrow. docs/formats.md describes the format.
"""

import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, Final, NamedTuple

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from tqasync._client.location import Location
from tqasync._formats.common import check_format, is_local
from tqasync.errors import DataLost

FORMAT: Final = 1

_STREAM = r"rank(\d+)\.(\d+)-(\d+)-([0-9a-f]{8})"
_MANIFEST = re.compile(rf"_{_STREAM}\.json")
_PART = re.compile(rf"{_STREAM}-(\d+)-([0-9a-f]{{8}})\.parquet")


class StreamId(NamedTuple):
    """Names one stream of a record. They sort by rank, and then in the order that they began."""

    dp_rank: int
    replica: int
    number: int
    token: str  # since competing consumers may take one number

    @classmethod
    def parse(cls, match: re.Match[str]) -> "StreamId":
        return cls(int(match[1]), int(match[2]), int(match[3]), match[4])

    def __str__(self) -> str:
        return f"rank{self.dp_rank}.{self.replica}-{self.number:04}-{self.token}"

    @property
    def manifest(self) -> str:
        return f"_{self}.json"  # Parquet's readers pass over a name with this first character

    def part(self, index: int, schema: str) -> "Part":
        return Part(index, schema, f"{self}-{index:08}-{schema}.parquet")


class Part(NamedTuple):
    """One Parquet file of a stream."""

    number: int
    schema: str  # a hash of its columns' names and types
    name: str


class Origin(Struct, frozen=True):
    """What a stream has read. Within a record only the queue changes, as a job resumes."""

    queue: str = field(name="queue")
    task: str = field(name="task")
    ranked: bool = field(name="ranked")
    dp_size: int | None = field(name="dp_size")

    def differs_from(self, other: "Origin") -> str | None:
        """Say what this origin has that the other has not, if anything but its queue."""
        if self.task != other.task:
            return f"task {self.task!r}"
        if (self.ranked, self.dp_size) == (other.ranked, other.dp_size):
            return None
        return f"ranks with dp_size={self.dp_size}" if self.ranked else "consumers without a rank"


class Manifest(Struct, frozen=True, kw_only=True):
    """Describes one stream. It is written as the stream opens, and again as it closes."""

    format: int = field(name="format", default=FORMAT)
    stream: str = field(name="stream")
    origin: Origin = field(name="origin")
    resumed: bool = field(name="resumed")
    """Whether it began at a loaded state, or at a restore. Only such a one brings a new queue."""

    parts: int | None = field(name="parts", default=None)
    """How many files it wrote. None until it has closed."""

    batches: int | None = field(name="batches", default=None)
    """How many it yielded, which may leave out the last ones of its last step."""

    checksum: str = field(name="checksum", default="")

    def signed(self) -> "Manifest":
        digest = xxh3_64_hexdigest(msgspec.json.encode(replace(self, checksum="")))
        return replace(self, checksum=digest)


class _Versioned(Struct):
    format: int


class Folder:
    """A folder of any file system, whose errors become an `Error` that names it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.location = Location(url, options)

    def __str__(self) -> str:
        return f"the record at {self.location}"

    def create(self) -> None:
        with self.location.access() as (fs, path):
            if not fs.async_impl:  # an object store has no folders, and would make a bucket
                fs.makedirs(path, exist_ok=True)

    def read(self, name: str) -> bytes:
        with self.location.access() as (fs, path):
            try:
                return bytes(fs.cat_file(f"{path}/{name}"))
            except FileNotFoundError:
                raise self.damaged(f"{name} is missing") from None

    def write(self, name: str, *pieces: bytes | memoryview) -> None:
        """Write or replace a file, which nobody sees in part."""
        with self.location.access() as (fs, path):
            if is_local(fs):
                with _replacing(path, name) as file:
                    file.writelines(pieces)
            else:
                fs.pipe_file(f"{path}/{name}", b"".join(pieces))

    @contextmanager
    def create_file(self, name: str) -> Iterator[IO[bytes]]:
        """As `write`, for a file that may not fit in memory. After an error nothing is written."""
        with self.location.access() as (fs, path):
            if is_local(fs):
                with _replacing(path, name) as file:
                    yield file
            else:
                with tempfile.NamedTemporaryFile() as copy:
                    yield copy
                    copy.flush()
                    fs.put_file(copy.name, f"{path}/{name}")

    def streams(self) -> dict[StreamId, list[Part]]:
        """List the streams that have any file here, with their parts, all in order."""
        with self.location.access() as (fs, path):
            try:
                names = [entry.rpartition("/")[2] for entry in fs.ls(path, detail=False)]
            except FileNotFoundError:
                return {}
        streams: dict[StreamId, list[Part]] = {}
        for name in names:
            if match := _MANIFEST.fullmatch(name):
                streams.setdefault(StreamId.parse(match), [])
            elif match := _PART.fullmatch(name):
                part = Part(int(match[5]), match[6], name)
                streams.setdefault(StreamId.parse(match), []).append(part)
        return {stream: sorted(streams[stream]) for stream in sorted(streams)}

    def write_manifest(self, stream: StreamId, manifest: Manifest) -> None:
        self.write(stream.manifest, msgspec.json.encode(manifest.signed()), b"\n")

    def read_manifest(self, stream: StreamId) -> Manifest:
        data = self.read(stream.manifest)
        try:
            text = data.decode("utf-8-sig")
            check_format(str(self), msgspec.json.decode(text, type=_Versioned).format, FORMAT)
            manifest = msgspec.json.decode(text, type=Manifest)
        except (UnicodeDecodeError, msgspec.DecodeError, RecursionError) as error:
            raise self.damaged(f"{stream.manifest} is no manifest ({error})") from None
        if manifest != manifest.signed() or manifest.stream != str(stream):
            raise self.damaged(f"{stream.manifest} fails its checksum")
        return manifest

    def damaged(self, problem: str) -> DataLost:
        return DataLost(f"{self} is damaged: {problem}")


@contextmanager
def _replacing(folder: str, name: str) -> Iterator[IO[bytes]]:
    """Open a hidden local file, which gets this name once the block ends without an error."""
    partial = f"{folder}/.{secrets.token_hex(8)}.partial"
    try:
        with open(partial, "wb") as file:
            yield file
        os.replace(partial, f"{folder}/{name}")
    except BaseException:
        with suppress(OSError):
            os.remove(partial)
        raise

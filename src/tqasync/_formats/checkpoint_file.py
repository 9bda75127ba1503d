"""Writes and reads a checkpoint's file. Every call here blocks."""

import os
import secrets
import struct
from contextlib import suppress
from typing import IO, Annotated, Any, Final

from msgspec import Meta, Struct, field
from xxhash import xxh3_64, xxh3_64_intdigest

from tqasync._formats.common import check_format, is_local, sync_path
from tqasync._formats.encoding import decode, encode
from tqasync.errors import DataLost, NotFound

FORMAT: Final = 1
NAME: Final = "queue.tqasync"

_MAGIC = b"TQASYNC CHECKPOINT\n\0"
_HEADER = struct.Struct("<20sI")
_FRAME = struct.Struct("<QQ")  # the length and the checksum of what follows
_PARTIAL = ".partial"

Count = Annotated[int, Meta(ge=0)]


class CheckpointIndex(Struct, frozen=True):
    """The first frame. The second is the state, and each further one holds some blobs."""

    sizes: list[Count] = field(name="sizes")
    frames: list[Count] = field(name="frames")  # how many blobs each holds


def _rename(fs: Any, source: str, target: str) -> None:
    """Move one file. Where a file system cannot rename, fsspec's `mv` reads the path as a glob."""
    import fsspec

    if fs.async_impl or type(fs).mv is fsspec.AbstractFileSystem.mv:
        fs.cp_file(source, target)
        fs.rm_file(source)
    else:
        fs.mv(source, target)


class CheckpointWriter:
    """Writes checksummed frames to a temporary file, which `finish` renames once it is whole."""

    def __init__(self, fs: Any, folder: str) -> None:
        self._fs = fs
        self._folder = folder
        self._partial_path = f"{folder}/{NAME}.{secrets.token_hex(4)}{_PARTIAL}"
        self._file: IO[bytes] | None = None
        self._frames = 0

    def begin(self, index: CheckpointIndex, *state: bytes) -> None:
        """Remove partial files, open a new one, and write the header, the index and the state."""
        if is_local(self._fs):
            os.makedirs(self._folder, exist_ok=True)
        elif not self._fs.async_impl:  # an object store has no folders, and would make a bucket
            self._fs.makedirs(self._folder, exist_ok=True)
        with suppress(FileNotFoundError):
            for path in self._fs.ls(self._folder, detail=False):
                name = path.rpartition("/")[2]
                if name.startswith(f"{NAME}.") and name.endswith(_PARTIAL):  # of a killed writer
                    self._fs.rm_file(path)
        self._file = file = self._fs.open(self._partial_path, "wb")
        file.write(_HEADER.pack(_MAGIC, FORMAT))
        self.add(encode(index))
        self.add(*state)

    def add(self, *pieces: bytes | memoryview) -> None:
        """Write one frame."""
        assert self._file is not None
        checksum = xxh3_64(seed=self._frames)
        for piece in pieces:
            checksum.update(piece)
        self._file.write(_FRAME.pack(sum(map(len, pieces)), checksum.intdigest()))
        for piece in pieces:
            self._file.write(piece)
        self._frames += 1

    def finish(self) -> None:
        assert self._file is not None
        target = f"{self._folder}/{NAME}"
        if is_local(self._fs):
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            os.replace(self._partial_path, target)
            sync_path(self._folder)
        else:
            self._file.close()
            _rename(self._fs, self._partial_path, target)

    def abandon(self) -> None:
        """Remove the partial file. Errors are ignored, since the first one has been reported."""
        if self._file is not None:
            with suppress(Exception):
                self._file.close()
            with suppress(Exception):
                self._fs.rm_file(self._partial_path)


class CheckpointReader:
    """Reads and verifies the frames. Its errors end a sentence that names the checkpoint."""

    def __init__(self, fs: Any, folder: str) -> None:
        self._fs = fs
        self._path = f"{folder}/{NAME}"
        self._file: IO[bytes] | None = None
        self._frames = self._left = 0

    def begin(self) -> tuple[CheckpointIndex, bytes]:
        """Open the file, check its header and length, and return the index and the state."""
        try:
            self._file = file = self._fs.open(self._path, "rb")
        except FileNotFoundError:
            raise NotFound(f"it holds no {NAME}, so no checkpoint was completed there") from None
        self._left = file.seek(0, os.SEEK_END)
        file.seek(0)
        magic, version = _HEADER.unpack(self._read(_HEADER.size))
        if magic != _MAGIC or not version:
            raise DataLost(f"{NAME} is damaged: it does not begin as a checkpoint does")
        check_format("it", version, FORMAT)
        encoded_index, state = self.next(), self.next()
        try:
            index = decode(CheckpointIndex, encoded_index)
        except (ValueError, TypeError) as error:
            raise DataLost(f"{NAME} is damaged: {error}") from None
        expected = sum(index.sizes) + _FRAME.size * len(index.frames)
        if sum(index.frames) != len(index.sizes) or expected != self._left:
            raise DataLost(f"{NAME} is damaged: it is not as long as its index says")
        return index, state

    def next(self, expected: int | None = None) -> bytes:
        """Read one frame, and check its checksum and any `expected` length."""
        length, checksum = _FRAME.unpack(self._read(_FRAME.size))
        frame = self._read(length)
        if expected not in (None, length) or xxh3_64_intdigest(frame, self._frames) != checksum:
            raise DataLost(f"{NAME} is damaged: frame {self._frames} fails its checksum")
        self._frames += 1
        return frame

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _read(self, size: int) -> bytes:
        assert self._file is not None
        if size > self._left or len(data := self._file.read(size)) != size:
            raise DataLost(f"{NAME} is damaged: it ends too early")
        self._left -= size
        return data

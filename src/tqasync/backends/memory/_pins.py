"""Keeps the ranges of viewed blobs from being reused.

A reader locks the first byte of a blob through a file description of its own, and maps the blob
through the same one. The kernel drops such a lock with the last mapping in any process. So a view
needs no connection, no finalizer and no notice of a fork, and a killed reader pins nothing.
"""

import fcntl
import os
from collections import OrderedDict
from struct import Struct

from tqasync.backends.memory._allocator import Allocator

_FLOCK = Struct("hhqqi4x")  # the kind, whence, a start, a length and a pid
_PROBES = 16


def lock(descriptor: int, offset: int) -> None:
    fcntl.fcntl(
        descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0)
    )


def _is_locked(descriptor: int, offset: int) -> bool:
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
    kind: int = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, question))[0]
    return kind != fcntl.F_UNLCK


class Pins:
    """A unit's record of the blobs that it has let readers view, up to `limit` bytes of them."""

    def __init__(self, descriptor: int | None, allocator: Allocator, limit: int) -> None:
        self._descriptor = descriptor
        self._allocator = allocator
        self._room = limit
        self._ranges: OrderedDict[int, tuple[int, int]] = OrderedDict()  # by the blob's offset
        self._freed: set[int] = set()
        self.idle = 0
        """The bytes of blobs that are deleted, and that only views keep."""

    def add(self, offset: int, start: int, size: int) -> bool:
        """Whether the reader, which has locked the blob by now, may map it."""
        self.sweep()
        if offset not in self._ranges:
            if size > self._room:
                return False
            self._ranges[offset] = start, size
            self._room -= size
        return True

    def give(self, offset: int, start: int, size: int) -> None:
        """Hand a deleted blob's range to the allocator, once no view of it is left."""
        if offset in self._ranges:
            self._freed.add(offset)
            self.idle += size
            self._probe(offset)
        else:
            self._allocator.give(start, size)

    def sweep(self) -> None:
        """Nothing tells of a lock's end, so each call that wants room looks at a few in turn."""
        for _ in range(min(_PROBES, len(self._ranges))):
            self._probe(next(iter(self._ranges)))

    def _probe(self, offset: int) -> None:
        assert self._descriptor is not None
        if _is_locked(self._descriptor, offset):
            self._ranges.move_to_end(offset)
            return
        start, size = self._ranges.pop(offset)
        self._room += size
        if offset in self._freed:
            self._freed.remove(offset)
            self.idle -= size
            self._allocator.give(start, size)

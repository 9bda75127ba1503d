"""Keeps a deleted blob's range from being reused while a view of the blob lives."""

import fcntl
import os
from collections import OrderedDict
from struct import Struct

from tqasync.backends.memory._heap import PageHeap

_FLOCK = Struct("hhqqi4x")  # the kind, whence, a start, a length and a pid
_LOCK_PROBES = 16


def lock_blob(descriptor: int, offset: int) -> None:
    """Take the read lock by which a reader pins the blob at this offset. See `Pins`."""
    fcntl.fcntl(
        descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0)
    )


def _is_locked(descriptor: int, offset: int) -> bool:
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
    kind: int = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, query))[0]
    return kind != fcntl.F_UNLCK


class Pins:
    """Keeps the ranges of viewed blobs from being reused, up to `limit` bytes of them.

    A reader locks the first byte of a blob through a file description of its own, and maps the blob
    through the same one. The kernel drops such a lock with the last mapping in any process. So a
    view needs no connection, no finalizer and no notice of a fork, and a killed reader pins
    nothing.
    """

    def __init__(self, heap: PageHeap, limit: int) -> None:
        self._heap = heap
        self._room = limit
        self._ranges: OrderedDict[int, tuple[int, int]] = OrderedDict()  # by the blob's offset
        self._freed: set[int] = set()

    @property
    def keeps_deleted_blobs(self) -> bool:
        return bool(self._freed)

    def add(self, offset: int, start: int, size: int) -> bool:
        """Pin a blob that a reader has locked. False if that would exceed the limit."""
        self.sweep()
        if offset not in self._ranges:
            if size > self._room:
                return False
            self._ranges[offset] = start, size
            self._room -= size
        return True

    def free(self, offset: int, start: int, size: int) -> None:
        """Return a deleted blob's range to the heap, once no view of it is left."""
        if offset in self._ranges:
            self._freed.add(offset)
            self._unpin_if_unlocked(offset)
        else:
            self._heap.free(start, size)

    def sweep(self, probes: int = _LOCK_PROBES) -> None:
        """Check a few pins, round-robin, for released locks: nothing reports a lock's end."""
        for _ in range(min(probes, len(self._ranges))):
            self._unpin_if_unlocked(next(iter(self._ranges)))

    def _unpin_if_unlocked(self, offset: int) -> None:
        assert self._heap.descriptor is not None
        if _is_locked(self._heap.descriptor, offset):
            self._ranges.move_to_end(offset)
            return
        start, size = self._ranges.pop(offset)
        self._room += size
        if offset in self._freed:
            self._freed.remove(offset)
            self._heap.free(start, size)

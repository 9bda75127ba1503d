"""Pools the memory of batches, and reuses a block once nothing refers to it.

Touching a fresh page costs more than copying into it, and the C library gives large blocks back to
the kernel as soon as they are freed.
"""

import asyncio
import mmap
import weakref
from contextlib import suppress

import numpy as np

_MIN_POOLED_BYTES = 128 << 10
_MAX_IDLE_BYTES = 1 << 30
_MAX_IDLE_BLOCKS = 256
_HEAP_SECONDS = 5.0  # beside a longer pause, the next batch's page faults hardly count


class BufferPool:
    """Keeps idle blocks up to a number of bytes, and drops those that have been idle the longest.

    A block comes back on any thread, even in the middle of `take`, and a fork may come at any
    instant. So there is no lock: whoever pops a block from the dict has it.
    """

    def __init__(self, limit: int = _MAX_IDLE_BYTES) -> None:
        self._limit = min(limit, _MAX_IDLE_BYTES)
        self._idle: dict[mmap.mmap, int] = {}
        self._top_of_heap: object = None
        self._heap_timer: asyncio.TimerHandle | None = None

    def take(self, nbytes: int) -> memoryview:
        """Return uninitialized bytes, which are the caller's until their last view has gone."""
        if nbytes < _MIN_POOLED_BYTES:
            return memoryview(bytearray(nbytes))
        block = self._reuse(nbytes) or _map_block(nbytes)
        array = np.frombuffer(block, np.uint8, nbytes)
        weakref.finalize(array, self._recycle, block).atexit = False
        return array.data

    def retain_heap(self, nbytes: int, largest: int) -> None:
        """Have malloc reuse the memory of the objects that this thread has just made.

        They have `nbytes` in all, and `largest` in one. A string or an image cannot lie in a
        block. But the C library shrinks its heap only from the top, so one allocation that follows
        them, and is never touched, keeps their pages for the next batch.
        """
        self._top_of_heap = np.empty(largest, np.uint8) if nbytes <= self._limit else None

    def release_heap_later(self) -> None:
        """End `retain_heap` unless another batch comes soon. Call this on the event loop.

        The retained pages are those of all objects that were alive at once, which no limit bounds.
        """
        if self._heap_timer:
            self._heap_timer.cancel()
        self._heap_timer = asyncio.get_running_loop().call_later(_HEAP_SECONDS, self._release_heap)

    def close(self) -> None:
        """Free the idle blocks now, and each of the others when its batch goes."""
        self._limit = 0
        self._idle.clear()
        self._release_heap()

    def _release_heap(self) -> None:
        if self._heap_timer:
            self._heap_timer.cancel()
        self._top_of_heap = self._heap_timer = None

    def _reuse(self, nbytes: int) -> mmap.mmap | None:
        for block, size in reversed(self._idle.copy().items()):
            if nbytes <= size <= nbytes * 3 // 2 and self._idle.pop(block, 0):
                return block
        return None

    def _recycle(self, block: mmap.mmap) -> None:
        if len(block) <= self._limit:
            self._idle[block] = len(block)
        idle = self._idle.copy()
        excess = sum(idle.values()) - self._limit
        for oldest, size in idle.items():
            if excess <= 0 and len(self._idle) <= _MAX_IDLE_BLOCKS:
                break
            self._idle.pop(oldest, None)
            excess -= size


def _map_block(nbytes: int) -> mmap.mmap:
    try:
        # The next batch may be a little longer. A forked child gets a copy of a private block.
        block = mmap.mmap(-1, nbytes + nbytes // 8, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes} bytes") from error
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)  # which fill several times faster than small pages
    return block

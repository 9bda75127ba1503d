"""Memory for batches, which comes back when nothing refers to it any more.

Touching a fresh page costs more than copying into it, and the C library gives large blocks back to
the kernel as soon as they are freed.
"""

import mmap
import weakref
from contextlib import suppress

import numpy as np

_WORTH_KEEPING = 128 << 10
_MOST_BYTES = 1 << 30
_MOST_BLOCKS = 256


class BufferPool:
    """Keeps idle blocks up to a number of bytes, and drops those that have been idle the longest.

    A block comes back on any thread, even in the middle of `take`, and a fork may come at any
    instant. So there is no lock: whoever pops a block from the dict has it.
    """

    def __init__(self, limit: int = _MOST_BYTES) -> None:
        self._limit = min(limit, _MOST_BYTES)
        self._idle: dict[mmap.mmap, int] = {}

    def take(self, nbytes: int) -> memoryview:
        """Bytes of any content, which are the caller's until their last view has gone."""
        if nbytes < _WORTH_KEEPING:
            return memoryview(bytearray(nbytes))
        block = self._reuse(nbytes) or _fresh(nbytes)
        loan = np.frombuffer(block, np.uint8, nbytes)
        weakref.finalize(loan, self._keep, block).atexit = False
        return loan.data

    def close(self) -> None:
        """Free the idle blocks now, and each of the others when its batch goes."""
        self._limit = 0
        self._idle.clear()

    def _reuse(self, nbytes: int) -> mmap.mmap | None:
        for block, size in reversed(self._idle.copy().items()):
            if nbytes <= size <= nbytes * 3 // 2 and self._idle.pop(block, 0):
                return block
        return None

    def _keep(self, block: mmap.mmap) -> None:
        if len(block) <= self._limit:
            self._idle[block] = len(block)
        idle = self._idle.copy()
        excess = sum(idle.values()) - self._limit
        for oldest, size in idle.items():
            if excess <= 0 and len(self._idle) <= _MOST_BLOCKS:
                break
            self._idle.pop(oldest, None)
            excess -= size


def _fresh(nbytes: int) -> mmap.mmap:
    try:
        # The next batch may be a little longer. A forked child gets a copy of a private block.
        block = mmap.mmap(-1, nbytes + nbytes // 8, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes} bytes") from error
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)  # which fill several times faster than small pages
    return block

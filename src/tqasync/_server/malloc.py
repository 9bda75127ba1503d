"""Gives the free pages of the C heap back to the system, in a process that only serves.

asyncio reads each message into a new buffer of 256 KiB, and then shrinks it. That leaves holes just
too small for the next read, so glibc's heap keeps growing though its use is level.
"""

import asyncio
import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_SECONDS = 10.0


def trim_malloc() -> bool:
    """Call `malloc_trim`, and return whether the C library has it."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
    return malloc_trim is not None


@contextmanager
def trimming_malloc() -> Iterator[None]:
    """Call `malloc_trim` regularly from the running event loop, if the C library has it."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def trim() -> None:
        nonlocal timer
        if trim_malloc():
            timer = loop.call_later(TRIM_SECONDS, trim)

    timer = loop.call_later(TRIM_SECONDS, trim)
    try:
        yield
    finally:
        timer.cancel()

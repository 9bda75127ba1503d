"""Large copies, on threads and outside the GIL, so that the event loop goes on."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from tqasync._async.tasks import shielded

Copy: TypeAlias = tuple[memoryview, memoryview]
"""A target and a source of the same length."""

INLINE = 1 << 20  # below this, handing a copy to a thread costs more than making it
_SHARE = 8 << 20
_UNLOCKED = 64 << 10


class Copier:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(min(4, os.cpu_count() or 1), "tqasync-copy")

    async def copy(self, copies: list[Copy], nbytes: int) -> None:
        """No byte is written after this has returned or raised."""
        if nbytes < INLINE:
            for target, source in copies:
                target[:] = source
            return
        loop = asyncio.get_running_loop()
        shares = [loop.run_in_executor(self._threads, _copy, share) for share in _shares(copies)]
        await shielded(asyncio.gather(*shares))

    def start(self, work: Callable[[], None]) -> Future[None]:
        """Give the threads other work on memory."""
        return self._threads.submit(work)

    def close(self) -> None:
        self._threads.shutdown()


def _shares(copies: list[Copy]) -> list[list[Copy]]:
    shares: list[list[Copy]] = [[]]
    size = 0
    for copy in copies:
        for piece in [copy] if len(copy[1]) <= _SHARE else _pieces(*copy):
            if size >= _SHARE:
                shares.append([])
                size = 0
            shares[-1].append(piece)
            size += len(piece[1])
    return shares


def _pieces(target: memoryview, source: memoryview) -> list[Copy]:
    starts = range(0, len(source), _SHARE)
    return [(target[at : at + _SHARE], source[at : at + _SHARE]) for at in starts]


def _copy(copies: list[Copy]) -> None:
    for target, source in copies:
        if len(source) < _UNLOCKED:
            target[:] = source
        else:
            np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))

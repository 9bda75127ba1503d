"""Copies large buffers on threads and outside the GIL, so that the event loop is not blocked."""

import asyncio
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from tqasync._async.tasks import shielded

Copy: TypeAlias = tuple[memoryview, memoryview]
"""A target and a source of the same length."""

_INLINE_BYTES = 1 << 20  # below this, handing a copy to a thread costs more than making it
_JOB_BYTES = 8 << 20
_RELEASE_GIL_BYTES = 64 << 10


class Copier:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(min(4, os.cpu_count() or 1), "tqasync-copy")

    async def copy(self, copies: list[Copy], nbytes: int) -> None:
        """Make the copies, `nbytes` in all. No byte is written after this returns or raises."""
        if nbytes < _INLINE_BYTES:
            for target, source in copies:
                target[:] = source
            return
        loop = asyncio.get_running_loop()
        jobs = [loop.run_in_executor(self._threads, _copy, job) for job in _group_into_jobs(copies)]
        await shielded(asyncio.gather(*jobs), interruptible=False)

    async def join(self, target: memoryview, buffers: Sequence[memoryview]) -> None:
        """Fill the target with the buffers, end to end. It ends as `copy` does.

        A blob of strings has thousands of buffers, so only the threads handle each.
        """
        if len(target) < _INLINE_BYTES:
            _join(target, list(buffers))
            return
        loop, jobs = asyncio.get_running_loop(), []
        offsets = [0, *accumulate(map(len, buffers))]
        for start in range(0, len(target), _JOB_BYTES):
            stop = min(start + _JOB_BYTES, len(target))
            first, last = bisect_right(offsets, start) - 1, bisect_left(offsets, stop) - 1
            sources = list(buffers[first : last + 1])
            sources[-1] = sources[-1][: stop - offsets[last]]
            sources[0] = sources[0][start - offsets[first] :]
            jobs.append(loop.run_in_executor(self._threads, _join, target[start:stop], sources))
        await shielded(asyncio.gather(*jobs), interruptible=False)

    def start(self, work: Callable[[], None]) -> Future[None]:
        """Run other work on memory, such as prefaulting, on the same threads."""
        return self._threads.submit(work)

    def close(self) -> None:
        self._threads.shutdown()


def _group_into_jobs(copies: list[Copy]) -> list[list[Copy]]:
    jobs: list[list[Copy]] = [[]]
    size = 0
    for copy in copies:
        for piece in [copy] if len(copy[1]) <= _JOB_BYTES else _pieces(*copy):
            if size >= _JOB_BYTES:
                jobs.append([])
                size = 0
            jobs[-1].append(piece)
            size += len(piece[1])
    return jobs


def _pieces(target: memoryview, source: memoryview) -> list[Copy]:
    starts = range(0, len(source), _JOB_BYTES)
    return [(target[at : at + _JOB_BYTES], source[at : at + _JOB_BYTES]) for at in starts]


def _copy(copies: list[Copy]) -> None:
    for target, source in copies:
        if len(source) < _RELEASE_GIL_BYTES:
            target[:] = source
        else:
            _copy_without_gil(target, source)
    copies.clear()  # the thread keeps its arguments until after it has woken the caller


def _join(target: memoryview, sources: list[memoryview]) -> None:
    at = 0
    for source in sources:
        if (size := len(source)) < _RELEASE_GIL_BYTES:
            target[at : at + size] = source
        else:
            _copy_without_gil(target[at : at + size], source)
        at += size
    sources.clear()  # as in `_copy`


def _copy_without_gil(target: memoryview, source: memoryview) -> None:
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))

"""Lets a test wait for one of tqasync's warnings."""

import asyncio
import logging
from contextlib import contextmanager


class Warnings(logging.Handler):
    """The warnings that are logged on this event loop's thread, or on any other."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self._loop = asyncio.get_running_loop()
        self._queue = asyncio.Queue()

    def emit(self, record):
        self._loop.call_soon_threadsafe(self._queue.put_nowait, record.getMessage())

    async def next(self, containing=""):
        while containing not in (warning := await self._queue.get()):
            pass
        return warning


@contextmanager
def capture_warnings():
    logger, warnings = logging.getLogger("tqasync"), Warnings()
    logger.addHandler(warnings)
    try:
        yield warnings
    finally:
        logger.removeHandler(warnings)

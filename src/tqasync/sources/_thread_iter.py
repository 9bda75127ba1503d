"""Iterates over a blocking generator from an event loop, on a thread of its own."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


async def iterate_in_thread(generator: Generator[T, None, None]) -> AsyncGenerator[T, None]:
    """Yield the generator's values, each made on demand. No value may be None.

    One thread runs it from start to close, since it may hold what belongs to a thread, such as an
    SQLite cursor. That thread is a daemon, so that a call that never returns holds up no exit.
    """
    requests: SimpleQueue[Future[T | None] | None] = SimpleQueue()
    closed: Future[None] = Future()
    closed.set_running_or_notify_cancel()
    future: Future[T | None] = Future()
    threading.Thread(
        target=_serve, args=(generator, requests, closed), name="tqasync-source", daemon=True
    ).start()
    try:
        while True:
            requests.put(future)
            if (value := await asyncio.wrap_future(future)) is None:
                return
            yield value
            future = Future()
    finally:
        requests.put(None)
        if future.done():  # a call under way cannot be interrupted, and closes the generator itself
            await asyncio.wrap_future(closed)


def _serve(
    generator: Generator[T, None, None],
    requests: SimpleQueue[Future[T | None] | None],
    closed: Future[None],
) -> None:
    while (future := requests.get()) is not None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(next(generator, None))
            except Exception as error:  # noqa: BLE001 (raised where the future is awaited)
                future.set_exception(error)
            except BaseException as error:  # noqa: BLE001 (which would stop the whole loop)
                failure = RuntimeError(f"the source raised {error!r}")
                failure.__cause__ = error
                future.set_exception(failure)
    try:
        generator.close()
    finally:
        closed.set_result(None)

"""Steps a blocking generator from an event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


async def stepped(steps: Generator[T, None, None]) -> AsyncGenerator[T, None]:
    """The generator's values, of which none is None, each made when it is asked for.

    One thread runs it from start to close, since it may hold what belongs to a thread, such as an
    SQLite cursor. That thread is a daemon, so that a step which never returns holds up no exit.
    """
    requests: SimpleQueue[Future[T | None] | None] = SimpleQueue()
    closed: Future[None] = Future()
    closed.set_running_or_notify_cancel()
    step: Future[T | None] = Future()
    threading.Thread(
        target=_serve, args=(steps, requests, closed), name="tqasync-source", daemon=True
    ).start()
    try:
        while True:
            requests.put(step)
            if (value := await asyncio.wrap_future(step)) is None:
                return
            yield value
            step = Future()
    finally:
        requests.put(None)
        if step.done():  # a step under way cannot be interrupted, and closes the generator itself
            await asyncio.wrap_future(closed)


def _serve(
    steps: Generator[T, None, None],
    requests: SimpleQueue[Future[T | None] | None],
    closed: Future[None],
) -> None:
    while (step := requests.get()) is not None:
        if step.set_running_or_notify_cancel():
            try:
                step.set_result(next(steps, None))
            except Exception as error:  # noqa: BLE001 (raised where the step is awaited)
                step.set_exception(error)
            except BaseException as error:  # noqa: BLE001 (which would stop the whole loop)
                failure = RuntimeError(f"the source raised {error!r}")
                failure.__cause__ = error
                step.set_exception(failure)
    try:
        steps.close()
    finally:
        closed.set_result(None)

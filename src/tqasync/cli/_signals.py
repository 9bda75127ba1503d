"""How `serve` and `unit` end: cleanly on a first signal, and at once on a later one."""

import asyncio
import logging
import resource
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 1.0  # some supervisors send one signal twice: to the process, and to its group


class Signals:
    """Until the program calls `wait` it is starting, and a signal cancels that."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._starting = asyncio.current_task()
        self._received: asyncio.Future[str] = self._loop.create_future()
        for number in _SIGNALS:
            self._loop.add_signal_handler(number, self._receive, number)

    async def wait(self, unless: asyncio.Future[Any]) -> str | None:
        """The reason to stop, which peers are to be told; None if `unless` is done first."""
        self._starting = None
        await asyncio.wait([self._received, unless], return_when=asyncio.FIRST_COMPLETED)
        return None if unless.done() else self._received.result()

    def _receive(self, number: signal.Signals) -> None:
        if not self._received.done():
            self._received.set_result(f"it received {number.name}")
            self._loop.call_later(_ECHO_SECONDS, self._give_way)
            if self._starting:
                self._starting.cancel()

    def _give_way(self) -> None:
        for number in _SIGNALS:
            self._loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)


def run_server(main: Callable[[Signals], Awaitable[None]]) -> None:
    async def run() -> None:
        with suppress(asyncio.CancelledError):
            await main(Signals())

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    # A client takes up to three descriptors, and the usual soft limit is 1024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(run())

"""A controller on a thread of its own, so that a blocked caller holds up no other process."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack

from tqasync._async.tasks import LoopThread, shielded
from tqasync._server.service import Service, run_service
from tqasync._settings import Settings
from tqasync.protocols import SamplerFactory


class EmbeddedController:
    """A controller on its own thread, so that a blocked caller holds up no other process."""

    def __init__(self) -> None:
        self._thread = LoopThread("tqasync-controller")
        self._stack = AsyncExitStack()

    async def start(self, settings: Settings, samplers: Mapping[str, SamplerFactory]) -> Service:
        starting = self._stack.enter_async_context(run_service(settings, samplers))
        return await shielded(asyncio.wrap_future(self._thread.submit(starting)))

    async def aclose(self) -> None:
        try:
            await asyncio.wrap_future(self._thread.submit(self._stack.aclose()))
        finally:
            self._thread.stop()

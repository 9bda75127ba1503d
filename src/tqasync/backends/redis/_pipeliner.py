"""Packs the commands of overlapping calls into a few pipelines of bounded size.

Pipelines run in tasks of their own, the lanes, and callers only wait on a future. Cancelling a
caller therefore takes effect at once, and cannot break a connection that others share.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Iterable
from typing import Any, Protocol

from tqasync.backends.redis._client import Arguments, RedisClient
from tqasync.errors import Disconnected, Error

# Two lanes let the server work on one pipeline while this process packs or parses another.
_LANES = 2
_PIPELINE_BYTES = 2 << 20
_PIPELINE_COMMANDS = 512


class Command(Protocol):
    """An idempotent command: after an outage it is sent again."""

    @property
    def size(self) -> int:
        """The payload bytes that it moves, in either direction."""

    def arguments(self) -> Arguments: ...

    def accept(self, reply: Any) -> None:
        """Use the reply. Never called once the caller has been cancelled."""


class _Call:
    """One caller's commands. Even a failed call ends only when none of them is in flight."""

    def __init__(self, commands: Iterable[Command]) -> None:
        self.unsent = deque(commands)
        self.in_flight = 0
        self.error: Exception | None = None
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def answer(self, command: Command, reply: Any) -> None:
        self.in_flight -= 1
        if isinstance(reply, Error):
            self.fail(copy.copy(reply))  # a traceback belongs to one caller
        elif not (self.error or self.ended.done()):
            try:
                command.accept(reply)
            except Exception as error:  # noqa: BLE001 - raised in the caller, not in the lane
                self.fail(error)
        self._end_if_settled()

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.unsent.clear()
        self._end_if_settled()

    def _end_if_settled(self) -> None:
        if not (self.unsent or self.in_flight or self.ended.done()):
            self.ended.set_result(None)


class Pipeliner:
    def __init__(self, server: RedisClient) -> None:
        self._server = server
        self._calls: deque[_Call] = deque()
        self._cohorts: set[asyncio.Task[None]] = set()

    async def run(self, commands: Iterable[Command]) -> None:
        """Run the commands in any order. If cancelled, those already sent still take effect."""
        call = _Call(commands)
        if not call.unsent:
            return
        self._calls.append(call)
        self._add_cohort()
        await call.ended
        if call.error:
            raise call.error

    async def aclose(self) -> None:
        """Wait for what is in flight, so that a cancelled put cannot land after its writer left."""
        self._fail_waiting(Disconnected(f"the connection to {self._server.place} was closed"))
        if self._cohorts:
            await asyncio.wait(self._cohorts)

    def _add_cohort(self) -> None:
        if len(self._cohorts) < _LANES:
            self._cohorts.add(asyncio.create_task(self._cohort(), name="tqasync-redis"))

    async def _cohort(self) -> None:
        try:
            while pipeline := self._take():
                if self._calls:
                    self._add_cohort()
                await self._send(pipeline)
        finally:
            # A done callback would come too late: `run` must not count on a lane that is leaving.
            self._cohorts -= {asyncio.current_task()}

    def _take(self) -> list[tuple[_Call, Command]]:
        """Calls take turns, so that a small one never waits for the whole of a large one."""
        pipeline: list[tuple[_Call, Command]] = []
        size = 0
        while self._calls and size < _PIPELINE_BYTES and len(pipeline) < _PIPELINE_COMMANDS:
            call = self._calls.popleft()
            if call.unsent and not call.ended.done():
                command = call.unsent.popleft()
                call.in_flight += 1
                pipeline.append((call, command))
                size += command.size
                if call.unsent:
                    self._calls.append(call)
        return pipeline

    async def _send(self, pipeline: list[tuple[_Call, Command]]) -> None:
        try:
            replies = await self._server.execute([command.arguments() for _, command in pipeline])
        except Error as error:
            replies = [error] * len(pipeline)
            # The calls behind these have sat through the same outage.
            self._fail_waiting(error)
        for (call, command), reply in zip(pipeline, replies, strict=True):
            call.answer(command, reply)

    def _fail_waiting(self, error: Error) -> None:
        while self._calls:
            self._calls.popleft().fail(copy.copy(error))

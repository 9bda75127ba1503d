"""Packs the commands of overlapping calls into a few pipelines of bounded size.

Pipelines run in tasks of their own, the senders, and callers only wait on a future. Cancelling a
caller therefore takes effect at once, and cannot break a connection that others share.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tqasync.backends.redis._client import Arguments, RedisClient
from tqasync.errors import Disconnected, Error

# Two senders let the server work on one pipeline while this process packs or parses another.
_SENDERS = 2
_PIPELINE_BYTES = 2 << 20
_PIPELINE_COMMANDS = 512


@dataclass(slots=True)
class Command:
    """An idempotent command: after an outage it is sent again."""

    head: Arguments
    size: int = 0
    """The payload bytes that it moves, in either direction."""

    value: Sequence[memoryview] | None = None
    """The pieces of its last argument, which are joined only when it is sent."""

    accept: Callable[[Any], None] | None = None
    """Gets the reply, unless the caller has been cancelled."""

    def arguments(self) -> Arguments:
        if self.value is None:
            return self.head
        return *self.head, self.value[0] if len(self.value) == 1 else b"".join(self.value)


class _Submission:
    """One caller's commands. Even a failed call ends only when none of them is in flight."""

    def __init__(self, commands: Iterable[Command]) -> None:
        self.unsent = deque(commands)
        self.in_flight = 0
        self.error: Exception | None = None
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def handle_reply(self, command: Command, reply: Any) -> None:
        self.in_flight -= 1
        if isinstance(reply, Error):
            self.fail(copy.copy(reply))  # a traceback belongs to one caller
        elif command.accept and not (self.error or self.ended.done()):
            try:
                command.accept(reply)
            except Exception as error:  # noqa: BLE001 - raised in the caller, not in the sender
                self.fail(error)
        self._end_if_complete()

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.unsent.clear()
        self._end_if_complete()

    def _end_if_complete(self) -> None:
        if not (self.unsent or self.in_flight or self.ended.done()):
            self.ended.set_result(None)


class Pipeliner:
    """Sends the commands of concurrent calls to Redis in shared pipelines."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._calls: deque[_Submission] = deque()
        self._senders: set[asyncio.Task[None]] = set()

    async def run(self, commands: Iterable[Command]) -> None:
        """Run the commands in any order. If cancelled, those already sent still take effect."""
        call = _Submission(commands)
        if not call.unsent:
            return
        self._calls.append(call)
        self._start_sender()
        await call.ended
        if call.error:
            raise call.error

    async def aclose(self) -> None:
        """Wait for what is in flight, so that a cancelled put cannot outlast its writer."""
        self._fail_waiting(Disconnected(f"the connection to {self._client.url} was closed"))
        if self._senders:
            await asyncio.wait(self._senders)

    def _start_sender(self) -> None:
        if len(self._senders) < _SENDERS:
            self._senders.add(asyncio.create_task(self._run_sender(), name="tqasync-redis"))

    async def _run_sender(self) -> None:
        try:
            while pipeline := self._next_pipeline():
                if self._calls:
                    self._start_sender()
                await self._send(pipeline)
        finally:
            # A done callback would come too late: `run` must not count on a sender that is exiting.
            self._senders -= {asyncio.current_task()}

    def _next_pipeline(self) -> list[tuple[_Submission, Command]]:
        """Take commands round-robin, so that a small call never waits for all of a large one."""
        pipeline: list[tuple[_Submission, Command]] = []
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

    async def _send(self, pipeline: list[tuple[_Submission, Command]]) -> None:
        try:
            replies = await self._client.execute([command.arguments() for _, command in pipeline])
        except Error as error:
            replies = [error] * len(pipeline)
            # The queued calls have waited through the same outage.
            self._fail_waiting(error)
        for (call, command), reply in zip(pipeline, replies, strict=True):
            call.handle_reply(command, reply)

    def _fail_waiting(self, error: Error) -> None:
        while self._calls:
            self._calls.popleft().fail(copy.copy(error))

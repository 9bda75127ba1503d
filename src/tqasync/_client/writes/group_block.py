"""Follows one `tq.group` block, and tells it when the controller has ended its group.

Only the controller decides how a group ends. Its `GroupEnded` comes before its answer to any later
put or exit, so a block that is refused knows the cause by then.
"""

import asyncio
import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tqasync import _wire as wire
from tqasync._async.tasks import shielded
from tqasync._client.connection import Call
from tqasync.errors import Error, Timeout


class GroupBlock:
    """The client's side of a group, from its request for admission to its block's exit."""

    admitted: wire.GroupAdmitted

    def __init__(self, opening: Call[wire.GroupAdmitted], deadline: float | None) -> None:
        self.deferred_acks = ExitStack()
        """Holds back the automatic ack of the group's prompt, until the group is over."""

        self._opening = opening
        self._connection = opening.connection
        self._deadline = deadline
        self._error: Error | None = None  # why the group was ended
        self._puts = 0  # under way
        self._changed = asyncio.Event()
        self._task: asyncio.Task[object] | None = None  # while its deadline may cancel it
        self._earlier_cancellations = 0
        self._has_cancelled = False
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def enter(self) -> None:
        """Wait for admission. From then on, the deadline cancels the calling task."""
        open_groups, id = self._connection.open_groups, self._opening.request.id
        open_groups[id] = self._end
        try:
            self.admitted = await self._opening.result()
            if self.admitted.must_confirm:
                await self._confirm()
        except BaseException:
            del open_groups[id]
            with self.deferred_acks:  # which passes the error on to a stream that waits to ack
                raise
        # The blocking API enters in a task that is over at once, so nothing of it is cancelled.
        if self._deadline is not None and (task := asyncio.current_task()):
            self._task, self._earlier_cancellations = task, task.cancelling()
            self._due = self._connection.loop.time() + self._deadline
            if self._error:  # which came with the admission, as to a process that was frozen
                self._cancel_when_due(task)

    async def _confirm(self) -> None:
        """Have the controller know that the block begins, before it can block or crash."""
        request = self._opening.request
        try:
            await self._connection.request(request.timeout, wire.ConfirmAdmission, request.id)
        except BaseException:
            self._opening.cancel()
            raise

    def raise_if_ended(self, cause: BaseException | None = None) -> None:
        if self._error:
            raise copy.copy(self._error) from cause

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Count a put or the exit as under way. After the end of the group, raise its cause."""
        self.raise_if_ended()
        self._puts += 1
        try:
            yield
        except Error:
            self.raise_if_ended()
            raise
        finally:
            self._puts -= 1
            self._changed.set()

    def stop_cancelling(self) -> bool:
        """Leave the block's task alone from now on. Returns whether only this has cancelled it."""
        task, self._task = self._task, None
        if self._timer:
            self._timer.cancel()
        return bool(task and self._has_cancelled and task.uncancel() <= self._earlier_cancellations)

    async def wait_for_puts(self) -> None:
        """Wait until no put is under way, or the group has ended."""
        while self._puts and not self._error:
            self._changed.clear()
            await self._changed.wait()

    async def close(self, error: str | None, *, complete: bool) -> None:
        """Complete the group, or raise why not. Without `complete`, drop it for `error`."""
        connection, id = self._connection, self._opening.request.id
        try:
            with self.deferred_acks, suppress(*() if complete else (Error,)), self.writing():
                await shielded(connection.request(None, wire.CloseGroup, id, complete, error))
        finally:
            del connection.open_groups[id]

    def _end(self, error: Error) -> None:
        """Note the group's end. Whatever the cause, its block does not outlast the deadline."""
        if self._error:
            return
        self._error = error
        self._changed.set()
        self.deferred_acks.close()
        if self._task and isinstance(error, Timeout):
            self._cancel(self._task)  # before a put in one of its child tasks can fail
        elif self._task:
            self._cancel_when_due(self._task)

    def _cancel_when_due(self, task: asyncio.Task[object]) -> None:
        loop = self._connection.loop
        when = loop.time() if isinstance(self._error, Timeout) else self._due
        self._timer = loop.call_at(when, self._cancel, task)

    def _cancel(self, task: asyncio.Task[object]) -> None:
        self._has_cancelled = task.cancel()

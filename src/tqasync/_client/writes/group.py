"""A group of any size, which lasts as long as its `async with` block."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Self

from tqasync import _wire as wire
from tqasync._async.tasks import shielded
from tqasync._client.context import ClientContext
from tqasync._client.writes.arguments import Tags, put
from tqasync._codec.inputs import Data
from tqasync.errors import ConfigError, Error
from tqasync.meta import BatchMeta


class Group:
    """The rollouts of one prompt, put inside an `async with` block. Get one from `Queue.group`.

    Entering waits for room, and for admission under `groups_per_version`. A clean exit completes
    the group and acks the prompt that it consumes, in one step. An exception, a cancellation or the
    producer's death drops it, and gives the prompt back.
    """

    version: int
    """The partition's version when the group was admitted: the policy to roll out with."""

    def __init__(
        self,
        client: ClientContext,
        partition: str,
        key: wire.GroupKey,
        consumes: BatchMeta | None,
        timeout: float | None,
    ) -> None:
        self.partition = partition
        self.key = key
        self._client = client
        self._consumes = consumes
        self._timeout = timeout
        self._admitted: wire.GroupAdmitted | None = None
        self._deferred_acks = ExitStack()
        self._puts: set[asyncio.Event] = set()

    def __repr__(self) -> str:
        return f"<Group {self.key!r} in partition {self.partition!r}>"

    async def __aenter__(self) -> Self:
        if self._admitted:
            raise ConfigError(f"{self!r} is already entered: call tq.group again for another")
        client, connection, prompt = self._client, self._client.connection, self._consumes
        lease_ref = None if prompt is None else client.lease_ref(prompt)
        with ExitStack() as stack:
            if prompt is not None:
                stack.enter_context(client.writer.deferring_acks(prompt.partition, prompt.ids))
            request = wire.OpenGroup(
                connection.new_id(), self.partition, self.key, lease_ref, self._timeout
            )
            admitted = await connection.call(request, self._timeout)
            self._deferred_acks = stack.pop_all()
        assert isinstance(admitted, wire.GroupAdmitted)
        self._admitted, self.version = admitted, admitted.version
        return self

    async def put(
        self,
        data: Data | None = None,
        *,
        keys: Sequence[str] | None = None,
        tags: Tags | None = None,
        version: int | None = None,
    ) -> BatchMeta:
        """Add rows, at the group's `version` unless told otherwise. It never waits for room."""
        if self._admitted is None:
            raise ConfigError(f"{self!r} takes rows only inside its `with` block")
        self._puts.add(finished := asyncio.Event())
        try:
            return await put(
                self._client,
                self.partition,
                data,
                keys=keys,
                tags=tags,
                version=self.version if version is None else version,
                grouping=self._admitted.group,
                key=self.key,
            )
        finally:
            self._puts.remove(finished)
            finished.set()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        complete = False
        try:
            while kind is None and self._puts:
                await next(iter(self._puts)).wait()
            complete = kind is None
        finally:
            await self._exit(complete)

    async def _exit(self, complete: bool) -> None:
        admitted, self._admitted = self._admitted, None
        assert admitted is not None
        connection = self._client.connection
        with self._deferred_acks, suppress(*() if complete else (Error,)):
            await shielded(
                connection.call(wire.CloseGroup(connection.new_id(), admitted.id, complete))
            )

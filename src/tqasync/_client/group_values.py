"""Keeps the values that a group shares, from its entry to its exit, and adds them to its puts."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from tqasync._client.context import ClientContext
from tqasync._client.writes.arguments import WriteRequest
from tqasync._client.writes.shared_values import SharedFields
from tqasync._codec.copies import INLINE_COPY_BYTES, ColumnCopier, TooLarge
from tqasync._codec.cuda_streams import call_on_streams, current_streams
from tqasync._codec.objects import ObjectCodec

_WAIT = "an earlier put of this group to store its shared values"


class GroupValues:
    """A copy of a group's shared values. It is encoded for each put, as the schema may change."""

    def __init__(self, client: ClientContext, columns: dict[str, Any]) -> None:
        self._client = client
        self._columns = columns
        self._fields = SharedFields(columns, of_group=True)
        self._storing: asyncio.Event | None = None  # set when the put that stores them is over

    @classmethod
    async def copy_of(cls, client: ClientContext, partition: str, columns: dict[str, Any]) -> Self:
        """Copy columns of one row, so that their caller may change the values.

        Raises `SchemaError` for a value that cannot be stored, and `Full` if they can never fit.
        """
        objects = ObjectCodec(allow_pickle=client.settings.allow_pickle)
        if not (streams := current_streams(columns)):
            with suppress(TooLarge):
                return cls(client, ColumnCopier(objects, INLINE_COPY_BYTES).copy(columns))
        in_group = WriteRequest(partition, columns, 1, None, grouping=0)
        await client.writes.refuse_if_too_large(in_group, columns)
        copier = ColumnCopier(objects)
        copies = await client.threads.run(call_on_streams, streams, lambda: copier.copy(columns))
        return cls(client, copies)

    @asynccontextmanager
    async def added_to(self, request: WriteRequest) -> AsyncIterator[None]:
        """Give a put's rows the values. Puts go one at a time until one has stored them."""
        request.share(self._columns, self._fields)
        if self._storing:  # during which other tasks may change the current streams
            request.cuda_streams = current_streams(request.columns)
        while self._storing:
            await self._client.watchdog.watch(self._storing.wait(), _WAIT, request.timeout)
        if self._fields.stored:
            yield
            return
        self._storing = storing = asyncio.Event()
        try:
            yield
        finally:
            self._storing = None
            storing.set()

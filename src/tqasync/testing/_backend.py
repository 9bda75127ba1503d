"""Opens a backend the way a queue does: the owner first, and closed last."""

import uuid
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Self

from tqasync.protocols import Site, Storage, StorageFactory


@dataclass(frozen=True)
class Backend:
    """A backend under test. Another process must be able to import `factory`."""

    factory: StorageFactory
    url: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)


class Sites:
    """The openings of one new queue. Leaving it deletes the queue's blobs and closes them all."""

    owner: Storage

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.queue = uuid.uuid4().hex
        self._clients: list[Storage] = []

    async def __aenter__(self) -> Self:
        self.owner = await self.backend.factory(self.site(owner=True))
        return self

    async def __aexit__(self, *_: object) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.owner.aclose)
            stack.push_async_callback(self._empty)
            for client in self._clients:
                stack.push_async_callback(client.aclose)

    def site(self, writer: str | None = None, *, owner: bool = False) -> Site:
        return Site(
            url=self.backend.url,
            queue=self.queue,
            writer=writer or uuid.uuid4().hex,
            owner=owner,
            options=self.backend.options,
        )

    async def open(self, writer: str | None = None) -> Storage:
        """Open the site as one more client."""
        client = await self.backend.factory(self.site(writer))
        self._clients.append(client)
        return client

    async def close(self, client: Storage) -> None:
        """Let a client depart early."""
        self._clients.remove(client)
        await client.aclose()

    async def _empty(self) -> None:
        await self.owner.delete(await self.owner.list())

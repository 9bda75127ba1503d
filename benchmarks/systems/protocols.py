"""The protocols that a system implements in order to be measured."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Protocol, runtime_checkable

from tensordict import TensorDict


class Client(Protocol):
    """One process's connection to a system."""

    async def create(self, partition: str, ragged: Sequence[str]) -> None:
        """Prepare a partition for one task to read. The `ragged` fields vary in length."""

    async def put(self, partition: str, rows: TensorDict) -> None:
        """Add rows, and return once a consumer can read them."""

    def read(
        self, partition: str, fields: Sequence[str], batch_size: int, *, eager: bool = True
    ) -> AbstractAsyncContextManager[AsyncIterator[TensorDict]]:
        """Full batches, without end. Leaving the block marks those taken as consumed.

        A system that polls does so flat out when `eager`. Otherwise it may pause, so as to leave
        the processors to its producer.
        """

    async def delete(self, partition: str) -> None:
        """Free the partition and all that it holds."""


# Adds rows to one partition.
Put = Callable[[TensorDict], Awaitable[object]]


@runtime_checkable
class SupportsWriter(Protocol):
    """A client that can buffer puts."""

    def writer(self, partition: str) -> AbstractAsyncContextManager[Put]:
        """A put that returns once the rows are copied. Leaving the block waits for their commit."""


# Opens a client. It is called in another process, so it must be picklable.
Connect = Callable[[], AbstractAsyncContextManager[Client]]


class System(Protocol):
    """A system, with its settings."""

    @property
    def name(self) -> str:
        """The system's label in tables and files."""

    def serve(self) -> AbstractContextManager[Connect]:
        """Start the system's servers, if any, and yield a function that connects to them."""

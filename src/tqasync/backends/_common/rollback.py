"""What a put of several parts does about those that it has stored, if it fails."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from tqasync.errors import Disconnected, Error


async def whole_or_deleted(
    blob: str, writing: Awaitable[None], delete: Callable[[Sequence[str]], Awaitable[None]]
) -> None:
    """The parts that did fit would keep a full store full."""
    try:
        await writing
    except Disconnected:
        raise  # a deletion would only sit through the same outage
    except Error:
        with suppress(Error):
            await delete([blob])
        raise

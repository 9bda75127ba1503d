"""What the fault tests of every backend check."""

from contextlib import suppress

import pytest

from tqasync import Disconnected
from tqasync.testing import Backend, Sites

HASTY = {"patience": 0.3}


async def once_it_has_caught_up(call):
    """A server that thaws has its backlog to answer first, which may outlast a hasty client."""
    while True:
        with suppress(Disconnected):
            return await call()


async def refusal(backend: Backend, kind: type[Exception], *, hides: str | None = None) -> str:
    """The message with which an owner's open fails, having shown `hides` nowhere."""
    with pytest.raises(kind) as raised:
        await backend.factory(Sites(backend).site(owner=True))
    link = raised.value
    while hides and link is not None:
        assert hides not in f"{link} {link!r}"
        link = link.__cause__ or link.__context__
    return str(raised.value)

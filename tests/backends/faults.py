"""What the fault tests of every backend check."""

import pytest

from tqasync.testing import Backend, Sites

HASTY = {"patience": 0.3}


async def refusal(backend: Backend, kind: type[Exception], *, hides: str | None = None) -> str:
    """The message with which an owner's open fails, having shown `hides` nowhere."""
    with pytest.raises(kind) as raised:
        await backend.factory(Sites(backend).site(owner=True))
    link = raised.value
    while hides and link is not None:
        assert hides not in f"{link} {link!r}"
        link = link.__cause__ or link.__context__
    return str(raised.value)

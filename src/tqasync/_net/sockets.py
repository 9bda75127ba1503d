"""Ties sockets to the life of their process: TCP keepalive, and closing them after a fork.

A peer counts as alive while its socket is open. So an idle socket probes its peer's host, for
`silence` to judge, and a forked child closes its copies, which would keep a killed parent's open.
"""

import asyncio
import os
import socket
from contextlib import suppress
from typing import cast
from weakref import WeakSet

PROBE_SECONDS = 3
_PROBES = 9

# Forking is a property of the process, so this is global.
_registered: WeakSet[socket.socket | asyncio.BaseTransport] = WeakSet()


def register_socket(endpoint: socket.socket | asyncio.BaseTransport) -> None:
    """Keep this socket out of forked children, and probe the host at its other end."""
    if endpoint in _registered:
        return
    _registered.add(endpoint)
    sock = socket_of(endpoint)
    if sock is not None and sock.family != socket.AF_UNIX:
        keepalive = {
            "TCP_KEEPIDLE": PROBE_SECONDS,
            "TCP_KEEPINTVL": PROBE_SECONDS,
            "TCP_KEEPCNT": _PROBES,
        }
        with suppress(OSError):  # already closed
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in keepalive.items():
                if hasattr(socket, option):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


class ResetDetector(asyncio.Protocol):
    """Stands between a transport and its protocol, and notes whether an error ends the connection.

    The idle socket of a killed process ends without one.
    """

    def __init__(self, transport: asyncio.Transport | None) -> None:
        self.was_reset = transport is None
        if transport:
            self._protocol = cast(asyncio.Protocol, transport.get_protocol())
            transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        self._protocol.data_received(data)

    def eof_received(self) -> bool | None:
        return self._protocol.eof_received()

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self.was_reset = error is not None
        self._protocol.connection_lost(error)


async def readable(sock: socket.socket) -> None:
    """Wait for data without reading it."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock)


def socket_of(endpoint: socket.socket | asyncio.BaseTransport) -> socket.socket | None:
    """The socket of a transport, or None if that has closed."""
    if isinstance(endpoint, socket.socket):
        return endpoint
    try:
        sock: socket.socket | None = endpoint.get_extra_info("socket")
    except AttributeError:  # from a TLS transport that has closed
        return None
    return sock


def _close_inherited() -> None:
    # The numbers stay taken, so that the inherited objects cannot close a later file.
    null = os.open(os.devnull, os.O_RDWR)
    for sock in map(socket_of, list(_registered)):
        if sock is not None and sock.fileno() >= 0:
            os.dup2(null, sock.fileno(), inheritable=False)
    os.close(null)
    _registered.clear()


os.register_at_fork(after_in_child=_close_inherited)

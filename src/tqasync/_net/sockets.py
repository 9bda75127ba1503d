"""Ties sockets to the life of their process: TCP keepalive, and closing them after a fork.

A peer counts as alive while its socket is open. So a silent host is probed, and a forked child
closes its copies, which would otherwise keep a killed parent's sockets open.
"""

import asyncio
import os
import socket
from contextlib import suppress
from weakref import WeakSet

_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}

# Forking is a property of the process, so this is the package's one piece of global state.
_registered: WeakSet[socket.socket | asyncio.BaseTransport] = WeakSet()


def register_socket(endpoint: socket.socket | asyncio.BaseTransport) -> None:
    """Keep this socket out of forked children, and notice if the host at its other end dies."""
    _registered.add(endpoint)
    sock = _socket_of(endpoint)
    if sock is not None and sock.family != socket.AF_UNIX:
        with suppress(OSError):  # already closed
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                if hasattr(socket, option):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


async def readable(sock: socket.socket) -> None:
    """Wait for data without reading it."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock)


def _socket_of(endpoint: socket.socket | asyncio.BaseTransport) -> socket.socket | None:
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
    for sock in map(_socket_of, list(_registered)):
        if sock is not None and sock.fileno() >= 0:
            os.dup2(null, sock.fileno(), inheritable=False)
    os.close(null)
    _registered.clear()


os.register_at_fork(after_in_child=_close_inherited)

"""Aborts a TCP connection whose peer's host has fallen silent, whatever is in flight on it.

Keepalive alone does not: Linux sends none while data is unacknowledged, and retransmits for 15
minutes. `TCP_USER_TIMEOUT` would also end a paused process whose socket is full. So a timer reads
the kernel's counters of each connection. A live host's kernel answers even for a paused process.
"""

import asyncio
import ipaddress
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from aiohttp import web

from tqasync._net.sockets import socket_of

SILENCE_SECONDS = 27.0
"""The silence after which a connection is aborted. TCP's seventh retransmission comes at 25.4 s."""

CHECK_SECONDS = 1.5

_TCP_INFO = struct.Struct("=3xB20xI28xI80xI")  # the attributes of `TcpInfo`, in Linux's `tcp_info`
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class TcpInfo(NamedTuple):
    """The kernel's counters of one connection."""

    unanswered_probes: int
    unacked_segments: int
    ms_since_ack: int
    segments_received: int


class PeerWatch:
    """Measures how long the host at the other end of one connection has been silent."""

    def __init__(self) -> None:
        self.silent_for = 0.0
        """Seconds of silence. Once the connection has closed, this keeps its last value."""

        self.on_change: Callable[[float], None] | None = None
        self._segments_received = 0
        self._peer_sends_keepalives = False

    def update(self, info: TcpInfo, elapsed: float) -> None:
        """Take in the counters, `elapsed` seconds after the last ones.

        Time counts as silence only while a packet is due. Probes of a full socket come up to two
        minutes apart, and between them only the peer's own keepalives are due, if it sends any.
        """
        before = self.silent_for
        if info.segments_received != self._segments_received:
            self._segments_received, self.silent_for = info.segments_received, 0.0
            # A keepalive is the only packet that arrives without counting as an ack.
            self._peer_sends_keepalives |= info.ms_since_ack > 2000 * elapsed
        elif info.unanswered_probes or info.unacked_segments or self._peer_sends_keepalives:
            self.silent_for += min(elapsed, 2 * CHECK_SECONDS)  # a blocked loop read no packet
        if self.on_change and self.silent_for != before:
            self.on_change(self.silent_for)


class PeerWatches:
    """The watches of one server's or one client's connections."""

    def __init__(self) -> None:
        # Each watch is kept alive by its timer. Some of uvloop's transports take no weak reference.
        self._watches: WeakValueDictionary[asyncio.Transport, PeerWatch] = WeakValueDictionary()

    def watch(self, transport: asyncio.Transport | None) -> PeerWatch:
        """Return a connection's watch. The first call starts it, and it ends with the socket."""
        if transport is None:
            return PeerWatch()
        if (watch := self._watches.get(transport)) is None:
            watch = self._watches[transport] = PeerWatch()
            if _crosses_hosts(transport):
                _check(transport, watch, asyncio.get_running_loop().time())
        return watch


PEER_WATCHES = web.AppKey("peer_watches", PeerWatches)


def watch_peer(request: web.Request) -> PeerWatch:
    """Return the watch of the connection that a server got this request on."""
    return request.app[PEER_WATCHES].watch(request.transport)


def _crosses_hosts(transport: asyncio.Transport) -> bool:
    peer = transport.get_extra_info("peername") if socket_of(transport) else None
    return peer is not None and not ipaddress.ip_address(peer[0]).is_loopback


def _check(transport: asyncio.Transport, watch: PeerWatch, last: float) -> None:
    loop, sock = asyncio.get_running_loop(), socket_of(transport)
    if sock is None or (info := _read_info(sock)) is None:
        return
    watch.update(info, max(loop.time() - last, CHECK_SECONDS))
    if watch.silent_for < SILENCE_SECONDS:
        loop.call_later(CHECK_SECONDS, _check, transport, watch, loop.time())
        return
    with suppress(OSError):  # a reset has a peer that is just back reconnect at once
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    transport.abort()


def _read_info(sock: socket.socket) -> TcpInfo | None:
    """A socket's counters. None if it is closed, or if this system does not keep them."""
    if sys.platform == "linux":
        with suppress(OSError, struct.error):
            data = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            info = TcpInfo(*_TCP_INFO.unpack(data))
            return info if info.segments_received else None
    return None

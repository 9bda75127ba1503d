"""A TCP proxy on loopback that loses bytes and cuts connections on request."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from tqasync._net.address import Address


class Proxy:
    """Forwards connections to a target, with the faults that a test sets.

    `losing` is "requests", "replies" or None, and `lost` is set once such bytes have been dropped.
    While `refusing`, new connections are reset. A new `target` is for new connections.
    """

    def __init__(self, target):
        self.target = target
        self._transports = set()
        self._tasks = set()
        self.address = None
        self.refusing = False
        self.losing = None
        self.lost = asyncio.Event()

    def cut(self):
        """Reset every connection. New ones lose nothing."""
        self.losing = None
        self.lost.clear()
        for transport in self._transports:
            transport.abort()
        self._transports.clear()

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        self._transports.add(writer.transport)
        try:
            if not self.refusing:
                back, onward = await asyncio.open_connection(self.target.host, self.target.port)
                self._transports.add(onward.transport)
                await asyncio.gather(
                    self._pump(reader, onward, "requests"), self._pump(back, writer, "replies")
                )
        except ConnectionError:
            pass  # the target is down, and the client sees that as a reset
        finally:
            writer.transport.abort()

    async def _pump(self, reader, writer, direction):
        with suppress(OSError):
            while (data := await reader.read(1 << 16)) and not writer.is_closing():
                if self.losing == direction:
                    self.lost.set()
                else:
                    writer.write(data)
        writer.close()


@asynccontextmanager
async def proxy_to(address):
    target = Address.parse(address)
    proxy = Proxy(target)
    async with await asyncio.start_server(proxy._serve, "127.0.0.1", 0) as server:
        proxy.address = replace(target, port=server.sockets[0].getsockname()[1]).reveal()
        try:
            yield proxy
        finally:
            server.close()
            proxy.cut()
            await asyncio.gather(*proxy._tasks)

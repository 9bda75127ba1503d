"""Dials and redials a controller's WebSockets, and words the errors of reaching a controller."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

import aiohttp
from aiohttp import ClientWebSocketResponse as WebSocket
from msgspec import DecodeError

from tqasync._async.retry import exponential_backoff, retry
from tqasync._async.tasks import shielded
from tqasync._net import http
from tqasync._net.address import Address
from tqasync.errors import ConfigError, Disconnected, Error, Unauthorized

Handshake: TypeAlias = Callable[[WebSocket], Awaitable[object]]
"""The first exchange on a new socket. An `Error` that it raises is final."""


class _Unreachable(Disconnected):
    """A dial failed in a way that a retry may cure."""


def no_controller(address: Address, reason: str = "") -> Disconnected:
    return Disconnected(
        f"no controller answers at {address}{reason and f' ({reason})'}: "
        "check that it is running and that the address is its current one"
    )


def token_refused(address: Address) -> Unauthorized:
    return Unauthorized(
        f"the controller at {address} refused the token: use its whole address, "
        "from `tq.address` or the address file of this run"
    )


@dataclass(frozen=True)
class Dialer:
    """Opens WebSockets to one controller."""

    session: aiohttp.ClientSession
    address: Address
    close_timeout: float
    """How long closing a socket waits for the controller's answer."""

    bad_request: str = ""
    """What it means if the controller answers HTTP 400, on a route that can."""

    async def dial(
        self, path: str, timeout: float | None, handshake: Handshake | None = None
    ) -> WebSocket:
        """Open a socket, in one attempt."""
        try:
            return await self._open(path, timeout, handshake)
        except _Unreachable as error:
            raise no_controller(self.address, str(error)) from None

    async def redial(
        self,
        path: str,
        seconds: float,
        handshake: Handshake | None = None,
        warn: Callable[[Exception], object] | None = None,
    ) -> WebSocket:
        """Open a socket, retrying for `seconds`. Then raise `Disconnected`, with the last cause."""
        deadline = time.monotonic() + seconds
        return await retry(
            lambda: self._open(path, max(deadline - time.monotonic(), 1), handshake),
            exponential_backoff(deadline=deadline),
            on=_Unreachable,
            warn=warn,
        )

    async def _open(
        self, path: str, timeout: float | None, handshake: Handshake | None
    ) -> WebSocket:
        try:
            async with asyncio.timeout(timeout):
                websocket = await self.session.ws_connect(
                    self.address.url(path),
                    **http.credentials(self.address),
                    max_msg_size=0,
                    timeout=aiohttp.ClientWSTimeout(ws_close=self.close_timeout),
                )
                try:
                    if handshake:
                        await handshake(websocket)
                except BaseException:
                    await shielded(websocket.close())
                    raise
        except Error:
            raise
        except aiohttp.WSServerHandshakeError as error:
            if error.status == http.STATUSES[Unauthorized]:
                raise token_refused(self.address) from None
            if error.status == http.STATUSES[ConfigError] and self.bad_request:
                raise ConfigError(self.bad_request) from None
            raise _Unreachable(f"another server answered with HTTP {error.status}") from None
        except http.CERTIFICATE_ERRORS:
            raise http.certificate_error(self.address) from None
        except DecodeError:
            raise _Unreachable("another server or release answered") from None
        except TimeoutError:
            raise _Unreachable(f"silent for {timeout:.3g} s" if timeout else "silent") from None
        except (aiohttp.ClientError, OSError, aiohttp.WSMessageTypeError) as error:
            number = (error.errno or 0) if isinstance(error, OSError) else 0
            reason = os.strerror(number) if number > 0 else type(error).__name__
            raise _Unreachable(reason) from None
        return websocket

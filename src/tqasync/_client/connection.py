"""A client's session with the controller: sends requests, and retries them after a reconnect."""

import asyncio
import copy
import itertools
import logging
import multiprocessing
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar

import aiohttp
import msgspec
from msgspec import msgpack
from msgspec.structs import replace

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._async.portal import call_on_new_loop, inherited_error
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._net.channel import Channel
from tqasync._net.frames import FrameSocket
from tqasync._net.outages import OutagePolicy, Unreachable, known_controllers, suggested_policy
from tqasync._net.processes import this_process
from tqasync._settings import Settings
from tqasync.errors import ConfigError, Disconnected, Error

logger = logging.getLogger("tqasync.client.connection")

P = ParamSpec("P")
R = TypeVar("R", bound=wire.Reply)

RequestKind: TypeAlias = Callable[Concatenate[int, P], wire.RpcRequest[R]]
"""A request's class. It takes an id and then `P`, and is answered with an `R`."""

SLACK = 3.0
"""Seconds past a timeout after which an answer is no longer expected."""

_FRAGMENT = 1 << 19  # bytes
_NO_FRAGMENTS = wire.Fragment(0, 0, b"")  # frees those that the controller has
_HANDSHAKE_REPLIES = msgpack.Decoder(wire.Welcome | wire.Refusal)
_UNREADABLE = (aiohttp.WSCloseCode.UNSUPPORTED_DATA, aiohttp.WSCloseCode.MESSAGE_TOO_BIG)


class Listener(Protocol):
    """What the connection needs of a stream, to pass it messages and failures."""

    opened_at: float

    def receive(self, message: wire.ToStream) -> None: ...

    def positions_to_come(self, step: int) -> set[int]: ...

    def restarted(self) -> None: ...

    def replaced(self) -> None: ...

    def fail(self, error: Error) -> None: ...

    def abandon(self, *, in_order: bool) -> None: ...


class Call(msgspec.Struct, Generic[R]):
    """A request that has been sent, and the future of its reply."""

    connection: "Connection"
    request: wire.RpcRequest[R]
    reply: asyncio.Future[R | wire.Failed]
    sent_at: float
    waiter: asyncio.Future[None] | None = None

    async def result(self) -> R:
        """Return the reply, or raise its error. Cancelling this cancels the request too."""
        try:
            return unwrap(await self.reply)
        except asyncio.CancelledError:
            self.cancel()
            raise

    def arrival(self) -> asyncio.Future[None]:
        """Wait for a reply that is still to come. Cancelling this leaves the request as it is."""
        self.waiter = self.connection.loop.create_future()
        return self.waiter

    def cancel(self) -> None:
        """Withdraw the request, or release what it holds if it has been answered."""
        self.connection.notify(wire.Cancel(self.request.id))

    def finish(self, reply: R | wire.Failed) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)

    def resend_messages(self, now: float) -> list[wire.Message]:
        """The messages that repeat this call to a restarted controller, with the time left."""
        request: Any = self.request
        if request.timeout:
            request = replace(request, timeout=max(request.timeout - (now - self.sent_at), 0.0))
        return [request, wire.Cancel(request.id)] if self.reply.cancelled() else [request]


class Connection:
    """One session with the controller, over a WebSocket that is redialled when it drops.

    Requests that are unanswered when the controller restarts are sent again. Once `error` is set,
    the connection has failed for good.
    """

    _socket: FrameSocket  # the latest
    welcome: wire.Welcome
    lineage: int
    origin: str
    """The queue and its lineage. Row ids mean the same wherever this is equal."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self.session = ""
        self.listeners: dict[str, Listener] = {}
        self.open_groups: dict[int, Callable[[Error], None]] = {}
        """By the id of its `OpenGroup`, the function that tells a group why it has ended."""

        self.error: Error | None = None
        self.loop = asyncio.get_running_loop()
        self.new_id = itertools.count(1).__next__
        self.run = 0
        self.replaced_at = 0  # as in `Restored`
        self.is_restored = False  # as in `Welcome`
        self._pid = os.getpid()
        self._closing = False
        self._settings = settings
        self._http = http.open_session(settings.connect_timeout)
        self._dialer = http.Dialer(self._http, address, close_timeout=0.5)
        self.channel: Channel[wire.ToClient] = Channel(wire.ToClient)
        self._pending: dict[int, Call[Any]] = {}
        self._fragments_lock = asyncio.Lock()  # the controller keeps those of one request
        self._socket_task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None  # for the next `_probe`

    async def open(self, *, wait: bool = True) -> None:
        """Start the session.

        With `wait`, a controller that this process has reached before is waited for through an
        outage or a restart, as its open connections do.
        """
        settings, known = self._settings, known_controllers.get(self.address) if wait else None
        policy = known and settings.reconnect_policy(known)
        warn = partial(self._warn_of_outage, policy) if policy else None
        timeout = settings.connect_timeout
        await self._dialer.dial("/control", timeout, self._greet, policy, warn)
        self._socket_task = asyncio.create_task(self._run_socket())

    async def aclose(self, *, lost: bool, no_orphans: bool = False) -> None:
        """End the session.

        `lost` says that a failure is the cause. `no_orphans` says that the controller need not look
        for blobs that this client stored and never committed.
        """
        self._closing = True
        try:
            if self._socket_task:
                with suppress(Error):
                    await self.request(0, wire.Goodbye, lost, no_orphans)
                self._socket_task.cancel()
                await asyncio.wait([self._socket_task])
        finally:
            self._fail(Disconnected("this queue is closed"))
            await self._http.close()

    async def has_restarted(self, since: int) -> bool:
        """Whether the controller has restarted since that `run`. Waits for one that may return."""
        if self.welcome.restart_timeout is not None and not self.error:
            await self.request(None, wire.Ping)
        return self.run != since

    # Sending

    def check(self) -> None:
        """Raise unless this connection can be used here and now."""
        if asyncio.get_running_loop() is not self.loop or os.getpid() != self._pid:
            raise inherited_error()
        if self.error:
            raise copy.copy(self.error)

    async def request(
        self, timeout: float | None, kind: RequestKind[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """`send` a request, and return its reply or raise its error. Cancelling withdraws it.

        `timeout` is checked here, so it may come straight from a user.
        """
        return await self.send(checks.seconds("timeout", timeout), kind, *args, **kwargs).result()

    def send(
        self, timeout: float | None, kind: RequestKind[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> Call[R]:
        """Send the request `kind(id, *args, **kwargs)`, under a new id.

        The controller enforces a request's own `timeout` attribute. This `timeout` only notices
        silence: the call fails if it is still unanswered `SLACK` seconds later.
        """
        self.check()
        request = kind(self.new_id(), *args, **kwargs)
        limits = self.welcome.limits
        if len(self._pending) >= limits.max_requests and wire.starts_work(request):
            raise limits.too_many_requests()
        try:
            self.channel.send((request,), limits)
        except Error:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise ConfigError(f"an argument cannot be sent to the controller: {error}") from None
        return self._start_call(request, timeout)

    async def send_rows(
        self,
        timeout: float | None,
        nbytes: int,
        kind: RequestKind[P, R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Call[R]:
        """`send` a `Write` or a `Clear`, whose cells or ids take `nbytes`.

        One of megabytes goes in fragments, which other requests can pass. If this is cancelled or
        raises, the request has not been made.
        """
        if nbytes <= 2 * _FRAGMENT:
            return self.send(timeout, kind, *args, **kwargs)
        self.check()
        request, limits = kind(self.new_id(), *args, **kwargs), self.welcome.limits
        if len(data := msgpack.encode(request)) > limits.max_message_size:
            raise limits.too_long_a_message(len(data))
        await self._acquire(self._fragments_lock, timeout)
        try:
            run = self.run
            for offset in range(0, len(data), _FRAGMENT):
                fragment = data[offset : offset + _FRAGMENT]
                await self.request(timeout, wire.Fragment, offset, fragment)
            self.check()
        except BaseException:
            self.notify(_NO_FRAGMENTS)
            raise
        finally:
            self._fragments_lock.release()
        if self.run != run:  # a restart has lost some
            self.notify(_NO_FRAGMENTS)
            return self.send(timeout, kind, *args, **kwargs)
        self.channel.send((wire.Reassemble(request.id),))
        return self._start_call(request, timeout)

    async def _acquire(self, lock: asyncio.Lock, timeout: float | None) -> None:
        """Acquire a lock, but raise if the controller falls silent, as a request with `timeout`."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if timeout is None else max(timeout, 0.1)):
                    await lock.acquire()
                return
            await self.request(0, wire.Ping)

    def _start_call(self, request: wire.RpcRequest[R], timeout: float | None) -> Call[R]:
        call = Call(self, request, self.loop.create_future(), self.loop.time())
        self._pending[request.id] = call
        if timeout is not None:
            self._expect_reply(call, iter([timeout, SLACK, 0.1]))
        if self._timer is None:
            self._timer = self.loop.call_later(self._settings.warn_after / 2, self._probe, None)
        return call

    def notify(self, message: wire.Message) -> None:
        """Send a message that has no reply, unless the connection has failed."""
        if not self.error:
            self.channel.send_soon(message)

    def notify_threadsafe(self, message: wire.Message) -> None:
        if not self.error and os.getpid() == self._pid:
            self.channel.send_threadsafe(message)

    def flush(self) -> bool:
        """Write all that has been sent to the socket now, and say whether the kernel has it all.

        If so, it reaches the controller even if this process then blocks its loop.
        """
        return self.channel.flush()

    async def drain(self, timeout: float | None) -> None:
        """Wait until all that has been sent has left this process, after `flush` returned False."""
        await asyncio.sleep(0)  # uvloop writes at the end of an iteration
        if not self.flush():
            await self.request(timeout, wire.Ping)

    # Noticing a controller that is alive and silent

    def _expect_reply(self, call: Call[Any], delays: Iterator[float]) -> None:
        """Fail a request that is still unanswered after all of `delays`.

        It waits in stages, so that a blocked event loop is not taken for a silent controller.
        """
        id, reply = call.request.id, call.reply
        if reply.done():
            return
        if (delay := next(delays, None)) is not None:
            timer = self.loop.call_later(delay, self._expect_reply, call, delays)
            reply.add_done_callback(lambda _: timer.cancel())
            return
        call.cancel()
        error = Disconnected(f"the controller at {self.address} does not answer; is it stopped?")
        self._pending.pop(id).finish(wire.Failed(id, wire.ErrorInfo.of(error)))

    def _probe(self, ping: Call[wire.Done] | None, rechecked: bool = False) -> None:
        """Ping the controller while requests are pending, and warn if a ping goes unanswered."""
        delay = self._settings.warn_after / 2
        if ping and not ping.reply.done():
            if rechecked:
                logger.warning("the controller at %s does not answer; is it stopped?", self.address)
            delay = delay if rechecked else 0.1
            self._timer = self.loop.call_later(delay, self._probe, ping, not rechecked)
        elif self._pending:
            ping = self.send(None, wire.Ping)
            self._timer = self.loop.call_later(delay, self._probe, ping)
        else:
            self._timer = None

    # Receiving

    def _deliver(self, messages: list[wire.ToClient]) -> None:
        for message in messages:
            if isinstance(message, wire.Reply):
                if call := self._pending.pop(message.id, None):
                    call.finish(message)
            elif isinstance(message, wire.Notice):
                logger.warning("%s", message.text)
            elif isinstance(message, wire.GroupEnded):
                if end := self.open_groups.get(message.open_id):
                    end(message.failure.error())
            elif isinstance(message, wire.Restored):
                self._set_lineage(message)
            elif isinstance(message, wire.Closing):
                known_controllers.set(self.address, None)
                reason = f"the controller at {self.address} has stopped: {message.reason}"
                self._fail(Disconnected(reason))
            elif listener := self.listeners.get(message.stream):
                if isinstance(message, wire.Evict):
                    listener.fail(message.failure.error())
                else:
                    listener.receive(message)

    def _fail(self, error: Error) -> None:
        if self.error:
            return
        self.error = error
        if self._timer:
            self._timer.cancel()
        for id, call in self._pending.items():
            call.finish(wire.Failed(id, wire.ErrorInfo.of(error)))
        self._pending.clear()
        for listener in list(self.listeners.values()):
            listener.fail(error)
        for end in self.open_groups.values():
            end(error)

    # The socket

    async def _run_socket(self) -> None:
        """Exchange messages until the session ends, and redial whenever the socket drops."""
        try:
            while True:
                websocket = self._socket.websocket
                try:
                    await self.channel.exchange(self._socket, self._deliver)
                finally:
                    await websocket.close()
                if self.error or self._closing:
                    return
                if websocket.close_code in _UNREADABLE:
                    raise Disconnected("it could not read a message; its log says which part")
                await self._redial()
        except (Error, msgspec.DecodeError) as error:
            self._fail(Disconnected(f"lost the controller at {self.address}: {error}"))
        finally:
            self._fail(Disconnected("this queue is closed"))

    async def _redial(self) -> None:
        """Retry the dial with backoff, for as long as the reconnect policy says."""
        suggested = suggested_policy(self.welcome)
        policy = self._settings.reconnect_policy(suggested)
        try:
            warn = partial(self._warn_of_outage, policy)
            await self._dialer.redial("/control", policy, self._greet, warn)
        except Unreachable:
            if policy.seconds >= suggested.seconds:  # a later connection need not wait again
                known_controllers.set(self.address, None)
            raise

    def _warn_of_outage(self, policy: OutagePolicy, seconds: float) -> None:
        if policy.restarts or seconds > SLACK:
            text = "lost the controller at %s; waiting up to %g s for it to %s"
            action = "restart" if policy.restarts else "answer again"
            logger.warning(text, self.address, round(seconds, 1), action)

    async def _greet(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        """Open the session on the first socket, and resume it on each later one."""
        resume = self._socket_task is not None
        if not resume:  # an earlier attempt may have opened a session, which has since ended
            self.session = secrets.token_hex(8)
        hello = wire.Hello(wire.VERSION, self.session, _process_name(), resume, this_process())
        self._socket = FrameSocket(websocket, self._dialer.transport)
        self._socket.send(msgpack.encode(hello))
        reply = wire.decode(_HANDSHAKE_REPLIES, await self._socket.receive())
        if isinstance(reply, wire.Refusal):
            raise reply.failure.error()
        if resume and reply.run != self.run:
            self.channel.reset(wire.ToController, self._resent_after_restart)
            for listener in self.listeners.values():
                listener.restarted()
        is_same_run = resume and reply.run == self.run
        self.welcome, self.run = reply, reply.run
        if not is_same_run:  # or else a `Restored` comes in its turn
            self._set_lineage(reply)
        known_controllers.set(self.address, suggested_policy(reply))

    def _set_lineage(self, news: wire.Welcome | wire.Restored) -> None:
        self.lineage, self.origin = news.lineage, f"{self.welcome.queue}.{news.lineage}"
        self.is_restored = isinstance(news, wire.Restored) or news.is_restored
        before, self.replaced_at = self.replaced_at, news.replaced_at
        if before < self.replaced_at:
            for listener in list(self.listeners.values()):
                listener.replaced()

    def origin_of(self, lineage: int | None) -> str:
        """The origin of a reply's ids. A restore may come before its caller has read the reply."""
        is_current = lineage == self.lineage or lineage is None
        return self.origin if is_current else f"{self.welcome.queue}.{lineage}"

    def is_abandoned(self, origin: str) -> bool:
        """Whether rows of this origin are this queue's, from before a replacing restore."""
        queue, _, lineage = origin.rpartition(".")
        return queue == self.welcome.queue and int(lineage) < self.replaced_at

    def _resent_after_restart(self, unconfirmed: list[wire.Message]) -> list[wire.Message]:
        """What to send a restarted controller: these messages, and every unanswered request.

        The controller remembers the requests that it carried out, but not those that were parked.
        """
        now = self.loop.time()
        unconfirmed = [message for message in unconfirmed if type(message) is not wire.Reassemble]
        queued = {message.id for message in unconfirmed if isinstance(message, wire.RpcRequest)}
        waiting = [call for id, call in self._pending.items() if id not in queued]
        resend = [message for call in waiting for message in call.resend_messages(now)]
        # An earlier `CaughtUp` would make the controller forget its replies to later requests.
        resend += [message for message in unconfirmed if not isinstance(message, wire.CaughtUp)]
        return [*resend, wire.CaughtUp()]


def request_blocking(
    address: Address,
    settings: Settings,
    timeout: float | None,
    kind: RequestKind[P, R],
    *args: P.args,
    **kwargs: P.kwargs,
) -> R:
    """Make a request on a thread and a connection of its own, and block for the reply.

    Callers of `state_dict` expect it to block, and the blocked loop may be the client's. Only a
    request without a `timeout` waits for a controller that is restarting.
    """

    async def request() -> R:
        connection = Connection(address, settings)
        try:
            await connection.open(wait=timeout is None)
            return await connection.request(timeout, kind, *args, **kwargs)
        finally:
            await connection.aclose(lost=False, no_orphans=True)

    return call_on_new_loop("tqasync-state", request())


def unwrap(reply: R | wire.Failed) -> R:
    """Return the reply, or raise the error that it carries."""
    if isinstance(reply, wire.Failed):
        raise reply.failure.error()
    return reply


def _process_name() -> str:
    """Name this process for the controller.

    The key tells apart processes that reuse a pid, as those of a restarted container do.
    """
    run = hash(bytes(multiprocessing.current_process().authkey))
    return f"{os.getpid()} on {socket.gethostname()}/{run:x}"

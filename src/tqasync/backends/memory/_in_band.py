"""Carries small blobs in band: on the control socket, to and from the controller's own unit.

That is for a client that cannot map the unit, which would otherwise make a request for each.

A writer borrows a slab, as it would in shared memory. It can thus name a blob at once, and the
blob's bytes go just before the commit that names it. The unit has counted the slab, so it never
refuses them. After a restart they are for a unit that has gone, and the commit is turned back like
any other whose blob is lost.

A reader subscribes, and is then sent the blobs of a small step just before the step's offer. A blob
never changes, so the reader may keep it. It asks the unit for whatever it lacks.
"""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from struct import Struct
from typing import Any

from msgspec import DecodeError, msgpack

from tqasync import _wire as wire
from tqasync._limits import Limits
from tqasync._net.channel import Channel
from tqasync.backends.memory._arena import LARGE, BlobAddress, LentSlab
from tqasync.backends.memory._unit import UnitState
from tqasync.errors import DataLost, Full
from tqasync.protocols import Span

PREFIX = Struct("<B8sQQQ")
"""What a payload starts with: a `Kind`, the unit's id, and three numbers."""

_PUSHED_BYTES = 64 << 10  # for one offer: sending more takes longer than answering a request
_PUSHED_BACKLOG = 1 << 20  # blobs are pushed only while a reader has less to confirm
_CACHED_BYTES = 4 << 20
_BLOB_OVERHEAD = 256  # bytes that each blob counts for, beside its own
_BLOBS = msgpack.Decoder(dict[str, bytes])


class Kind(IntEnum):
    BORROW = 1  # a slab, in exchange for the last: the size of a blob, and whether to overcommit
    LEND = 2  # the answer: the slab's start, its size (0: no room), and its first stamp
    STORE = 3  # the next blob of the slab: its stamp, and then its bytes
    SUBSCRIBE = 4
    PUSH = 5  # then a map of blobs by name


class InBandLink:
    """A client's end: stores small blobs without waiting, and keeps those that it is sent."""

    def __init__(self, unit: str, channel: Channel[Any]) -> None:
        self._unit = unit
        self._id = unit.encode()
        self._channel = channel
        self._slab = LentSlab(unit)
        self._is_borrowing = self._is_subscribed = False
        self._cache: OrderedDict[str, memoryview] = OrderedDict()
        self._cached_bytes = 0
        channel.on_payload = self._receive

    def put_now(self, buffers: Sequence[memoryview], overcommit: bool) -> str | None:
        """Name a small blob, and queue its bytes before the next message. None without a slab."""
        size, slab = sum(map(len, buffers)), self._slab
        if size > LARGE:
            return None
        prefix = PREFIX.pack(Kind.STORE, self._id, slab.stamp, 0, 0)
        if name := slab.reserve(size):
            self._channel.add_payload([prefix, *buffers])
        # The next slab comes with the answer to this blob's commit, so that no put waits for it.
        if not self._is_borrowing and (not name or slab.room < max(size, slab.size // 8)):
            self._slab, self._is_borrowing = LentSlab(self._unit), True
            self._channel.add_payload([PREFIX.pack(Kind.BORROW, self._id, size, overcommit, 0)])
        return name

    def subscribe(self) -> None:
        """Ask to be sent the blobs of small steps from now on."""
        if not self._is_subscribed:
            self._is_subscribed = True
            self._channel.add_payload([PREFIX.pack(Kind.SUBSCRIBE, self._id, 0, 0, 0)])
            self._channel.flush()

    def holds(self, blob: str) -> bool:
        return blob in self._cache

    def get_now(self, targets: Sequence[tuple[memoryview, Sequence[Span]]]) -> bool:
        """Fill each target with its spans, end to end, and say whether all of them were here."""
        cache = self._cache
        for target, spans in targets:
            at = 0
            for blob, offset, size in spans:
                if (data := cache.get(blob)) is None or offset + size > len(data):
                    return False
                target[at : (at := at + size)] = data[offset : offset + size]
        return True

    def _receive(self, payload: memoryview) -> None:
        kind, unit, start, size, stamp = _prefix_of(payload)
        if unit != self._id:  # it is that of another run of the controller
            return
        if kind == Kind.LEND:
            self._slab, self._is_borrowing = LentSlab(self._unit, start, size, stamp), False
        elif kind == Kind.PUSH:
            self._keep(wire.decode(_BLOBS, payload[PREFIX.size :]))
        else:
            raise DecodeError(f"a payload is of the unknown kind {kind}")

    def _keep(self, blobs: dict[str, bytes]) -> None:
        cache = self._cache
        for name, data in blobs.items():
            if name not in cache:
                cache[name] = memoryview(data)
                self._cached_bytes += len(data) + _BLOB_OVERHEAD
            cache.move_to_end(name)
        while self._cached_bytes > _CACHED_BYTES:
            self._cached_bytes -= len(cache.popitem(last=False)[1]) + _BLOB_OVERHEAD


class InBandServer:
    """The unit's end, for one session. It lasts as long as the session's channel."""

    def __init__(self, unit: UnitState, writer: str, channel: Channel[Any], limits: Limits) -> None:
        self._unit = unit
        self._id = unit.id.encode()
        self._writer = writer
        self._channel = channel
        # Pushed blobs must not be why the session's lookups are refused.
        self._max_backlog = min(_PUSHED_BACKLOG, limits.max_backlog // 4)
        self._slab = LentSlab(unit.id)
        self._last_answer = -1  # its number on the channel
        self._last_pushed: set[str] = set()
        channel.on_payload, channel.on_finish = self._receive, self._release_slab

    def _receive(self, payload: memoryview) -> None:
        kind, unit, first, second, _ = _prefix_of(payload)
        if unit != self._id:  # it is that of the controller's last run
            return
        if kind == Kind.STORE:
            self._store(first, payload[PREFIX.size :])
        elif kind == Kind.BORROW:
            self._lend(first, overcommit=bool(second))
        elif kind == Kind.SUBSCRIBE:
            self._channel.on_send = self._push_for
        else:
            raise DecodeError(f"a payload is of the unknown kind {kind}")

    def _store(self, stamp: int, data: memoryview) -> None:
        slab, size = self._slab, len(data)
        if stamp != slab.stamp or size > LARGE or not slab.append(self._unit.arena, [data], size):
            raise DecodeError("a blob is not the next one of its writer's slab")

    def _lend(self, size: int, *, overcommit: bool) -> None:
        if size > LARGE or self._last_answer >= self._channel.confirmed:
            raise DecodeError("a slab is asked for a large blob, or before the last one has come")
        self._release_slab()
        with suppress(Full):
            lent = self._unit.allocate_slab(size, self._writer, overcommit=overcommit)
            self._slab = LentSlab(self._unit.id, *lent)
        answer = PREFIX.pack(
            Kind.LEND, self._id, self._slab.start, self._slab.size, self._slab.stamp
        )
        self._last_answer = self._channel.add_payload([answer])

    def _release_slab(self) -> None:
        if self._slab.size:
            self._unit.release_slab(self._slab.start)
            self._slab = LentSlab(self._unit.id)

    def _push_for(self, messages: Sequence[wire.Message]) -> None:
        for message in messages:
            if isinstance(message, (wire.Offer, wire.Located)):
                self._push(message.layout)

    def _push(self, layout: wire.Layout) -> None:
        """Send a layout's blobs if they are small and all here, but for those of the last one."""
        blobs: dict[str, memoryview] = {}
        room = min(_PUSHED_BYTES, self._max_backlog - self._channel.backlog)
        for name in layout.blobs.values():
            room -= _BLOB_OVERHEAD
            if name not in self._last_pushed:
                try:
                    blobs[name] = self._unit.payload(BlobAddress.parse(name))
                except DataLost:
                    return
                room -= len(blobs[name])
            if room < 0:
                return
        self._last_pushed = set(layout.blobs.values())
        if blobs:
            prefix = PREFIX.pack(Kind.PUSH, self._id, 0, 0, 0)
            self._channel.add_payload([prefix, msgpack.encode(blobs)])


def _prefix_of(payload: memoryview) -> tuple[int, bytes, int, int, int]:
    if len(payload) < PREFIX.size:
        raise DecodeError("a payload is too short")
    return PREFIX.unpack_from(payload)

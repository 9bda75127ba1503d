"""Makes a reader's zero-copy views: locks the blobs, has the unit pin them, and maps them."""

import logging
import mmap
import os
from collections.abc import Awaitable, Callable
from typing import TypeAlias
from weakref import WeakKeyDictionary

from tqasync.backends.memory._arena import Arena, BlobAddress
from tqasync.backends.memory._copier import Copier
from tqasync.backends.memory._unit import lock_blob
from tqasync.backends.memory._views import View, ViewPlan, Wanted, warming
from tqasync.errors import Error

logger = logging.getLogger("tqasync.backends.memory.viewer")

RequestPins: TypeAlias = Callable[[set[BlobAddress]], Awaitable[set[BlobAddress]]]
"""Asks the unit to pin blobs, and returns those that it keeps for as long as they are locked."""

# Each mapped span takes two of a process's 65,530 mappings, without which even `malloc` fails.
_MOST_TILES = 4096


class ViewMapper:
    """Makes views of one unit's blobs.

    Where it cannot, it logs why, once, and leaves the bytes to be copied.
    """

    def __init__(self, unit: str, arena: Arena, descriptor: int, copier: Copier) -> None:
        self._unit = unit
        self._arena = arena
        self._descriptor = descriptor
        self._copier = copier
        self._span_counts: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()
        self._warned = False

    async def view(self, wanted: Wanted, request_pins: RequestPins) -> list[View | None]:
        """A view, or None, for each that is wanted."""
        plans = [ViewPlan.build(self._unit, spans, alignment) for spans, alignment in wanted]
        mapped = [address for plan in plans if plan for address in plan.mapped.values()]
        if mapped and len(mapped) + sum(self._span_counts.values()) > _MOST_TILES:
            self._warn(f"this client would have views of over {_MOST_TILES} ranges: keep fewer")
        elif mapped:
            try:
                return await self._pin_and_map(plans, set(mapped), request_pins)
            except Error:  # the unit or a blob has gone, which the copy will report
                pass
            except OSError as error:
                self._warn(f"shared memory cannot be mapped ({error})")
        return [None] * len(wanted)

    async def _pin_and_map(
        self, plans: list[ViewPlan | None], addresses: set[BlobAddress], request_pins: RequestPins
    ) -> list[View | None]:
        # A `dup` would share its locks with every other descriptor of the arena.
        lock_fd = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY)
        try:
            for address in addresses:
                lock_blob(lock_fd, address.offset)
            pinned = await request_pins(addresses)
            if any(map(self._arena.holds, addresses - pinned)):
                self._warn(
                    "views hold as much of the storage unit's memory as its capacity: "
                    "keep fewer batches, clone what must last, or raise `capacity`"
                )
            views: list[View | None] = [None] * len(plans)
            regions = []
            for index, plan in enumerate(plans):
                if plan and pinned.issuperset(plan.mapped.values()):
                    views[index], region = plan.map(self._arena, lock_fd)
                    self._span_counts[region] = len(plan.mapped)
                    regions.append(region)
        finally:
            os.close(lock_fd)
        self._copier.start(warming(regions))
        return views

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("batches are copied in spite of copy=False, since %s", reason)

    def close(self) -> None:
        os.close(self._descriptor)

"""Zero-copy views: pins blobs, and maps their spans side by side so that they read as one buffer.

A view is private memory with the whole pages of its long spans mapped over it, copy-on-write. What
lies between those is copied in. A view thus shows no neighbour's byte, and a write stays its own.
"""

import logging
import mmap
import os
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Self, TypeAlias
from weakref import WeakKeyDictionary

from tqasync.backends.memory._arena import HEADER, LARGE, Arena, BlobAddress, slice_of
from tqasync.backends.memory._copier import Copier
from tqasync.backends.memory._pages import PAGE, map_over, populate
from tqasync.backends.memory._pins import lock_blob
from tqasync.errors import Error
from tqasync.protocols import Read, Span, View, unit_of

logger = logging.getLogger("tqasync.backends.memory.viewer")

RequestPins: TypeAlias = Callable[[set[BlobAddress]], Awaitable[set[BlobAddress]]]
"""Asks the unit to pin blobs, and returns those that it keeps for as long as they are locked."""

# Each mapped span takes two of a process's 65,530 mappings, without which even `malloc` fails.
_MAX_MAPPED_SPANS = 4096

ViewSpecs: TypeAlias = Sequence[tuple[Sequence[Span], int]]
"""For each view, its spans and the alignment that its first byte needs."""


class ViewPlan(NamedTuple):
    """Which spans of one view to map. They must all agree on where pages begin."""

    spans: Sequence[Span]
    nbytes: int
    phase: int  # the view's first byte lies this far into a page
    mapped: dict[int, BlobAddress]  # the spans to map, by their index

    @classmethod
    def build(cls, unit: str, spans: Sequence[Span], alignment: int) -> Self | None:
        """Plan a view. None unless half of its bytes can be mapped.

        Fresh pages make the rest slow to copy.
        """
        mapped: dict[int, dict[int, BlobAddress]] = {}
        weights: Counter[int] = Counter()
        at = 0
        for index, (blob, offset, size) in enumerate(spans):
            if size > LARGE and unit_of(blob) == unit:
                address = BlobAddress.parse(blob)
                phase = (address.offset + HEADER + offset - at) % PAGE
                if not phase % alignment:
                    mapped.setdefault(phase, {})[index] = address
                    weights[phase] += size
            at += size
        for phase, weight in weights.most_common(1):
            if 2 * weight >= at:
                return cls(spans, at, phase, mapped[phase])
        return None

    def map(self, arena: Arena, descriptor: int) -> tuple[View, mmap.mmap]:
        """Make the view, and the region that holds it. Collecting the region unmaps the spans."""
        region = mmap.mmap(-1, self.phase + self.nbytes, mmap.MAP_PRIVATE)
        memory, reads, at = memoryview(region), [], self.phase
        for index, (blob, offset, size) in enumerate(self.spans):
            head = tail = size
            if address := self.mapped.get(index):
                slice_of(arena.payload(address), blob, offset, size)
                head, tail = -at % PAGE, size - (at + size) % PAGE
                source = address.offset + HEADER + offset + head
                map_over(memory[at + head : at + tail], descriptor, source, mmap.MAP_PRIVATE)
            for start, stop in (0, head), (tail, size):
                if start < stop:
                    reads.append(Read(blob, offset + start, memory[at + start : at + stop]))
            at += size
        return View(memory[self.phase :], reads), region


def prefault_job(regions: Sequence[mmap.mmap]) -> Callable[[], None]:
    """A job for a spare thread, which prefaults the regions ahead of the consumer."""
    references = list(map(weakref.ref, regions))

    def prefault() -> None:
        for reference in references:
            if (region := reference()) is not None:
                populate(memoryview(region))

    return prefault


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

    async def view(self, wanted: ViewSpecs, request_pins: RequestPins) -> list[View | None]:
        """A view, or None, for each that is wanted."""
        plans = [ViewPlan.build(self._unit, spans, alignment) for spans, alignment in wanted]
        mapped = [address for plan in plans if plan for address in plan.mapped.values()]
        if mapped and len(mapped) + sum(self._span_counts.values()) > _MAX_MAPPED_SPANS:
            self._warn(
                f"this client would have views of over {_MAX_MAPPED_SPANS} ranges: keep fewer"
            )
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
        self._copier.start(prefault_job(regions))
        return views

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("batches are copied in spite of copy=False, since %s", reason)

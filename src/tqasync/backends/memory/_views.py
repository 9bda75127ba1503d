"""Maps spans of an arena side by side, so that they read as one buffer without being copied.

A view is private memory with the whole pages of its long spans mapped over it, copy-on-write. What
lies between those is copied in. A view thus shows no neighbour's byte, and a write stays its own.
"""

import mmap
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

from tqasync._wire import unit_of
from tqasync.backends.memory._arena import HEADER, LARGE, Arena, BlobAddress, part_of
from tqasync.backends.memory._pages import PAGE, map_over, populate
from tqasync.protocols import Read, Span

Wanted: TypeAlias = Sequence[tuple[Sequence[Span], int]]
"""For each view, its spans and the alignment that its first byte needs."""


class View(NamedTuple):
    """Spans end to end in `memory`, once `reads` have filled in what is not mapped."""

    memory: memoryview
    reads: list[Read]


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
                part_of(arena.payload(address), blob, offset, size)
                head, tail = -at % PAGE, size - (at + size) % PAGE
                source = address.offset + HEADER + offset + head
                map_over(memory[at + head : at + tail], descriptor, source, mmap.MAP_PRIVATE)
            for start, stop in (0, head), (tail, size):
                if start < stop:
                    reads.append(Read(blob, offset + start, memory[at + start : at + stop]))
            at += size
        return View(memory[self.phase :], reads), region


def warming(regions: Sequence[mmap.mmap]) -> Callable[[], None]:
    """A job for a spare thread, which prefaults the regions ahead of the consumer."""
    references = list(map(weakref.ref, regions))

    def prefault() -> None:
        for reference in references:
            if (region := reference()) is not None:
                populate(memoryview(region))

    return prefault

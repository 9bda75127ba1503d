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
    """The plan of one view. Spans fit together only if they agree on where pages begin."""

    spans: Sequence[Span]
    nbytes: int
    phase: int  # the view's first byte lies this far into a page
    tiles: dict[int, BlobAddress]  # the spans to map, by their index

    @classmethod
    def of(cls, unit: str, spans: Sequence[Span], alignment: int) -> Self | None:
        """None unless half of the bytes can be mapped: fresh pages make the rest slow to copy."""
        tiles: dict[int, dict[int, BlobAddress]] = {}
        weights: Counter[int] = Counter()
        at = 0
        for index, (blob, offset, size) in enumerate(spans):
            if size > LARGE and unit_of(blob) == unit:
                place = BlobAddress.of(blob)
                phase = (place.offset + HEADER + offset - at) % PAGE
                if not phase % alignment:
                    tiles.setdefault(phase, {})[index] = place
                    weights[phase] += size
            at += size
        for phase, weight in weights.most_common(1):
            if 2 * weight >= at:
                return cls(spans, at, phase, tiles[phase])
        return None

    def lay(self, arena: Arena, descriptor: int) -> tuple[View, mmap.mmap]:
        """The view, and the region that holds it. Its tiles go when that is collected."""
        region = mmap.mmap(-1, self.phase + self.nbytes, mmap.MAP_PRIVATE)
        memory, reads, at = memoryview(region), [], self.phase
        for index, (blob, offset, size) in enumerate(self.spans):
            head = tail = size
            if place := self.tiles.get(index):
                part_of(arena.payload(place), blob, offset, size)
                head, tail = -at % PAGE, size - (at + size) % PAGE
                source = place.offset + HEADER + offset + head
                map_over(memory[at + head : at + tail], descriptor, source, mmap.MAP_PRIVATE)
            for start, stop in (0, head), (tail, size):
                if start < stop:
                    reads.append(Read(blob, offset + start, memory[at + start : at + stop]))
            at += size
        return View(memory[self.phase :], reads), region


def warming(regions: Sequence[mmap.mmap]) -> Callable[[], None]:
    """Work for a spare thread, which keeps ahead of the consumer's page faults."""
    references = list(map(weakref.ref, regions))

    def warm() -> None:
        for reference in references:
            if (region := reference()) is not None:
                populate(memoryview(region))

    return warm

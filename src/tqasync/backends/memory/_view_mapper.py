"""A reader's side of views: it pins blobs, asks the unit's leave, and maps them."""

import logging
import mmap
import os
from collections.abc import Awaitable, Callable
from typing import TypeAlias
from weakref import WeakKeyDictionary

from tqasync.backends.memory._arena import Arena, BlobAddress
from tqasync.backends.memory._copier import Copier
from tqasync.backends.memory._pins import lock
from tqasync.backends.memory._views import View, ViewPlan, Wanted, warming
from tqasync.errors import Error

logger = logging.getLogger("tqasync.backends.memory.viewer")

Ask: TypeAlias = Callable[[set[BlobAddress]], Awaitable[set[BlobAddress]]]
"""Gives those of these blobs that the unit will keep for as long as they are locked."""

# Each tile takes two of a process's 65,530 mappings, without which even `malloc` fails.
_MOST_TILES = 4096


class ViewMapper:
    """Where it cannot make a view it says why, once, and leaves the bytes to be copied."""

    def __init__(self, unit: str, arena: Arena, descriptor: int, copier: Copier) -> None:
        self._unit = unit
        self._arena = arena
        self._descriptor = descriptor
        self._copier = copier
        self._tiles: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()
        self._warned = False

    async def view(self, wanted: Wanted, ask: Ask) -> list[View | None]:
        """A view, or None, for each that is wanted."""
        mosaics = [ViewPlan.of(self._unit, spans, alignment) for spans, alignment in wanted]
        tiles = [place for it in mosaics if it for place in it.tiles.values()]
        if tiles and len(tiles) + sum(self._tiles.values()) > _MOST_TILES:
            self._warn(f"this client would have views of over {_MOST_TILES} ranges: keep fewer")
        elif tiles:
            try:
                return await self._lay(mosaics, set(tiles), ask)
            except Error:  # the unit or a blob has gone, which the copy will report
                pass
            except OSError as error:
                self._warn(f"shared memory cannot be mapped ({error})")
        return [None] * len(wanted)

    async def _lay(
        self, mosaics: list[ViewPlan | None], places: set[BlobAddress], ask: Ask
    ) -> list[View | None]:
        # A `dup` would share its locks with every other descriptor of the arena.
        pinning = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY)
        try:
            for place in places:
                lock(pinning, place.offset)
            granted = await ask(places)
            if any(map(self._arena.holds, places - granted)):
                self._warn(
                    "views hold as much of the storage unit's memory as its capacity: "
                    "keep fewer batches, clone what must last, or raise `capacity`"
                )
            views: list[View | None] = [None] * len(mosaics)
            regions = []
            for index, mosaic in enumerate(mosaics):
                if mosaic and granted.issuperset(mosaic.tiles.values()):
                    views[index], region = mosaic.lay(self._arena, pinning)
                    self._tiles[region] = len(mosaic.tiles)
                    regions.append(region)
        finally:
            os.close(pinning)
        self._copier.start(warming(regions))
        return views

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("batches are copied in spite of copy=False, since %s", reason)

    def close(self) -> None:
        os.close(self._descriptor)

"""A checkpoint that a client is taking: what is left to tell it, and the blobs kept for it."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tqasync import _wire as wire
from tqasync._controller.persistence.copies import BlobsCopy
from tqasync._controller.sessions import Session
from tqasync._controller.state.ledger import Ledger

_PIECES, _BYTES = 32, 256 << 10  # of the state in one answer


class CheckpointExport:
    def __init__(
        self, ledger: Ledger, session: Session, state: Iterator[bytes], blobs: BlobsCopy
    ) -> None:
        self.session = session
        self._ledger = ledger
        self._partitions = list(ledger.partitions.values())
        self._saved = [it for it in self._partitions if it.name not in ledger.feeding.passes]
        self._kept = ledger.blobs.live()
        self._listed: list[int] = []
        self._thawed = 0
        self._pages = self._turn_pages(state, blobs)
        ledger.blobs.retain(self._kept.nonzero()[0])
        for partition in self._partitions:
            partition.readers += 1

    def next_page(self) -> wire.CheckpointPage | None:
        return next(self._pages, None)

    def thaw(self, blobs: int) -> None:
        if blobs > self._thawed:
            numbers = np.array(self._listed[self._thawed : blobs], np.int64)
            self._thawed += len(numbers)
            self._release(numbers)

    def end(self) -> None:
        self._release(self._kept.nonzero()[0])
        for partition in self._partitions:
            partition.readers -= 1

    def _release(self, numbers: NDArray[np.intp]) -> None:
        self._kept[numbers] = False
        self._ledger.blobs.release(numbers)

    def _turn_pages(
        self, state: Iterator[bytes], blobs: BlobsCopy
    ) -> Iterator[wire.CheckpointPage]:
        while pieces := _some(state):
            yield wire.CheckpointPage(state=b"".join(pieces))
        for partition in self._saved:
            self._listed += blobs.numbers.pop(partition.usage, ())
        for unsaved in blobs.numbers.values() if self._saved else [self._kept.nonzero()[0]]:
            self._release(np.array(unsaved, np.intp))
        for entries in blobs.parts(self._listed):
            yield wire.CheckpointPage(
                blobs=[it.name for it in entries], sizes=[it.extent for it in entries]
            )


def _some(pieces: Iterator[bytes]) -> list[bytes]:
    some, size = [], 0
    for piece in pieces:
        some.append(piece)
        size += len(piece)
        if len(some) == _PIECES or size >= _BYTES:
            break
    return some

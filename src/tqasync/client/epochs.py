"""A loader's position across its iterations."""

from collections.abc import Callable

from tqasync.client.bookmark import Bookmark
from tqasync.wire import Mark


class Epochs:
    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch = set_epoch
        self._epoch = 0
        self._bookmark = Bookmark(0)
        self._driven = False

    def set_epoch(self, epoch: int) -> None:
        """As the loader's, for a trainer that counts the epochs.

        Lightning, resuming after an epoch's last batch, takes the first iteration for the next
        epoch. So from now on the end of an epoch is saved as the start of the next.
        """
        self._driven = True
        self._set_epoch(epoch)

    def position(self, epoch: int) -> tuple[int, Mark]:
        """Where to go on, given the epoch that is set."""
        if epoch != self._epoch and not self._is_past(epoch):
            return epoch, Mark()
        if self._driven and self._bookmark.ended:
            return self._epoch + 1, Mark()
        return self._epoch, self._bookmark.mark

    def resume(self, epoch: int, bookmark: Bookmark) -> None:
        self._set_epoch(epoch)
        self._epoch, self._bookmark = epoch, bookmark

    def begin(self, epoch: int, lag: int) -> Bookmark | None:
        """What follows the next iteration; None if a loaded state has left this epoch behind."""
        if self._is_past(epoch):
            return None
        last = self._bookmark if epoch == self._epoch else Bookmark(lag)
        self._epoch, self._bookmark = epoch, Bookmark(lag, last.mark, loaded=last.loaded)
        return self._bookmark

    def _is_past(self, epoch: int) -> bool:
        return self._bookmark.loaded and epoch < self._epoch

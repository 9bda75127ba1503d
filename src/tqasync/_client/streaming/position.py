"""Follows a stream, and knows which steps a state that is saved now would count."""

from collections import deque

from tqasync._wire import Watermark


class PositionTracker:
    """Counts a step once its last micro-batch has been yielded, and `lag` batches more.

    A wrapper that reads ahead has not passed those on. Meeting the end stands for one of them.
    """

    def __init__(self, lag: int, start: Watermark | None = None, *, loaded: bool = False) -> None:
        self.start = start or Watermark()
        self.loaded = loaded
        """Whether `start` comes from a state, and no stream has gone on from it yet."""

        self.ended = False
        self._lag = lag
        self._yields = 0
        self._steps: deque[tuple[int, Watermark]] = deque(maxlen=lag + 1)

    @property
    def mark(self) -> Watermark:
        counted = self._yields + self.ended - self._lag
        return next((it for at, it in reversed(self._steps.copy()) if at <= counted), self.start)

    def note(self, mark: Watermark | None) -> None:
        """A batch was yielded; with a mark, the last of its step."""
        self._yields += 1
        if mark:
            self._steps.append((self._yields, mark))

    def catch_up(self) -> None:
        """Nothing that was yielded is still waiting to be used."""
        self._lag = 0

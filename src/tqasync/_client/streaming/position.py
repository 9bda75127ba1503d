"""Follows a stream, and knows which steps a state that is saved now would count."""

from collections import deque

from tqasync._wire import Watermark


class PositionTracker:
    """Tracks the position that a stream's `state_dict` would save now.

    A step counts once its last micro-batch has been yielded, and `lag` batches more: a wrapper that
    reads ahead has not passed those on. Reaching the end stands for one of them.
    """

    def __init__(self, lag: int, start: Watermark | None = None, *, loaded: bool = False) -> None:
        self.start = start or Watermark()
        self.loaded = loaded
        """Whether `start` comes from a state, and no stream has resumed from it yet."""

        self.ended = False
        self._lag = lag
        self._yields = 0
        self._steps: deque[tuple[int, Watermark]] = deque(maxlen=lag + 1)

    @property
    def mark(self) -> Watermark:
        counted = self._yields + self.ended - self._lag
        marks = (mark for yields, mark in reversed(self._steps.copy()) if yields <= counted)
        return next(marks, self.start)

    def record_yield(self, mark: Watermark | None) -> None:
        """Count a yielded batch. The last batch of a step comes with the step's `mark`."""
        self._yields += 1
        if mark:
            self._steps.append((self._yields, mark))

    def clear_lag(self) -> None:
        """Count every yielded batch, since none is still waiting to be used."""
        self._lag = 0

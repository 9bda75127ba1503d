"""Times a consumer's loop, to tell whether a round trip for each step would slow it down."""

from time import perf_counter

from tqasync._wire import MAX_AHEAD

_QUICK = 0.005  # seconds that a quick step takes on average
_PAUSE = 0.010  # seconds, after which any one step is followed by a round trip
_MOMENT = 0.050  # seconds of work that a quick consumer is offered ahead
_WEIGHT = 0.25  # of the latest step


class Pace:
    """The time that a consumer's loop spends on its steps, apart from waiting for them."""

    def __init__(self, *, lockstep: bool) -> None:
        # Competitors that start together have joined by a lone one's eighth step.
        self._warm_up = 2 if lockstep else 8
        self._yielded_at: float | None = None
        self._mean = self._seconds = 0.0
        self.ahead = 0
        """How many steps it takes in a moment, or 0 unless they are quick."""

    def start(self) -> None:
        """Note that the loop is given a batch."""
        self._yielded_at = perf_counter()

    def stop(self, *, ends_step: bool) -> None:
        """Note that the loop asks for a batch."""
        if self._yielded_at is None:  # it asks again, perhaps long after a `Timeout`
            self.ahead = 0
            return
        self._seconds += perf_counter() - self._yielded_at
        self._yielded_at = None
        if not ends_step:
            return
        seconds, self._seconds = self._seconds, 0.0
        self._mean += _WEIGHT * (min(seconds, _MOMENT) - self._mean)
        self._warm_up -= 1
        if self._warm_up > 0 or seconds > _PAUSE or self._mean > _QUICK:
            self.ahead = 0
        elif self._mean * MAX_AHEAD < _MOMENT:
            self.ahead = MAX_AHEAD
        else:
            self.ahead = int(_MOMENT / self._mean)

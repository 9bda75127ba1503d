"""Backoff delays for retries."""

from collections.abc import Iterator


def exponential_backoff(first: float = 0.02, longest: float = 0.5) -> Iterator[float]:
    """Endless delays in seconds, which double from `first` up to `longest`."""
    delay = first
    while True:
        yield delay
        delay = min(2 * delay, longest)

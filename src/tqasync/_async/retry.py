"""How long to wait before trying again, where nothing announces that it is time."""

from collections.abc import Iterator


def exponential_backoff(first: float = 0.02, longest: float = 0.5) -> Iterator[float]:
    """Seconds that double, up to `longest`, without end."""
    pause = first
    while True:
        yield pause
        pause = min(2 * pause, longest)

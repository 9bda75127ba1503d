"""How a consumer's recent steps divide into working and waiting."""

from dataclasses import dataclass

_WEIGHT = 0.25  # of the latest step


@dataclass(slots=True)
class StepTimer:
    working: float = 0.0
    """Seconds from beginning a step to asking for the next."""

    waiting: float = 0.0
    began: float | None = None

    def note(self, asked: float, now: float) -> None:
        """A step begins now."""
        if self.began is not None:
            weight = _WEIGHT if self.working else 1.0
            self.working += weight * (asked - self.began - self.working)
            self.waiting += weight * (now - asked - self.waiting)
        self.began = now

"""Times a consumer's steps, for the monitor."""

from dataclasses import dataclass, field

_WEIGHT = 0.25  # of the latest step
_BRIEF = 1.0  # seconds, short of which a step is no pause worth remembering


@dataclass(slots=True)
class LongestPause:
    """The longest recent pause. It is remembered for ten times its length, or while it recurs."""

    _seconds: float = 0.0
    _expires: float = 0.0

    def at(self, time: float) -> float:
        return self._seconds if time < self._expires else 0.0

    def note(self, seconds: float, now: float) -> None:
        """Count a pause that ends now."""
        if 2 * seconds >= self.at(now - seconds):
            self._seconds, self._expires = seconds, now + 10 * seconds


@dataclass(slots=True)
class StepTimer:
    """Moving averages of the time that a consumer works on a step, and waits for one."""

    working: float = 0.0
    """Seconds from beginning a step to asking for the next."""

    waiting: float = 0.0
    steps: int = 0  # that the averages cover
    began: float | None = None
    answered: float | None = None
    """When its last request for a step ended, with one or without."""

    longest_work: LongestPause = field(default_factory=LongestPause)
    longest_wait: LongestPause = field(default_factory=LongestPause)

    def note(self, asked: float, now: float) -> None:
        """Count a step that was requested at `asked`, and begins now."""
        if self.began is not None:
            weight = _WEIGHT if self.working else 1.0
            self.working += weight * (asked - self.began - self.working)
            self.waiting += weight * (now - asked - self.waiting)
            self.steps += 1
            if now - self.began > _BRIEF:
                self.longest_work.note(asked - self.began, now)
                self.longest_wait.note(now - asked, now)
        self.began = now

    def note_reported(self, count: int, now: float) -> None:
        """Count steps that were begun by consent since the last, with no wait."""
        if self.began is not None:
            weight = 1 - (1 - _WEIGHT) ** count if self.working else 1.0
            self.working += weight * ((now - self.began) / count - self.working)
            self.waiting -= weight * self.waiting
            self.steps += count
            if now - self.began > _BRIEF:
                self.longest_work.note(now - self.began, now)
        self.began = self.answered = now

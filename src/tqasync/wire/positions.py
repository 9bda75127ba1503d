"""How far a task has come."""

from typing import Self

from tqasync.wire.parts import Part


class Mark(Part, frozen=True):
    """Sums up some steps, in a way that depends on neither row ids nor the number of ranks."""

    steps: int = 0
    rows: int = 0

    digest: int = 0
    """Tells these rows from others."""

    cursor: float = -1.0
    """Where the sampler has an `Order`: the highest key of these rows."""

    reach: int = 0
    """And the place before which they were chosen."""

    recipe: int = 0
    """Where a feed gave the rows: tells it from feeds that give others."""

    batch: int = 0
    base: int = 0
    """A batch of that feed, and the place of its first row. No earlier row is still to come."""

    def __add__(self, other: Self) -> "Mark":
        return Mark(
            self.steps + other.steps,
            self.rows + other.rows,
            (self.digest + other.digest) % 2**53,  # which JSON keeps exactly
            max(self.cursor, other.cursor),
            max(self.reach, other.reach),
            max(self.recipe, other.recipe),
            max(self.batch, other.batch),
            max(self.base, other.base),
        )

    def matches(self, other: Self) -> bool:
        """Whether both stand for the same places, which no two different feeds have filled."""
        places = (self.steps, self.rows, self.digest) == (other.steps, other.rows, other.digest)
        return places and len({self.recipe, other.recipe} - {0}) < 2

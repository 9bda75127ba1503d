"""How far a task has come."""

from typing import Self

from msgspec import field

from tqasync._wire.parts import WireStruct


class Watermark(WireStruct, frozen=True):
    """A saved position: a summary of some steps, independent of row ids and of the rank count.

    A feed's saved state holds each attribute under its `name`.
    """

    steps: int = field(name="steps", default=0)
    rows: int = field(name="rows", default=0)

    digest: int = field(name="digest", default=0)
    """A hash that tells these rows from others."""

    cursor: float = field(name="cursor", default=-1.0)
    """Where the sampler has an `Order`: the highest key of these rows."""

    reach: int = field(name="reach", default=0)
    """Where the sampler has an `Order`: the place before which these rows were chosen."""

    recipe: int = field(name="recipe", default=0)
    """Where a feed gave the rows: a fingerprint that tells it from feeds of other rows."""

    batch: int = field(name="batch", default=0)
    base: int = field(name="base", default=0)
    """A batch of that feed, and the place of its first row. No earlier row is still to come."""

    def __add__(self, other: Self) -> "Watermark":
        return Watermark(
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

"""Describes which rows a feed puts in which places. Saved states hold these structs as JSON."""

from typing import Annotated

from msgspec import Meta, Struct, field


class SourceFingerprint(Struct, frozen=True, omit_defaults=True):
    """What is known of a source, by the name that an error gives it. Equal data has equal values.

    Whatever could not be found out is left out, and is not compared.
    """

    exact: dict[str, str] = field(name="exact", default_factory=dict)
    """Values that must be equal. One that starts with `#` is a hash."""

    sampled: dict[str, str] = field(name="sampled", default_factory=dict)
    """For columns that a dataset makes on demand: a hash of each of a few rows, between spaces."""


class LegacyOrder(Struct, frozen=True, omit_defaults=True):
    """The order that the first release gave a source, where today's may be another."""

    rows: int | None = field(name="rows")
    leaks: bool = field(name="leaks", default=False)
    """Whether the source then shares rows with another part of its split."""

    batches: int = field(name="batches", default=0)
    """An epoch has this order if it begins before the batch of this number."""


class Reweight(Struct, frozen=True):
    """A change of a blend's weights. It cancels earlier changes from the same batch on."""

    batch: int = field(name="batch")
    weights: tuple[float, ...] = field(name="weights")
    place: int = field(name="place")
    """The rows before this place were put, or counted by a loaded state, before the change."""


class ReferenceBatch(Struct, frozen=True):
    """A batch of a shard's finished pass, which a resume makes again to check the transform."""

    epoch: Annotated[int, Meta(ge=0)] = field(name="epoch")
    number: Annotated[int, Meta(ge=0)] = field(name="number")
    checksum: int = field(name="checksum")


class Recipe(Struct, frozen=True, omit_defaults=True):
    """All that decides which rows of its source each batch of an ordered feed has."""

    arguments: dict[str, int | bool | None] = field(name="arguments")
    """`FeedParams.order` without `epochs`, since more epochs only add batches at the end."""

    source: SourceFingerprint = field(name="source", default_factory=SourceFingerprint)
    legacy: LegacyOrder | None = field(name="legacy", default=None)
    reweights: tuple[Reweight, ...] | None = field(name="reweights", default=None)
    """In the order in which they were made. None if the feed cannot be reweighted."""

    reference: ReferenceBatch | None = field(name="reference", default=None)
    """Only in a shard's state from the start of an epoch, which has no batch of its own."""

    @property
    def order(self) -> dict[str, int | bool | None]:
        """The arguments, with the length that the source has in the feed's first epoch."""
        return self.arguments | {"rows": self.legacy.rows} if self.legacy else self.arguments

    @property
    def batch_size(self) -> int:
        return max(self.arguments.get("batch_size") or 1, 1)

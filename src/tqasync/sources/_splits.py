"""`split`, which cuts a source into parts for training, validation and testing."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tqasync.errors import ConfigError
from tqasync.sources._base import IndexedSource, Slice
from tqasync.sources._resolve import as_indexed
from tqasync.sources._shares import overlap, parse_shares


class Split(NamedTuple):
    """The parts that `split` returns. One whose share is zero is None."""

    # `Any` in place of None, which only the caller's own zero gives, so that none need test for it.
    train: IndexedSource | Any
    valid: IndexedSource | Any
    test: IndexedSource | Any


def split(source: Any, shares: str | Iterable[float]) -> Split:
    """Cut a source into consecutive parts for training, validation and testing.

    The parts share no row. So a blend that repeats rows is split source by source: each part is a
    blend of that share of every source, and has that share of the blend's `size`.

    Args:
        source: Anything that can be counted and indexed: a list, a map-style dataset, files, or
            another indexed source.
        shares: Up to three proportions, as a list or as a string such as "98,1,1".

    Returns:
        The named tuple `(train, valid, test)`. A part whose share is zero or left out is None.

    Raises:
        ConfigError: The source is empty or cannot be indexed; the shares are over three, all zero,
            or not all finite numbers from zero up; or a share above zero comes out with no row;
            or a blend's sources overlap so that its parts would share rows.
        SchemaError: The source's files are malformed. They are indexed now, to count their rows.
    """
    parsed = parse_shares(shares)
    whole = as_indexed(source, "a split")
    if not len(whole):
        raise ConfigError(f"{whole!r} is empty, so it cannot be split")
    by_source, parts = whole.repeats_rows(), []
    for share in parsed:
        part = share and (whole.part(share) if by_source else Slice.of(whole, share))
        if share and part is not None and not len(part):
            rows = "too few distinct" if by_source else f"only {len(whole)}"
            raise ConfigError(
                f"the {share.name} share of {shares!r} comes out empty, as {whole!r} has {rows} "
                "rows: make it larger, or 0"
            )
        parts.append(part)
    if by_source and overlap(part.extents(0, len(part)) for part in parts if part):
        raise ConfigError(
            f"the parts of {whole!r} would share rows, as its sources overlap: split each source "
            "first, and blend the parts"
        )
    return Split(*parts)

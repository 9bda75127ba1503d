"""A split's shares, the checks of such proportions, and the test for rows in common."""

import math
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tqasync import _checks as checks
from tqasync.errors import ConfigError

PART_NAMES = ("train", "valid", "test")


class Share(NamedTuple):
    """One part of a split, from the fraction `start` of a source to the fraction `stop`."""

    name: str
    start: float
    stop: float

    def of(self, count: int) -> range:
        """This share of `count` rows."""
        return range(round(self.start * count), round(self.stop * count))


def parse_shares(shares: str | Iterable[float]) -> list[Share | None]:
    """The shares of train, valid and test. One that is zero or left out is None."""
    given = re.split(r"\s*[,/]\s*|\s+", shares.strip()) if isinstance(shares, str) else shares
    fractions = normalise("a split's shares", given).tolist()
    if len(fractions) > len(PART_NAMES):
        raise ConfigError(f"a split has three shares at most (train, valid, test), not {shares!r}")
    fractions += [0.0] * (len(PART_NAMES) - len(fractions))
    cuts = pairwise(accumulate(fractions, initial=0.0))
    return [
        Share(name, *cut) if fraction else None
        for name, fraction, cut in zip(PART_NAMES, fractions, cuts, strict=True)
    ]


class Extent(NamedTuple):
    """A range of the stored rows that a source reads."""

    store: Hashable
    """Equal for two sources of the same file or the same object, within one process."""
    rows: range


def file_extents(urls: Iterable[str], starts: Iterable[int], start: int, stop: int) -> list[Extent]:
    """A range of rows, file by file. `starts` has each file's first row, and then the total."""
    return [
        Extent(
            (url if "://" in url else os.path.realpath(url), end - first),
            range(max(start, first) - first, min(stop, end) - first),
        )
        for url, (first, end) in zip(urls, pairwise(map(int, starts)), strict=True)
        if first < stop and start < end
    ]


def overlap(groups: Iterable[Iterable[Extent]]) -> bool:
    """Whether two of these groups of extents have a row in common."""
    found = [(extent, index) for index, group in enumerate(groups) for extent in group]
    stops: dict[Hashable, dict[int, int]] = {}
    for (store, rows), index in sorted(found, key=lambda each: each[0].rows.start):
        by_group = stops.setdefault(store, {})
        if rows and any(stop > rows.start for other, stop in by_group.items() if other != index):
            return True
        by_group[index] = max(by_group.get(index, 0), rows.stop)
    return False


def parse_number(value: Any) -> float | None:
    """The number that a value is or spells, or None."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def normalise(what: str, values: Iterable[Any]) -> NDArray[np.float64]:
    """Check a blend's weights or a split's shares, and scale them to add up to 1."""
    if isinstance(values, Mapping):
        raise ConfigError(f"{what} must be a list of numbers, not {values!r}")
    given = checks.list_of(what, values)
    for value in given:
        if (found := parse_number(value)) is None or not 0 <= found < math.inf:
            raise ConfigError(
                f"{what} must be finite numbers, none of them negative, but {given} has {value!r}"
            )
    fractions = np.array([float(value) for value in given], np.float64)
    if not fractions.any():
        raise ConfigError(f"{what} are all zero in {given}: make at least one positive")
    fractions /= fractions.sum()
    return fractions

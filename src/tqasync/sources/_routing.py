"""Sorts the rows of one read by the part that holds them: a file, a piece of one, or a source."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray


def grouped(parts: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Each value in `parts`, from the least, with the places where it stands."""
    if (parts == parts[0]).all():
        yield int(parts[0]), np.arange(len(parts))
        return
    places = np.argsort(parts, kind="stable")
    for group in np.split(places, np.flatnonzero(np.diff(parts[places])) + 1):
        yield int(parts[group[0]]), group


def located(
    starts: NDArray[np.int64], rows: NDArray[np.int64]
) -> Iterator[tuple[int, NDArray[np.int64], NDArray[np.int64]]]:
    """For parts that begin at `starts`: each part, the places of its rows, and those rows in it."""
    for part, places in grouped(starts.searchsorted(rows, "right") - 1):
        yield part, places, rows[places] - starts[part]

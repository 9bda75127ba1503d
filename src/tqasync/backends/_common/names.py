"""Blob names: `<writer>-<serial>-<size>`.

A name carries its blob's size, so any process knows the blob's parts without asking the store.
"""

import itertools
import re
from collections.abc import Iterable

_NAME = re.compile(r"[A-Za-z0-9]+-[0-9]+-([0-9]{1,12})")  # so that its parts can be listed


class BlobNamer:
    """Gives out names that no other writer, and no later call, will."""

    def __init__(self, writer: str) -> None:
        self._writer = writer
        self._serials = itertools.count()

    def next(self, size: int) -> str:
        return f"{self._writer}-{next(self._serials)}-{size}"


def size_of(blob: str) -> int | None:
    """The size of a blob, or None for a string that no `BlobNamer` gave out."""
    match = _NAME.fullmatch(blob)
    return int(match[1]) if match else None


def writer_prefix(writer: str | None) -> str:
    """What the names of one writer's blobs, or of all blobs, start with."""
    return "" if writer is None else f"{writer}-"


def part_name(blob: str, index: int) -> str:
    return f"{blob}.{index}"


def parts_of(blobs: Iterable[str], part_size: int) -> list[str]:
    """The names of all the parts that these blobs were cut into."""
    return [
        part_name(blob, index)
        for blob in blobs
        if (size := size_of(blob)) is not None
        for index in range(max(1, -(-size // part_size)))
    ]


def blobs_among(stored: Iterable[str]) -> list[str]:
    """The blobs of which a store's listing shows any part. Other entries are not ours."""
    stems = {name.partition(".")[0] for name in stored}
    return sorted(stem for stem in stems if size_of(stem) is not None)

"""Abbreviates long lists of names and rows for error messages."""

from collections.abc import Iterable, Sequence
from itertools import islice


def abbreviate(items: Iterable[object], total: int, limit: int = 8) -> str:
    shown = ", ".join(map(str, islice(items, limit)))
    return shown if total <= limit else f"{shown} and {total - limit} more"


def show_rows(ids: Sequence[int], keys: Sequence[str | None]) -> str:
    rows = zip(ids, keys, strict=True)
    return abbreviate(
        (f"id {i}" + ("" if key is None else f" ({key!r})") for i, key in rows), len(ids)
    )

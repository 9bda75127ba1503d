"""Formats lists, rates, durations, counts and names for people to read."""

import reprlib
from collections.abc import Iterable, Sequence
from itertools import islice

_LONGEST_ERROR = 2000  # characters


def abbreviate(items: Iterable[object], total: int, limit: int = 8) -> str:
    shown = ", ".join(map(str, islice(items, limit)))
    return shown if total <= limit else f"{shown} and {total - limit} more"


def show_value(value: object) -> str:
    """A user's value as `repr` gives it, or only its outer levels if it nests too deeply."""
    try:
        return repr(value)
    except RecursionError:
        return reprlib.repr(value)


def show_error(error: str | BaseException) -> str:
    """An exception's type and message, or a text, cut short and fit to be encoded."""
    if isinstance(error, BaseException):
        try:
            message = str(error)
        except Exception:  # noqa: BLE001 - a user's `__str__` can raise anything
            message = ""
        error = type(error).__name__ + (f": {message}" if message else "")
    return bounded(str.encode(error, errors="backslashreplace").decode()) or ""


def bounded(error: str | None) -> str | None:
    """An error's text, without its middle if it is long. A traceback ends with its cause."""
    if error is None or len(error) <= _LONGEST_ERROR:
        return error
    half = (_LONGEST_ERROR - len(" ... ")) // 2
    return f"{error[:half]} ... {error[-half:]}"


def show_rows(ids: Sequence[int], keys: Sequence[str | None]) -> str:
    rows = zip(ids, keys, strict=True)
    return abbreviate(
        (f"id {i}" + ("" if key is None else f" ({key!r})") for i, key in rows), len(ids)
    )


def show_window(seconds: float) -> str:
    return "the last minute" if seconds >= 59.5 else f"the last {max(seconds, 1):.0f} s"


def show_rate(rate: float) -> str:
    if rate >= 100 or not rate:
        return f"{rate:,.0f}"
    return f"{rate:.1f}" if rate >= 1 else f"{rate:.2f}"


def show_duration(seconds: float) -> str:
    for suffix, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {suffix}"
    return f"{seconds:.0f} s"


def show_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def printable(text: str) -> str:
    """Escape the control characters that a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def show_changed_batch(batch: str, event: str) -> str:
    """The warning for a batch that was made again, and differs from the one before `event`."""
    return (
        f"{batch} has other rows than it had before {event}, so the resumed steps are not those "
        "of an unbroken run: its transform or its source has changed, is random, or keeps state "
        "from one batch to the next"
    )

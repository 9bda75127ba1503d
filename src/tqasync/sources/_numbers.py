"""Decides whether text, such as a CSV column or the names of folders, holds numbers."""

from collections.abc import Sequence

import msgspec

_DECODER = msgspec.json.Decoder(list[int | float])


def plain_numbers(texts: Sequence[str]) -> list[int | float] | None:
    """The texts as numbers, or None unless each is a number as JSON writes one.

    So `007`, `+1`, `1,5` and `nan` are text. Integers are exact at any size.
    """
    try:
        numbers = _DECODER.decode(f"[{','.join(texts)}]")
    except (msgspec.DecodeError, UnicodeError):
        return None
    return numbers if len(numbers) == len(texts) else None

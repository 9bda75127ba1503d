"""Decides whether text, such as a CSV column or the names of folders, holds numbers."""

from collections.abc import Sequence

import msgspec

_DECODER = msgspec.json.Decoder(list[int | float])
_LINES_DECODER = msgspec.json.Decoder()


def plain_numbers(texts: Sequence[str], decimal: str = ".") -> list[int | float] | None:
    """The texts as numbers, or None unless each is a number as JSON writes one.

    So `007`, `+1`, `1,234.5` and `nan` are text. Integers are exact at any size.
    """
    if decimal == ",":
        texts = [text.replace(".", "?").replace(",", ".") for text in texts]
    try:
        numbers = _DECODER.decode(f"[{','.join(texts)}]")
    except (msgspec.DecodeError, UnicodeError):
        return None
    return numbers if len(numbers) == len(texts) else None


def numbers_or_none(texts: Sequence[str]) -> list[int | float | None]:
    """Texts that are known to be plain numbers, with either decimal mark, or else empty."""
    lines = "\n".join(texts if all(texts) else [text or "null" for text in texts])
    return _LINES_DECODER.decode_lines(lines.replace(",", "."))

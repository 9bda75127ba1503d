"""Parses and formats sizes in bytes."""

import re

from tqasync.errors import ConfigError, Full

_PREFIXES = "kmgtp"
_SIZE = re.compile(rf"(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])(?:i?b)?|b)?", re.IGNORECASE)


def parse_size(value: int | float | str) -> int:
    """Read `4096`, `"64MB"`, `"1.5g"` or `"2GiB"`. Every unit is a power of 1024."""
    size = 0
    if match := _SIZE.fullmatch(str(value).strip()):
        power = _PREFIXES.index(match[2].lower()) + 1 if match[2] else 0
        size = int(float(match[1]) * 1024**power)
    if not 0 < size < 2**60:
        raise ConfigError(f"{value!r} is not a size: give bytes, or a string such as '64MB'")
    return size


def show_size(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TB"


def never_fits(partition: str, nbytes: int, capacity: int) -> Full:
    """The error for a write that is larger than its partition."""
    return Full(
        f"a write of {show_size(nbytes)} can never fit in partition {partition!r}, whose capacity "
        f"is {show_size(capacity)}: put fewer rows at a time or smaller values, or raise "
        "`capacity`"
    )

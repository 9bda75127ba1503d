"""Validates the values that many messages share: numbers, names, ids and tags."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import msgpack

from tqasync import _wire as wire
from tqasync._limits import Limits
from tqasync.errors import ConfigError

_FLAT_TAGS = msgpack.Decoder(dict[str, str | float | bool | None])
TAGS = msgpack.Decoder(dict[str, Any])


def malformed(what: str) -> ConfigError:
    return ConfigError(f"a request is malformed: {what}")


def check_number(what: str, value: int | None, *, least: int = 0) -> None:
    if value is not None and not least <= value < 2**63:
        raise malformed(f"{what} is {value}")


def check_seconds(what: str, value: float | None) -> None:
    if value is not None and not 0 <= value < math.inf:
        raise malformed(f"{what} is {value} seconds")


def check_name(limits: Limits, what: str, value: str) -> None:
    if not value:
        raise malformed(f"{what} is empty")
    if len(value) > limits.max_name_length:
        raise limits.too_large(
            "max_name_length", f"{what} {value[:40]!r}... has {len(value)} characters", "shorten it"
        )


def check_names(limits: Limits, what: str, values: Iterable[str] | None) -> None:
    longest = limits.max_name_length
    for value in values or ():
        if not 0 < len(value) <= longest:
            check_name(limits, what, value)


def check_fields(limits: Limits, wanted: Sequence[str] | None) -> None:
    if wanted and len(wanted) > limits.max_fields:
        raise limits.too_large("max_fields", f"a call names {len(wanted)} fields", "name fewer")
    check_names(limits, "field", wanted)


def check_group_keys(limits: Limits, keys: Iterable[wire.GroupKey]) -> None:
    check_names(limits, "group key", [key for key in keys if isinstance(key, str)])


def check_ids(data: bytes | None, *, distinct: bool = False) -> None:
    """Check packed row ids. With `distinct`, only the marker that skips a row may repeat."""
    if data is None:
        return
    if len(data) % 8:
        raise malformed(f"its row ids take {len(data)} bytes, and not 8 each")
    if distinct and len(data) > 8:
        real = wire.unpack_ids(data)
        real = real[real >= 0]
        real.sort()
        if (real[1:] == real[:-1]).any():
            raise malformed("it names a row twice")


def check_tags(limits: Limits, rows: Iterable[bytes | None]) -> None:
    for row, data in enumerate(rows):
        if data is None:
            continue
        if len(data) > limits.max_tag_size:
            raise oversized_tags(limits, row, len(data))
        try:
            _FLAT_TAGS.decode(data)  # the usual kind, which has no depth to measure
        except (msgspec.DecodeError, ValueError):
            try:
                check_nesting(limits, f"the tags of row {row}", wire.decode(TAGS, data))
            except msgspec.DecodeError as error:
                raise malformed(f"the tags of row {row} cannot be read ({error})") from None


def oversized_tags(limits: Limits, row: int, size: int) -> ConfigError:
    return limits.too_large(
        "max_tag_size", f"the tags of row {row} take {size} bytes", "put large values in a field"
    )


def check_nesting(limits: Limits, what: str, value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(limits.max_tag_depth):
        items = (item for one in level for item in _items(one))
        level = [item for item in items if isinstance(item, dict | list | tuple)]
        if not level:
            return
    raise limits.too_large("max_tag_depth", f"{what} nest too deeply", "flatten them")


def _items(container: Any) -> Iterable[Any]:
    return (*container, *container.values()) if isinstance(container, dict) else container

"""Encodes rows' tags as MessagePack maps, which the controller can read without torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import msgpack

from tqasync.errors import SchemaError

_ARRAY, _EMPTY_MAP = b"\xdd", b"\x80"


def to_builtin(value: Any) -> Any:
    """NumPy and torch values as the Python numbers and lists that they stand for."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is not a number, string, list or dict")


def encode_tags(tags: Sequence[Mapping[str, Any] | None]) -> list[bytes | None]:
    encoded: list[bytes | None] = []
    for row, values in enumerate(tags):
        try:
            if values is not None and not _has_string_keys(values):
                raise TypeError("they must be a dict with strings for keys")
            data = msgpack.encode(values, enc_hook=to_builtin) if values else None
            if data:
                msgpack.decode(data)  # what the controller could not read is refused here
        except RecursionError:
            raise SchemaError(
                f"the tags of row {row} hold themselves or nest too deeply: flatten them"
            ) from None
        except (TypeError, ValueError, OverflowError) as error:
            raise SchemaError(f"the tags of row {row} cannot be stored: {error}") from None
        encoded.append(data)
    return encoded


def _has_string_keys(values: object) -> bool:
    if not isinstance(values, (dict, Mapping)):
        return False
    for name in values:  # noqa: SIM110 - a generator would cost as much as the encoding
        if not isinstance(name, str):
            return False
    return True


def decode_tags(tags: Sequence[bytes | None] | None, rows: int) -> tuple[dict[str, Any], ...]:
    if not tags:
        return ({},) if rows == 1 else tuple([{} for _ in range(rows)])
    if rows == 1:
        return (msgpack.decode(tags[0] or _EMPTY_MAP),)
    # As one array, which takes half the time of a call for each row.
    maps = [data or _EMPTY_MAP for data in tags]
    return tuple(msgpack.decode(b"".join([_ARRAY, len(maps).to_bytes(4), *maps])))

"""Checks the arguments of `Queue.declare`, `Queue.find` and `Queue.get`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import msgpack

from tqasync import _checks as checks
from tqasync._codec.tags import to_builtin
from tqasync._codec.tensors import declared_name
from tqasync._schema import Declaration, FieldKey, field_name
from tqasync._sizes import parse_size
from tqasync.errors import ConfigError


def declaration_of(
    tasks: Iterable[str] | None,
    ragged: Iterable[FieldKey] | Mapping[Any, int] | None,
    dtypes: Mapping[Any, Any] | None,
    producers: int | None,
    capacity: int | str | None,
    max_staleness: int | None,
    groups_per_version: int | None,
) -> Declaration:
    """Check the arguments of `Queue.declare`, and return them as the controller stores them."""
    if not isinstance(ragged, Mapping):
        ragged = dict.fromkeys(checks.list_of("ragged", ragged or ()), 0)
    if not isinstance(dtypes, Mapping | None):
        raise ConfigError(f"dtypes must map fields to dtypes, not be {dtypes!r}")
    names = {checks.name("a task", task) for task in checks.list_of("tasks", tasks or ())}
    return Declaration(
        tasks=tuple(sorted(names)),
        ragged={
            field_name(key): checks.integer("a ragged axis", axis, least=0)
            for key, axis in ragged.items()
        },
        dtypes={field_name(key): declared_name(dtype) for key, dtype in (dtypes or {}).items()},
        producers=checks.integer_or_none("producers", producers),
        capacity=None if capacity is None else parse_size(capacity),
        max_staleness=checks.integer_or_none("max_staleness", max_staleness, least=0),
        groups_per_version=checks.integer_or_none("groups_per_version", groups_per_version),
    )


def field_names(fields: Sequence[FieldKey] | None) -> tuple[str, ...] | None:
    return None if fields is None else tuple(map(field_name, checks.list_of("fields", fields)))


def wanted_tags(where: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `where`, with its values as a put would have stored them."""
    try:
        stored = msgpack.decode(msgpack.encode(where or {}, enc_hook=to_builtin))
        return msgspec.convert(stored, dict[str, Any])
    except (TypeError, ValueError) as error:
        raise ConfigError(f"where must map tag names to plain values: {error}") from None

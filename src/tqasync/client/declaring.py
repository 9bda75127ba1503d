"""Checks the arguments of `Queue.declare`."""

from collections.abc import Iterable, Mapping
from typing import Any

from tqasync import checks
from tqasync.codec.tensors import declared_name
from tqasync.errors import ConfigError
from tqasync.schema import Declaration, FieldKey, field_name
from tqasync.sizes import parse_size


def declaration_of(
    tasks: Iterable[str] | None,
    ragged: Iterable[FieldKey] | Mapping[FieldKey, int] | None,
    dtypes: Mapping[FieldKey, Any] | None,
    producers: int | None,
    capacity: int | str | None,
    max_staleness: int | None,
    groups_per_version: int | None,
) -> Declaration:
    if not isinstance(ragged, Mapping):
        ragged = dict.fromkeys(checks.several("ragged", ragged or ()), 0)
    if not isinstance(dtypes, Mapping | None):
        raise ConfigError(f"dtypes must map fields to dtypes, not be {dtypes!r}")
    names = {checks.name("a task", task) for task in checks.several("tasks", tasks or ())}
    return Declaration(
        tasks=tuple(sorted(names)),
        ragged={
            field_name(key): checks.whole("a ragged axis", axis, least=0)
            for key, axis in ragged.items()
        },
        dtypes={field_name(key): declared_name(it) for key, it in (dtypes or {}).items()},
        producers=checks.whole_or_none("producers", producers),
        capacity=None if capacity is None else parse_size(capacity),
        max_staleness=checks.whole_or_none("max_staleness", max_staleness, least=0),
        groups_per_version=checks.whole_or_none("groups_per_version", groups_per_version),
    )

"""Validates plain arguments, so that a wrong one is refused in the caller and by name."""

import math
import operator
from collections.abc import Collection, Iterable
from importlib.util import find_spec
from numbers import Real
from typing import Any, TypeVar

from tqasync._formatting import show_value
from tqasync.errors import ConfigError

T = TypeVar("T")


def integer(what: str, value: Any, *, least: int = 1) -> int:
    """An integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value < 2**63:
        raise ConfigError(f"{what} must be an integer of at least {least}, not {show_value(value)}")
    return operator.index(value)


def integer_or_none(what: str, value: Any, *, least: int = 1) -> int | None:
    return None if value is None else integer(what, value, least=least)


def seconds(what: str, value: Any) -> float | None:
    """A duration, or None for no limit."""
    if value is None:
        return None
    if not isinstance(value, Real) or not float(value) >= 0:
        raise ConfigError(f"{what} must be None or a number of seconds, not {show_value(value)}")
    return None if math.isinf(value) else float(value)


def positive_seconds(what: str, value: Any) -> float | None:
    """A duration above 0, or None for no limit."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if value is not None and not (is_number and float(value) > 0):
        raise ConfigError(
            f"{what} must be None or a positive number of seconds, not {show_value(value)}"
        )
    return seconds(what, value)


def name(what: str, value: Any) -> str:
    """A string that is not empty."""
    if not isinstance(value, str) or not value:
        raise ConfigError(f"{what} must be a string that is not empty, not {show_value(value)}")
    return str.__str__(value)  # of a string enum, the value and not the member's name


def instance(what: str, value: object, kind: Any, description: str) -> None:
    """Refuse a value that is not of this type, which `description` names for the user."""
    if not isinstance(value, kind):
        raise ConfigError(f"{what} must be {description}, not {show_value(value)}")


def one_of(what: str, value: T, choices: Collection[T]) -> T:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ConfigError(f"{what} must be one of {listed}, not {show_value(value)}")
    return value


def list_of(what: str, value: Iterable[T]) -> list[T]:
    """A list. A lone string is refused, since it would be read letter by letter."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise ConfigError(f"{what} must be a list, such as {what}=[{show_value(value)}]")
    return list(value)


def require_pyarrow(user: object) -> None:
    if find_spec("pyarrow") is None:
        raise ConfigError(f"{user} needs pyarrow: pip install 'tqasync[parquet]'")

"""Bounds how deeply a user's values may nest, and finds those that hold themselves.

It needs no torch.
"""

from collections.abc import Mapping
from typing import TypeAlias

from tqasync.errors import SchemaError

MAX_DEPTH = 500
"""How deeply fields, and the containers of one value, may nest: half of Python's own limit."""

TOO_DEEP = f"holds values nested over {MAX_DEPTH} deep: flatten them"

Ancestors: TypeAlias = tuple[int, ...]
"""The ids of the containers that a value lies in, the outermost first."""


class NestingError(SchemaError):
    """A value holds itself or nests too deeply. The message is a sentence without its subject."""


def descend(container: object, ancestors: Ancestors) -> Ancestors:
    """Return the ancestors of a container's items. Raises `NestingError` if it may have none."""
    if id(container) in ancestors:
        raise NestingError(f"holds a {type(container).__name__} that holds itself: break the cycle")
    if len(ancestors) >= MAX_DEPTH:
        raise NestingError(TOO_DEEP)
    return (*ancestors, id(container))


def check_nesting(value: object, ancestors: Ancestors = ()) -> None:
    """Raise `NestingError` if a value's dicts, lists and tuples hold themselves or go too deep."""
    if isinstance(value, list | tuple | Mapping):
        ancestors = descend(value, ancestors)
        for item in value.values() if isinstance(value, Mapping) else value:
            check_nesting(item, ancestors)

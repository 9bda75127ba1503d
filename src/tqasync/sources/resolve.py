"""Tells what kind of source a user has passed."""

import sys
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from tqasync.errors import ConfigError
from tqasync.sources.base import Indexed, Sequential
from tqasync.sources.iterables import Iterated
from tqasync.sources.sequences import Items


def as_source(source: Any) -> Indexed | Sequential:
    """It may look at files, and so block."""
    if isinstance(source, Indexed | Sequential):
        return source
    if _is(source, "torch.utils.data", "IterableDataset"):
        return Iterated(source)
    if not isinstance(source, str | bytes | Mapping):
        if hasattr(source, "__len__") and hasattr(source, "__getitem__"):
            return Items(source)
        if isinstance(source, Iterable | AsyncIterable):
            return Iterated(source)
    raise ConfigError(
        f"a {type(source).__name__} is not a source: pass a sequence or an iterable of dicts, "
        "a dataset, or the path of a file"
    )


def _is(source: Any, module: str, name: str) -> bool:
    """Nobody has an instance of a class that was never imported, so this imports nothing."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(source, kind)

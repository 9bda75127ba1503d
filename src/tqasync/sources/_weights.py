"""Checks the numbers that divide a whole: a blend's weights and a split's shares."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqasync import _checks as checks
from tqasync.errors import ConfigError


def number(value: Any) -> float | None:
    """The number that a value is or spells."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def normalised(what: str, values: Iterable[Any]) -> NDArray[np.float64]:
    if isinstance(values, Mapping):
        raise ConfigError(f"{what} must be a list of numbers, not {values!r}")
    given = checks.list_of(what, values)
    for value in given:
        if (found := number(value)) is None or not 0 <= found < math.inf:
            raise ConfigError(
                f"{what} must be finite numbers, none of them negative, but {given} has {value!r}"
            )
    shares = np.array([float(value) for value in given], np.float64)
    if not shares.any():
        raise ConfigError(f"{what} are all zero in {given}: make at least one positive")
    shares /= shares.sum()
    return shares

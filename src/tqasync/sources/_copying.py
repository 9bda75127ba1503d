"""Copies of users' values, whose owners may change them while they wait to be put."""

import copy
from typing import Any

import numpy as np

_ATOMS = (bool, int, float, str, bytes)


def copied(value: Any) -> Any:
    """Copy a value's dicts, lists, arrays and tensors, and share objects of other kinds.

    A user's code may change a value while it waits to be put.
    """
    if isinstance(value, _ATOMS):
        return value
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, list):
        items = copy.copy(value)  # a column's class tells its field
        if not set(map(type, items)).issubset(_ATOMS):
            items[:] = map(copied, value)
        return items
    if isinstance(value, np.ndarray):
        return value.copy()
    from_torch = type(value).__module__.startswith(("torch", "tensordict"))
    return value.clone() if from_torch and hasattr(value, "clone") else value

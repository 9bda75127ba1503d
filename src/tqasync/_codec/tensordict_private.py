"""Every use of tensordict's private names. Check these first when a new release breaks us."""

from typing import Any

from tensordict import TensorDict, is_tensorclass

unchecked_tensordict = TensorDict._new_unsafe
"""Builds a `TensorDict` from values that are known to have the rows of `batch_size`.

The public constructor asks each value for its shape, which for a jagged tensor costs as much as
making it.
"""


def tensordict_of(collection: Any) -> Any:
    """The TensorDict that holds a tensorclass's values, or else the collection itself.

    The public `to_tensordict` stacks the values, which a lazy stack may be unable to do.
    """
    return collection._tensordict if is_tensorclass(collection) else collection


def with_tensordict(instance: Any, values: Any) -> Any:
    """A tensorclass like `instance`, which holds this TensorDict beside its other attributes."""
    return type(instance).from_tensordict(values, dict(instance._non_tensordict))

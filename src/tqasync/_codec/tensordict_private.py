"""Every use of tensordict's private names. Check these first when a new release breaks us."""

from tensordict import TensorDict

unchecked_tensordict = TensorDict._new_unsafe
"""Builds a `TensorDict` from values that are known to have the rows of `batch_size`.

The public constructor asks each value for its shape, which for a jagged tensor costs as much as
making it.
"""

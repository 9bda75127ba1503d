"""Builds jagged tensors."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Self

import torch
from torch.nested._internal.nested_tensor import NestedTensor


class JaggedOffsets:
    """The offsets of some ragged rows, from which to build jagged tensors.

    Torch combines jagged tensors only if they share their offsets, as those from one instance do.

    This is the only direct use of torch's class for them. `torch.nested.nested_tensor_from_jagged`
    takes four times as long, imports the compiler for seconds on its first call, and logs a
    deprecation notice about torch's own code. TensorDict builds them the same way as here.
    """

    def __init__(self, offsets: torch.Tensor, shortest: int, longest: int) -> None:
        self._offsets = offsets
        # Without these, `to_padded_tensor` pads too far or cuts rows short. Each is a shape.
        self._extremes = {
            "min_seqlen": torch.empty(shortest, 0, device="cpu"),
            "max_seqlen": torch.empty(longest, 0, device="cpu"),
        }

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Self:
        offsets = array("q", accumulate(lengths, initial=0))
        return cls(torch.frombuffer(offsets, dtype=torch.int64), min(lengths), max(lengths))

    def jagged(self, values: torch.Tensor, dim: int) -> torch.Tensor:
        """Rows that lie end to end in `values`. `dim` is the ragged one, counting the batch's."""
        tensor = NestedTensor(values, self._offsets, _ragged_idx=dim)
        tensor._metadata_cache = self._extremes.copy()
        return tensor


def jagged_from(
    values: torch.Tensor, offsets: torch.Tensor, dim: int, shortest: int, longest: int
) -> torch.Tensor:
    return JaggedOffsets(offsets, shortest, longest).jagged(values, dim)

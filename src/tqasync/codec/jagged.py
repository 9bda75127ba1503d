"""Builds jagged tensors, in the one place that uses torch's class for them directly.

`torch.nested.nested_tensor_from_jagged` takes four times as long, imports the compiler for seconds
on its first call, and logs a deprecation notice about torch's own code. TensorDict builds them the
same way as here.
"""

import torch
from torch.nested._internal.nested_tensor import NestedTensor


def jagged_from(
    values: torch.Tensor, offsets: torch.Tensor, dim: int, shortest: int, longest: int
) -> torch.Tensor:
    """Rows that lie end to end in `values`. `dim` is the ragged one, counting the batch's."""
    tensor = NestedTensor(values, offsets, _ragged_idx=dim)
    # Without these, `to_padded_tensor` pads too far or cuts rows short. Each is held as a shape.
    tensor._metadata_cache = {
        "min_seqlen": torch.empty(shortest, 0, device="cpu"),
        "max_seqlen": torch.empty(longest, 0, device="cpu"),
    }
    return tensor

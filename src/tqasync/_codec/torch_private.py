"""Every use of torch's private names. Check these first when a new release of torch breaks us."""

import pickle
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils.data import _utils as loader_utils


class JaggedOffsets:
    """The offsets of some ragged rows, from which to build jagged tensors.

    Torch combines jagged tensors only if they share their offsets, as those from one instance do.

    The public `torch.nested.nested_tensor_from_jagged` takes four times as long, imports the
    compiler for seconds on its first call, and logs a deprecation notice about torch's own code.
    TensorDict builds them the same way as here.
    """

    def __init__(self, offsets: torch.Tensor, shortest: int, longest: int) -> None:
        self._offsets = offsets
        # Without these, `to_padded_tensor` pads too far or cuts rows short. Each is a shape.
        self._extremes = {
            "min_seqlen": torch.empty(shortest, 0, device="cpu"),
            "max_seqlen": torch.empty(longest, 0, device="cpu"),
        }

    def jagged(self, values: torch.Tensor, dim: int, blank: Any = None) -> torch.Tensor:
        """Build a jagged tensor of the rows that lie end to end in `values`.

        `dim` is the ragged one, counting the batch's. A `blank_jagged` of these offsets and of the
        values' type becomes the result.
        """
        if (tensor := blank) is None:
            tensor = NestedTensor(values, self._offsets, _ragged_idx=dim)
        else:
            NestedTensor.__init__(tensor, values, self._offsets)
        tensor._metadata_cache = self._extremes.copy()
        return cast(torch.Tensor, tensor)


def blank_jagged(offsets: torch.Tensor, dtype: torch.dtype, tail: Sequence[int]) -> torch.Tensor:
    """Run the slow half of a jagged tensor's constructor, which reads no offset and no value.

    Its rows are ragged on their first axis, and `tail` is the rest of their shape.
    """
    # The tensor keeps the size of this storage, and `torch.compile` refuses one that has none.
    placeholder = torch.empty((1, *tail), dtype=dtype, device="cpu")
    blank = NestedTensor.__new__(NestedTensor, placeholder, offsets)  # type: ignore[no-untyped-call]
    return cast(torch.Tensor, blank)


def jagged_parts(value: Any, max_rows: int) -> tuple[torch.Tensor, list[int]] | None:
    """The values and offsets of a few rows on the CPU that lie end to end on their first axis.

    None for any other value. The public `values` goes through a dispatch in Python, which costs
    more than the rest of a small put.
    """
    if type(value) is not NestedTensor or value._lengths is not None or value._ragged_idx != 1:
        return None
    is_small = value._size[0] <= max_rows and value._offsets.is_cpu
    return (value._values, value._offsets.tolist()) if is_small else None


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold the memory of a sparse, strided nested or plain tensor.

    The public `indices` and `values` refuse a COO tensor that is not coalesced.
    """
    match tensor.layout:
        case torch.sparse_coo:
            return [tensor._indices(), tensor._values()]
        case torch.sparse_csr | torch.sparse_bsr:
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        case torch.sparse_csc | torch.sparse_bsc:
            return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values() if tensor.is_nested else tensor]


class TensorUnpickler(pickle.Unpickler):
    """Unpickles sparse tensors so that they can be freed.

    Torch puts each in a global list, which only `torch.load` empties.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _rebuild_sparse if found is torch._utils._rebuild_sparse_tensor else found


def _rebuild_sparse(*arguments: Any) -> Any:
    tensor = torch._utils._rebuild_sparse_tensor(*arguments)  # type: ignore[no-untyped-call]
    listed = torch._utils._sparse_tensors_to_validate
    listed[:] = [other for other in listed if other is not tensor]
    return tensor


def select_gpu(device: torch.device) -> None:
    """Make `device` the one that "cuda" means on this thread, if it is a GPU of this host.

    The public `set_device` creates a context, which takes GPU memory even if nothing uses it.
    """
    if device.type == "cuda" and (index := device.index or 0) < torch.cuda.device_count():
        torch.cuda._maybe_exchange_device(index)


def set_worker_info(index: int, count: int, seed: int, dataset: Any) -> None:
    """Make `get_worker_info` answer in this process, as transforms for a `DataLoader` expect.

    Torch has no public setter: only its own worker loop sets the value.
    """
    worker = loader_utils.worker
    worker._worker_info = worker.WorkerInfo(id=index, num_workers=count, seed=seed, dataset=dataset)


def pin_batch(batch: Any) -> Any:
    """Pin the tensors of a batch of any shape, by the rules of a `DataLoader`.

    The public `Tensor.pin_memory` takes one tensor, and knows nothing of containers.
    """
    return loader_utils.pin_memory.pin_memory(batch)  # type: ignore[no-untyped-call]

"""Converts between tensors or arrays and plain bytes."""

from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tqasync.errors import ConfigError, SchemaError

Array: TypeAlias = torch.Tensor | NDArray[Any]
ARRAYS = (torch.Tensor, np.ndarray)

_NUMPY_DTYPES = frozenset(
    dtype for dtype in map(vars(torch).get, np.sctypeDict) if isinstance(dtype, torch.dtype)
)


@cache
def name_of(dtype: torch.dtype | np.dtype[Any]) -> str:
    """The name that torch and NumPy share, or "object" for what only NumPy can hold."""
    if isinstance(dtype, torch.dtype):
        return str(dtype).removeprefix("torch.")
    return dtype.name if dtype.kind in "biufc" and hasattr(torch, dtype.name) else "object"


@cache
def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)  # `getattr` would import the submodule of that name
    if not isinstance(dtype, torch.dtype) or name.startswith(("qint", "quint")):
        raise SchemaError(f"this release of torch has no plain dtype {name!r}")
    return dtype


def declared_name(dtype: Any) -> str:
    """Read a dtype as `declare` takes it: torch's, NumPy's, a name, or `object`."""
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype.removeprefix("torch."), dtype)
    if isinstance(dtype, torch.dtype):
        return name_of(dtype)
    if dtype is not None:  # which NumPy reads as float64
        with suppress(TypeError, ValueError):
            return name_of(np.dtype(dtype))
    raise ConfigError(f"{dtype!r} is not a dtype: use torch's, such as torch.int64")


def numpy_view(tensor: torch.Tensor) -> NDArray[Any] | None:
    """A tensor's memory as an array, or None if NumPy cannot view it.

    The usual obstacles are looked for first, since an error from torch costs more than a small put.
    """
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.dtype not in _NUMPY_DTYPES:
        return None
    try:
        return (tensor.detach() if tensor.requires_grad else tensor).numpy()
    except (TypeError, RuntimeError):  # sparse, nested, or a conjugate or negative view
        return None
    except ValueError:  # more axes than NumPy allows, which is 32 before its release 2
        return None


def bytes_of(array: Array) -> memoryview:
    """The elements in C order. A view, wherever the array already lies that way."""
    if isinstance(array, np.ndarray):
        native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        return native.reshape(-1).view(np.uint8).data
    if (view := numpy_view(array)) is not None and view.size and (data := view.data).c_contiguous:
        return data.cast("B")
    check_plain(array)
    try:
        tensor = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    except NotImplementedError:
        raise SchemaError(unmovable(name_of(array.dtype), "view it")) from None
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def is_masked(value: object) -> bool:
    """Whether this is a NumPy array that hides some numbers, which its bytes would show."""
    return type(value) is not np.ndarray and bool(np.ma.is_masked(value))


def check_plain(tensor: torch.Tensor) -> None:
    """Refuse a tensor whose memory is not its elements."""
    if tensor.is_meta:
        raise SchemaError("holds a meta tensor, which has no values")
    if tensor.is_nested:
        raise SchemaError("holds a nested tensor inside a row: put the result of its unbind()")
    if tensor.is_quantized:
        raise SchemaError("holds a quantized tensor: put the result of its dequantize()")
    if tensor.layout != torch.strided:
        raise SchemaError("holds a sparse tensor: put the result of its to_dense()")


def unmovable(dtype: str, advice: str) -> str:
    """The end of the error for a dtype that torch can store but not copy, such as int4."""
    return f"is {dtype}, whose items torch cannot move: {advice} as torch.uint8"


def without_inference_mode() -> AbstractContextManager[Any]:
    """A context in which new tensors are ordinary ones.

    That mode belongs to the thread, so any task that awaits under it turns it on for the others.
    """
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def flat_tensor(memory: memoryview, dtype: torch.dtype) -> torch.Tensor:
    """A tensor with one axis, whose items are these bytes and which keeps them alive."""
    if not memory:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype)


def allocate(count: int, dtype: torch.dtype, *, pinned: bool) -> tuple[torch.Tensor, memoryview]:
    """A flat tensor that owns its memory, and that memory as bytes."""
    if pinned or not count:
        tensor = torch.empty(count, dtype=dtype, device="cpu", pin_memory=pinned)
        return tensor, bytes_of(tensor)
    # NumPy asks the kernel for huge pages, which fill several times faster than small ones.
    memory = np.empty(count * dtype.itemsize, np.uint8).data
    return torch.frombuffer(memory, dtype=dtype), memory

"""Orders the reading of CUDA tensors after the kernels that compute them, across threads.

Each thread has its own current stream on each GPU, and a copy waits only for the stream that it
runs on. So before tensors pass to another thread, their own must wait for its streams, or else the
other must adopt those. Nothing is searched until CUDA is initialized.

This module does not import torch, since sources use it, and the command line uses those.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tqasync._async.threads import ThreadPool
from tqasync._codec.columns import RaggedColumn
from tqasync.meta import BatchMeta

T = TypeVar("T")

Streams: TypeAlias = list[Any]
"""CUDA streams, at most one for each GPU."""

_HOST_TYPES = (int, float, str, bytes, type(None), range, np.generic, RaggedColumn, BatchMeta)


def current_streams(values: Any) -> Streams:
    """This thread's streams on the GPUs that hold the values' tensors.

    An object of an unknown type may hide a tensor on any GPU, and so adds the `side_streams`.
    """
    if (torch := _torch_with_cuda()) is None:
        return []
    tensors, has_unknown = _search(values, torch)
    gpus = {tensor.device.index for tensor in tensors}
    streams = [torch.cuda.current_stream(gpu) for gpu in gpus]
    if has_unknown:
        streams += [stream for stream in side_streams() if stream not in streams]
    return streams


def cuda_bytes(values: Any) -> int:
    """The size of the CUDA tensors in some containers."""
    if (torch := _torch_with_cuda()) is None:
        return 0
    return sum(tensor.numel() * tensor.element_size() for tensor in _search(values, torch)[0])


def side_streams() -> Streams:
    """This thread's current streams that are not their GPU's default, which other threads use."""
    if (torch := _torch_with_cuda()) is None:
        return []
    streams = map(torch.cuda.current_stream, range(torch.cuda.device_count()))
    return [stream for stream in streams if stream != torch.cuda.default_stream(stream.device)]


def wait_for_tensors(values: Any) -> None:
    """Block until the kernels are done that this thread has launched for the values' tensors."""
    synchronize(current_streams(values))


def wait_on_side_streams(values: Any) -> None:
    """`wait_for_tensors`, unless this thread has only default streams. It spares a long search."""
    if side_streams():
        wait_for_tensors(values)


def synchronize(streams: Streams) -> None:
    for stream in streams:
        stream.synchronize()


async def synchronize_on_thread(streams: Streams) -> None:
    """`synchronize`, for a caller on an event loop."""
    if streams:
        await ThreadPool().run(synchronize, streams)


def call_on_streams(streams: Streams, work: Callable[[], T]) -> T:
    """Call `work` with another thread's streams current, so that it follows their kernels."""
    with ExitStack() as stack:
        for stream in streams:
            cuda = sys.modules["torch"].cuda
            stack.enter_context(cuda.device(stream.device))  # or leaving makes a context on GPU 0
            stack.enter_context(cuda.stream(stream))
        return work()


def _torch_with_cuda() -> Any:
    """The torch module if this process has initialized CUDA, or else None."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def _search(values: Any, torch: Any) -> tuple[list[Any], bool]:
    """The CUDA tensors in some containers, and whether an unknown type is there."""
    tensordict = sys.modules["tensordict"]  # which every client has imported
    tensors, has_unknown, pending = [], False, [values]
    seen: dict[int, Any] = {}  # a container may contain itself
    while pending:
        value = pending.pop()
        if isinstance(value, _HOST_TYPES) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if value.is_cuda:
                tensors.append(value)
        elif isinstance(value, list | tuple | set | frozenset):
            if not all(issubclass(kind, _HOST_TYPES) for kind in set(map(type, value))):
                pending.extend(value)
        elif isinstance(value, np.ndarray):
            pending.extend(value.flat if value.dtype == object else ())
        elif tensordict.is_non_tensor(value):
            pending.append(value.tolist())
        elif tensordict.is_tensorclass(value):
            pending.append(vars(value))
        elif isinstance(value, tensordict.LazyStackedTensorDict):
            pending.extend(value.tensordicts)  # whose values it may be unable to stack
        elif isinstance(value, Mapping):
            pending.extend(value.values())
        else:
            has_unknown = True
    return tensors, has_unknown

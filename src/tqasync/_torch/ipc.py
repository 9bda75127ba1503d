"""Passes an object to another process over a socket, with its tensors' bytes outside the pickle.

Torch's own way is shared memory. Each tensor that the receiver keeps then holds a descriptor, and
room in `/dev/shm`, which a container limits to 64 MB. Here the receiver owns plain memory.
"""

import io
import pickle
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tqasync._client.fetch.buffers import BufferPool
from tqasync._codec.images import image_of, is_image, parts_of
from tqasync._codec.torch_private import TensorUnpickler

_LENGTH_BYTES = 8
_MAX_BUFFERS = 1024  # that one system call takes


class _View(NamedTuple):
    """Where a tensor's elements lie, in one of the storages that are sent."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _tensor_at(index: int) -> torch.Tensor:
    """Stands in a pickle for a tensor that is sent outside it. `_Unpickler` replaces it."""
    raise pickle.UnpicklingError(f"tensor {index} was sent outside this pickle")


class _Pickler(pickle.Pickler):
    """Pickles a value, and collects its plain tensors in `tensors`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)  # from 5 on, a read-only array would stay read-only
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        """Set a plain tensor aside. Torch pickles a jagged or sparse one as its plain parts.

        A CUDA tensor goes through the CPU. An image is sent as its parts, since Pillow would drop
        the alpha of its palette.
        """
        if not isinstance(value, torch.Tensor):
            return (image_of, (parts_of(value),)) if is_image(value) else NotImplemented
        if value.is_cuda and value.layout != torch.jagged:
            return torch.Tensor.to, (value.detach().cpu(), value.device)
        if not _is_plain(value):
            return NotImplemented
        self.tensors.append(value)
        return _tensor_at, (len(self.tensors) - 1,)


class _Unpickler(TensorUnpickler):
    def __init__(self, data: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensors.__getitem__ if found is _tensor_at else found


def send(sock: socket.socket, value: object) -> None:
    """Send a value. Nothing is sent of one that cannot be pickled."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(value)
    storages, views = _lay_out(pickler.tensors)
    header = pickle.dumps((pickled.getvalue(), list(map(len, storages)), views))
    sock.sendall(len(header).to_bytes(_LENGTH_BYTES) + header)
    for storage in storages:
        sock.sendall(storage)


def receive(sock: socket.socket, buffers: BufferPool) -> Any:
    """Receive a value, or raise `EOFError`. Each storage gets a buffer that is freed by itself."""
    length = int.from_bytes(_read(sock, _LENGTH_BYTES))
    pickled, sizes, views = pickle.loads(_read(sock, length))
    memories = list(map(buffers.take, sizes))
    _read_into(sock, memories)
    storages = list(map(_storage_of, memories))
    tensors = [
        torch.empty(0, dtype=dtype, device="cpu").set_(storages[storage], offset, shape, strides)
        for storage, dtype, offset, shape, strides in views
    ]
    return _Unpickler(pickled, tensors).load()


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is no more than a `_View` of memory on the CPU."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and not (tensor.is_conj() or tensor.is_neg() or vars(tensor))
    )


def _lay_out(tensors: list[torch.Tensor]) -> tuple[list[memoryview], list[_View]]:
    """Return the storages to send, and each tensor's view of one.

    Tensors that share a storage still do, unless they take under half of it. They are then copied
    out of it, since it may be a large table that every batch would bring along.
    """
    used: dict[torch.UntypedStorage, int] = {}
    for tensor in tensors:
        storage = tensor.untyped_storage()
        used[storage] = used.get(storage, 0) + tensor.nbytes
    numbers: dict[torch.UntypedStorage, int] = {}
    views = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        sent = tensor.clone() if 2 * used[storage] < storage.nbytes() else tensor
        number = numbers.setdefault(sent.untyped_storage(), len(numbers))
        offset = int(sent.storage_offset())
        views.append(_View(number, sent.dtype, offset, tuple(sent.shape), sent.stride()))
    return list(map(_bytes_of_storage, numbers)), views


def _bytes_of_storage(storage: torch.UntypedStorage) -> memoryview:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data


def _storage_of(memory: memoryview) -> torch.UntypedStorage:
    if not memory:  # which `frombuffer` refuses
        return torch.empty(0, device="cpu").untyped_storage()
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _read(sock: socket.socket, nbytes: int) -> bytearray:
    data = bytearray(nbytes)
    _read_into(sock, [memoryview(data)])
    return data


def _read_into(sock: socket.socket, memories: Sequence[memoryview]) -> None:
    """Fill the memories in few calls, since each call's return waits for the trainer's GIL."""
    unfilled = [memory for memory in reversed(memories) if memory]
    while unfilled:
        nbytes = sock.recvmsg_into(unfilled[: -_MAX_BUFFERS - 1 : -1], 0, socket.MSG_WAITALL)[0]
        if not nbytes:
            raise EOFError
        while unfilled and nbytes >= len(unfilled[-1]):
            nbytes -= len(unfilled.pop())
        if nbytes:
            unfilled[-1] = unfilled[-1][nbytes:]

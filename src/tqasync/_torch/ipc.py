"""Passes an object to another process, with the shared memory of its tensors, over one pipe.

Left to itself, multiprocessing serves each descriptor from a socket in a temporary folder. A
process that is killed leaves that folder behind, and what it had sent can no longer be read.
"""

import io
import os
import pickle
from multiprocessing import context, reduction
from multiprocessing.connection import Connection
from typing import Any

import torch

from tqasync._codec.images import image_of, is_image, parts_of


class _Descriptor:
    """A file descriptor, pickled as its index among those sent, and unpickled as its number."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return _Descriptor, (self._number,)

    def detach(self) -> int:
        return os.dup(self._number)


class _FdCollector:
    """Collects the descriptors that pickling meets.

    It poses as a process that is being spawned, which multiprocessing asks to pass descriptors.
    """

    DupFd = _Descriptor

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(os.dup(descriptor))
        return len(self.descriptors) - 1


class _Pickler(reduction.ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        """Send a CUDA tensor through the CPU. A jagged one is sent as its parts.

        Torch would lend the sender's memory, and make the receiver's stream wait for an event of
        the sender's: for ever, if the sender is killed first.

        An image is sent as its parts too, since Pillow would drop the alpha of its palette.
        """
        if is_image(value):
            return image_of, (parts_of(value),)
        if isinstance(value, torch.Tensor) and value.is_cuda and value.layout != torch.jagged:
            return torch.Tensor.to, (value.detach().cpu(), value.device)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, descriptors: list[int]) -> None:
        super().__init__(io.BytesIO(data))
        self._descriptors = descriptors

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        descriptors = self._descriptors
        return (lambda index: _Descriptor(descriptors[index])) if found is _Descriptor else found


def send(pipe: Connection, value: object) -> None:
    """Send a value and its descriptors. Nothing is sent of a value that cannot be pickled."""
    collector: Any = _FdCollector()
    context.set_spawning_popen(collector)
    try:
        data = _Pickler.dumps(value)
        pipe.send(len(collector.descriptors))
        for descriptor in collector.descriptors:
            reduction.send_handle(pipe, descriptor, os.getppid())
        pipe.send_bytes(data)
    finally:
        context.set_spawning_popen(None)
        _close(collector.descriptors)


def receive(pipe: Connection) -> Any:
    descriptors: list[int] = []
    try:
        descriptors.extend(reduction.recv_handle(pipe) for _ in range(pipe.recv()))
        return _Unpickler(pipe.recv_bytes(), descriptors).load()
    finally:
        _close(descriptors)


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)

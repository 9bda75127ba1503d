"""Simulates two GPUs, as far as the order of kernels and copies goes.

A kernel runs only once something waits for its stream. So whatever reads a tensor without that wait
finds the -1 that it was allocated with, every time.
"""

import threading
from contextlib import contextmanager, nullcontext

import torch


class Stream:
    def __init__(self, gpus, index):
        self.device = torch.device("cuda", index)
        self.kernels = []
        self._lock = threading.Lock()
        self._gpus = gpus

    def synchronize(self):
        self._gpus.waiting_threads.add(threading.current_thread())
        with self._lock:
            while self.kernels:
                self.kernels.pop(0)()


class SimulatedGpus:
    """Stands in for the streams of `torch.cuda`, in which each thread has its own current ones."""

    def __init__(self, monkeypatch):
        self.waiting_threads = set()
        self._defaults = [Stream(self, index) for index in range(2)]
        self._local = threading.local()
        self._tensor_types = [_tensor_type(self, index) for index in range(2)]
        replacements = {
            "is_initialized": lambda: True,
            "device_count": lambda: 2,
            "current_stream": self.current_stream,
            "default_stream": lambda device=0: self._defaults[_index_of(device)],
            "stream": self.stream,
            "device": nullcontext,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)

    def current_stream(self, device=0):
        index = _index_of(device)
        return vars(self._local).get(index, self._defaults[index])

    def set_stream(self, stream):
        vars(self._local)[stream.device.index] = stream

    @contextmanager
    def stream(self, stream):
        earlier = self.current_stream(stream.device)
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(earlier)

    def side_stream(self, index=0):
        return self.stream(Stream(self, index))

    def compute(self, values, index=0):
        """Launch a kernel on the current stream, and return the tensor that it will fill."""
        source = torch.as_tensor(values)
        memory = torch.full_like(source, -1)
        self.current_stream(index).kernels.append(lambda: memory.copy_(source))
        return memory.as_subclass(self._tensor_types[index])


def _index_of(device):
    return device if isinstance(device, int) else device.index


def _tensor_type(gpus, index):
    class CudaTensor(torch.Tensor):
        __module__ = "torch"
        is_cuda, is_cpu, device = True, False, torch.device("cuda", index)

        def numpy(self):
            raise TypeError("can't convert a CUDA tensor to numpy")

        def cpu(self):
            gpus.current_stream(index).synchronize()
            return self.as_subclass(torch.Tensor).clone()

        def tolist(self):
            return self.cpu().tolist()

        def clone(self):
            return gpus.compute(self.as_subclass(torch.Tensor), index)

        def __deepcopy__(self, memo):
            return self.clone()

        def __reduce_ex__(self, protocol):
            return self.cpu().__reduce_ex__(protocol)

    return CudaTensor

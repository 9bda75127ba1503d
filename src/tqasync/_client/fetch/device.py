"""Moves batches to pinned memory and on to a device, beside the training step."""

import logging
from typing import Any

import torch

from tqasync._client.fetch.containers import TensorMapper
from tqasync._codec.torch_private import dense_parts
from tqasync.errors import ConfigError

logger = logging.getLogger("tqasync.client.reading.device")


class DeviceMover:
    """Copies batches to pinned memory or to a device.

    Build it on the consumer's thread, whose current GPU is the one that "cuda" means.
    """

    def __init__(self, device: torch.device | str | int | None, pin_memory: bool) -> None:
        target = self.check(device)
        if target and target.type == "cuda" and target.index is None:
            target = torch.device("cuda", torch.cuda.current_device())
        self.device = None if target is None or target.type == "cpu" else target
        self._stream: Any = None
        if self.device and self.device.type == "cuda":
            self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        if pin_memory and not torch.cuda.is_available():
            logger.warning("pin_memory=True does nothing, since no CUDA device is available")
            pin_memory = False
        # Only from pinned memory does a copy overlap other work.
        self.pinned = pin_memory or self._stream is not None

    @staticmethod
    def check(device: torch.device | str | int | None) -> torch.device | None:
        """Parse a `device` argument, and refuse a device that this process does not have."""
        if device is None:
            return None
        try:
            target = (
                torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
            )
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"device={device!r} is not a device: {error}") from None
        if target.type == "cuda" and (target.index or 0) >= (count := torch.cuda.device_count()):
            raise ConfigError(f"device={device!r}, but this process sees {count} CUDA devices")
        return target

    @property
    def moves(self) -> bool:
        return self.pinned or self.device is not None

    def move(self, batch: Any) -> Any:
        """Return the batch, pinned or on the device. Call this on a spare thread.

        It copies on a side stream, and waits for only that stream.
        """
        if self._stream is None:
            return TensorMapper(self._move_tensor, self.device).map(batch)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            moved = TensorMapper(self._move_tensor, self.device).map(batch)
        self._stream.synchronize()
        return moved

    def record_stream(self, batch: Any) -> Any:
        """Tell the allocator that this thread's stream now uses the batch, and return the batch."""
        if self._stream is not None:
            current = torch.cuda.current_stream(self.device)

            def record(tensor: torch.Tensor) -> torch.Tensor:
                for part in dense_parts(tensor):
                    part.record_stream(current)
                return tensor

            TensorMapper(record, self.device).map(batch)
        return batch

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.pinned and tensor.is_cpu:
            if tensor.layout == torch.strided and not tensor.is_nested and 0 in tensor.stride():
                tensor = tensor.contiguous()  # torch cannot pin an expanded tensor
            tensor = tensor.pin_memory()  # itself, if it was read into pinned memory
        if self.device is None:
            return tensor
        return tensor.to(self.device, non_blocking=self._stream is not None)

"""Moves batches to pinned memory and on to a device, beside the training step."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase, is_non_tensor

from tqasync._codec.torch_private import JaggedOffsets, dense_parts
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
            return _map_tensors(batch, self._move_tensor, self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            moved = _map_tensors(batch, self._move_tensor, self.device)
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

            _map_tensors(batch, record, self.device)
        return batch

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.pinned and tensor.is_cpu:
            if tensor.layout == torch.strided and not tensor.is_nested and 0 in tensor.stride():
                tensor = tensor.contiguous()  # torch cannot pin an expanded tensor
            tensor = tensor.pin_memory()  # itself, if it was read into pinned memory
        if self.device is None:
            return tensor
        return tensor.to(self.device, non_blocking=self._stream is not None)


def _map_tensors(
    batch: Any, convert: Callable[[torch.Tensor], torch.Tensor], device: torch.device | None
) -> Any:
    """Rebuild a batch of any shape, with `convert` applied to each tensor.

    Jagged tensors that shared their offsets still do.
    """
    # New offsets, by the `id` of the tensor that defines the axis. Holding it reserves that `id`.
    moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def jagged(tensor: Any) -> torch.Tensor:
        has_gaps = tensor.lengths() is not None
        if tensor.device == device or (device is None and not tensor.is_cpu):
            # Already in place. Packing it here could run ahead of the kernels that compute it.
            for part in (tensor.values(), tensor.offsets(), tensor.lengths()):
                if part is not None:
                    convert(part)
            return tensor  # type: ignore[no-any-return]
        axis = tensor.lengths() if has_gaps else tensor.offsets()
        packed = tensor.contiguous()
        if id(axis) not in moved:
            moved[id(axis)] = axis, convert(packed.offsets())
        values, (_, offsets) = convert(packed.values()), moved[id(axis)]
        lengths = packed.offsets().diff()
        dim = [isinstance(size, int) for size in tensor.shape].index(False)
        return JaggedOffsets(offsets, int(lengths.min()), int(lengths.max())).jagged(values, dim)

    def visit(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return jagged(value) if value.layout == torch.jagged else convert(value)
        if is_non_tensor(value):
            return value
        if isinstance(value, TensorDictBase):
            rebuilt = value.empty(device=device) if device else value.empty()
            return rebuilt.update({key: visit(item) for key, item in value.items()})
        if isinstance(value, Mapping):
            return {key: visit(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [visit(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value

    return visit(batch)

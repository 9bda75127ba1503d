"""Applies a function to each tensor of a batch, in whatever containers a transform has put them."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from operator import is_
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_non_tensor, is_tensorclass
from torch.nn.utils.rnn import PackedSequence

from tqasync._codec.tensordict_private import tensordict_of, with_tensordict
from tqasync._codec.torch_private import JaggedOffsets

_ATOMS = (str, int, float, bytes, type(None))


class TensorMapper:
    """Rebuilds one batch with `convert` applied to each tensor, which brings it to `device`.

    Each container keeps its type and its other contents, and the given batch is not changed. What
    occurs twice is converted once, and jagged tensors that shared their offsets still do.
    """

    def __init__(
        self, convert: Callable[[torch.Tensor], torch.Tensor], device: torch.device | None
    ) -> None:
        self._convert = convert
        self._device = device
        # Each entry also holds the object whose `id` is its key, so that no other can get that id.
        self._results: dict[int, tuple[Any, Any]] = {}
        self._offsets: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def map(self, value: Any) -> Any:
        if isinstance(value, _ATOMS):
            return value
        if id(value) not in self._results:
            self._results[id(value)] = value, value  # for a container that holds itself
            self._results[id(value)] = value, self._rebuild(value)
        return self._results[id(value)][1]

    def _rebuild(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._map_jagged(value) if value.layout == torch.jagged else self._convert(value)
        if is_non_tensor(value) or isinstance(value, type):
            return value
        if is_tensorclass(value):
            return with_tensordict(value, self.map(tensordict_of(value)))
        if isinstance(value, TensorDictBase):
            return self._map_tensordict(value)
        if isinstance(value, Mapping):
            return self._map_mapping(value)
        if isinstance(value, list | tuple | deque):
            return self._map_sequence(value)
        if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
            return self._map_record(value)
        return value

    def _map_jagged(self, tensor: Any) -> Any:
        device, convert = self._device, self._convert
        if tensor.device == device or (device is None and not tensor.is_cpu):
            # Already in place. Packing it here could run ahead of the kernels that compute it.
            for part in (tensor.values(), tensor.offsets(), tensor.lengths()):
                if part is not None:
                    convert(part)
            return tensor
        # Packing a view with gaps makes new offsets each time, so its lengths identify its axis.
        axis = tensor.offsets() if tensor.lengths() is None else tensor.lengths()
        packed = tensor.contiguous()
        if id(axis) not in self._offsets:
            self._offsets[id(axis)] = axis, convert(packed.offsets())
        lengths = packed.offsets().diff().tolist() or [0]
        offsets = JaggedOffsets(self._offsets[id(axis)][1], min(lengths), max(lengths))
        dim = [isinstance(size, int) for size in tensor.shape].index(False)
        return offsets.jagged(convert(packed.values()), dim)

    def _map_tensordict(self, value: TensorDictBase) -> TensorDictBase:
        if isinstance(value, LazyStackedTensorDict):  # whose rows may differ in keys and shapes
            rows = map(self.map, value.tensordicts)
            return LazyStackedTensorDict(*rows, stack_dim=value.stack_dim)
        rebuilt = value.empty(device=self._device) if self._device else value.empty()
        return rebuilt.update({key: self.map(item) for key, item in value.items()})

    def _map_mapping(self, value: Mapping[Any, Any]) -> Any:
        """Copy a mapping with its attributes, such as the word ids of a tokenizer's output."""
        items = dict(value.items())
        if not (changes := self._changes(items)):
            return value
        if not isinstance(value, MutableMapping):
            with suppress(TypeError):
                return type(value)(items | changes)  # type: ignore[call-arg]
            return items | changes
        rebuilt = copy.copy(value)
        for name, attribute in getattr(rebuilt, "__dict__", {}).items():
            if type(attribute) is dict:  # in which it may keep its items
                vars(rebuilt)[name] = attribute.copy()
        for key, item in changes.items():
            rebuilt[key] = item
        return rebuilt

    def _map_sequence(self, value: list[Any] | tuple[Any, ...] | deque[Any]) -> Any:
        items = list(map(self.map, value))
        if all(map(is_, items, value)):
            return value
        if isinstance(value, PackedSequence):
            items[1] = value.batch_sizes  # which torch needs on the CPU
        if isinstance(value, tuple):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        rebuilt = copy.copy(value)
        rebuilt.clear()
        rebuilt.extend(items)
        return rebuilt

    def _map_record(self, value: Any) -> Any:
        """Copy a dataclass or a namespace. Its constructor is not called, and it may be frozen."""
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        names = {*(field.name for field in fields), *getattr(value, "__dict__", ())}
        if not (changes := self._changes({name: getattr(value, name, None) for name in names})):
            return value
        rebuilt = copy.copy(value)
        for name, item in changes.items():
            object.__setattr__(rebuilt, name, item)
        return rebuilt

    def _changes(self, items: dict[Any, Any]) -> dict[Any, Any]:
        """The results of those items that hold a tensor which `convert` replaces."""
        return {key: new for key, old in items.items() if (new := self.map(old)) is not old}

"""Copies a transform with its state, so that a call of the copy leaves the original as it was."""

import io
import pickle
from collections.abc import Callable
from functools import cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from tqasync._feeds.user_code import SharedState, UserCode, package_of

T = TypeVar("T")

_MOST_BYTES = 64 << 20
_TOO_LARGE = f"it holds over {_MOST_BYTES >> 20} MiB"
_CACHED_FUNCTION = type(cache(len))


def copy_with_state(value: T, transform: Callable[..., Any] | None) -> T:
    """A deep copy, which includes closures, and the globals that a user's functions name.

    The user's code is all that is not installed, and the package that defines `transform`.

    Raises:
        Exception: The value is large, cannot be pickled, or has state that a copy would share.
    """
    while isinstance(transform, partial):
        transform = transform.func
    buffer = _BoundedBuffer()
    code = UserCode(package_of(getattr(transform, "__module__", None)))
    pickler = _Pickler(buffer, code)
    pickler.dump(value)
    code.check_assignments()
    buffer.seek(0)
    copy: T = _Unpickler(buffer, pickler.shared).load()
    return copy


class _BoundedBuffer(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise pickle.PicklingError(_TOO_LARGE)
        return super().write(data)


class _Shared:
    """Marks a value that the copy takes as it is."""

    def __init__(self, value: object) -> None:
        self.value = value


class _Pickler(pickle.Pickler):
    """Pickles for this process alone, so code, classes and modules are passed by reference."""

    def __init__(self, buffer: io.BytesIO, code: UserCode) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self.shared: dict[int, object] = {}
        self._code = code
        self._namespaces: dict[int, dict[str, Any]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, _Shared):
            value = value.value
        elif isinstance(value, FunctionType):
            if value.__closure__ or self._code.defines(value):
                return None
        elif isinstance(value, type | ModuleType):
            self._code.check_shared(value)
        elif not isinstance(value, CodeType):
            return None
        self.shared[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._reduce_function(value)
        if isinstance(value, CellType):
            return CellType, (), (value.cell_contents,), None, None, _fill_cell
        if isinstance(value, _CACHED_FUNCTION) and self._code.defines(value):
            raise SharedState("it uses a cached function, whose results may hold state")
        if _pickled_bytes(value) > _MOST_BYTES:
            raise pickle.PicklingError(_TOO_LARGE)
        if package_of(type(value).__module__) in ("asyncio", "anyio"):  # nothing wakes a copy
            raise pickle.PicklingError(f"it holds a {type(value).__name__} of an event loop")
        if isinstance(getattr(type(value), "__del__", None), FunctionType):
            raise pickle.PicklingError(f"a copy of its {type(value).__name__} may free its files")
        return NotImplemented

    def _reduce_function(self, function: FunctionType) -> tuple[Any, ...]:
        namespace, named = function.__globals__, {}
        if self._code.defines(function):
            named = self._code.globals_of(function)
            namespace = self._namespaces.setdefault(id(namespace), dict(namespace))
        arguments = function.__code__, _Shared(namespace), None, None, function.__closure__
        state = named, function.__defaults__, function.__kwdefaults__, function.__dict__
        return FunctionType, arguments, state, None, None, _fill_function


class _Unpickler(pickle.Unpickler):
    def __init__(self, buffer: io.BytesIO, shared: dict[int, object]) -> None:
        super().__init__(buffer)
        self._shared = shared

    def persistent_load(self, key: int) -> object:
        return self._shared[key]


def _fill_cell(cell: CellType, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    named, function.__defaults__, function.__kwdefaults__, function.__dict__ = state
    function.__globals__.update(named)


def _pickled_bytes(value: Any) -> int:
    """The size of an array, known before its bytes are made. A tensor has its whole storage."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    return value.nbytes if isinstance(value, np.ndarray) else 0

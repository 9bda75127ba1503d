"""Copies a transform with its state, so that a call of the copy leaves the original as it was."""

import dis
import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

_MOST_BYTES = 64 << 20
_TOO_LARGE = f"it holds over {_MOST_BYTES >> 20} MiB"
_CONTAINERS = (list, dict, set, deque)


def copy_with_state(value: T, transform: Callable[..., Any] | None) -> T:
    """A deep copy, which includes closures, and the globals that a user's functions name.

    The user's code is that of `__main__` and of the package that defines `transform`.

    Raises:
        Exception: The value is large, cannot be pickled, or has state that a copy would share.
    """
    while isinstance(transform, partial):
        transform = transform.func
    buffer = _BoundedBuffer()
    pickler = _Pickler(buffer, {"__main__", _package(getattr(transform, "__module__", None))})
    pickler.dump(value)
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

    def __init__(self, buffer: io.BytesIO, packages: set[str]) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self.shared: dict[int, object] = {}
        self._packages = packages
        self._namespaces: dict[int, dict[str, Any]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, _Shared):
            value = value.value
        elif isinstance(value, FunctionType):
            if value.__closure__ or self._is_users(value.__globals__.get("__name__")):
                return None
        elif not isinstance(value, type | ModuleType | CodeType):
            return None
        if isinstance(value, type) and id(value) not in self.shared:
            for base in value.__mro__:
                if self._is_users(base.__module__) and _has_shared_state(base):
                    raise pickle.PicklingError(f"instances of {base.__name__} may share state")
        self.shared[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._reduce_function(value)
        if isinstance(value, CellType):
            return CellType, (), (value.cell_contents,), None, None, _fill_cell
        if isinstance(value, np.ndarray | torch.Tensor) and value.nbytes > _MOST_BYTES:
            raise pickle.PicklingError(_TOO_LARGE)
        if _package(type(value).__module__) in ("asyncio", "anyio"):  # a copy would never be woken
            raise pickle.PicklingError(f"it holds a {type(value).__name__} of an event loop")
        if isinstance(getattr(type(value), "__del__", None), FunctionType):
            raise pickle.PicklingError(f"a copy of its {type(value).__name__} may free its files")
        return NotImplemented

    def _reduce_function(self, function: FunctionType) -> tuple[Any, ...]:
        namespace, named = function.__globals__, {}
        if self._is_users(namespace.get("__name__")):
            names = {each.argval for each in _uses_of_globals(function.__code__)}
            named = {name: namespace[name] for name in names if name in namespace}
            namespace = self._namespaces.setdefault(id(namespace), dict(namespace))
        arguments = function.__code__, _Shared(namespace), None, None, function.__closure__
        state = named, function.__defaults__, function.__kwdefaults__, function.__dict__
        return FunctionType, arguments, state, None, None, _fill_function

    def _is_users(self, module: str | None) -> bool:
        return _package(module) in self._packages - {"", "tqasync"}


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


def _has_shared_state(kind: type) -> bool:
    """Whether a class has a container, or a method that names a global one or assigns a global."""
    for name, attribute in vars(kind).items():
        if isinstance(attribute, _CONTAINERS) and not (name.startswith("_") and name.endswith("_")):
            return True
        if isinstance(attribute, FunctionType):
            for use in _uses_of_globals(attribute.__code__):
                named = attribute.__globals__.get(use.argval)
                if use.opname == "STORE_GLOBAL" or isinstance(named, _CONTAINERS):
                    return True
    return False


def _uses_of_globals(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _uses_of_globals(constant)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]

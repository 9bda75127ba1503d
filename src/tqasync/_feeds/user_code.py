"""Tells a user's code from a library's, and finds state in the parts of it that cannot be copied.

Classes and modules are shared by a transform and its copy, and so is whatever their functions name.
"""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import torch

_METHODS = (FunctionType, staticmethod, classmethod)
_CONSTANTS = (NoneType, int, float, str, bytes, range, Enum, torch.dtype, torch.device)
_PACKAGES_OF_CONSTANTS = {"__future__", "_abc", "dataclasses", "logging", "pathlib", "re", "typing"}


class SharedState(Exception):
    """A call of a copy might change something that the original uses."""


class UserCode:
    """The code that is not installed, and that of one package which may be."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._checked: dict[int, object] = {}
        self._shared_names: set[str] = set()  # the attributes of the user's classes and modules
        self._assigned_names: set[str] = set()

    def defines(self, value: Any) -> bool:
        """Whether a function, class or module is the user's."""
        if isinstance(value, FunctionType):
            module = value.__globals__.get("__name__")
        else:
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        package = package_of(module)
        if package == "tqasync" or package in sys.stdlib_module_names:
            return False
        return package in ("__main__", self._package) or not _is_installed(package)

    def globals_of(self, function: FunctionType) -> dict[str, Any]:
        """The globals that a user's function names. What else it reaches is checked."""
        named, namespace = {}, function.__globals__
        for before, each in pairwise(_instructions(function.__code__)):
            if each.opname == "LOAD_GLOBAL" and each.argval in namespace:
                named[each.argval] = namespace[each.argval]
            elif each.opname == "STORE_GLOBAL":  # as where a model is loaded on the first call
                raise SharedState(f"{function.__qualname__} assigns the global {each.argval}")
            elif each.opname == "STORE_ATTR" and not _loads_self(before):
                self._assigned_names.add(each.argval)
            elif each.opname == "IMPORT_NAME":
                if each.argval not in sys.modules:
                    raise SharedState(f"{function.__qualname__} imports {each.argval!r}")
                self.check_shared(sys.modules[each.argval])
        return named

    def check_shared(self, value: Any) -> None:
        """Raise `SharedState` unless all that the user's code reaches from a value is constant."""
        if id(value) not in self._checked:
            self._checked[id(value)] = value
            for part in self._parts(value):
                self.check_shared(part)

    def check_assignments(self) -> None:
        """Raise `SharedState` if the functions seen so far may assign to a class or a module."""
        if names := self._assigned_names & self._shared_names:
            raise SharedState(f"it may assign {min(names)} of a class or a module")

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, type | ModuleType):
            return self._attributes(value) if self.defines(value) else ()
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            if not self.defines(value):  # a decorator's, perhaps
                return [each for each in cells if isinstance(each, FunctionType)]
            self._shared_names.update(vars(value))
            keywords = self.globals_of(value), value.__kwdefaults__ or {}, vars(value)
            return [*cells, value.__defaults__, *(tuple(each.values()) for each in keywords)]
        if isinstance(value, BuiltinFunctionType):
            return [value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, tuple | frozenset):
            return value
        is_constant = package_of(type(value).__module__) in _PACKAGES_OF_CONSTANTS
        if is_constant or isinstance(value, _CONSTANTS) or inspect.isdatadescriptor(value):
            return ()
        raise SharedState(f"a class or a module of it uses a shared {type(value).__name__}")

    def _attributes(self, owner: type | ModuleType) -> list[Any]:
        attributes = {
            name: value
            for name, value in vars(owner).items()
            if isinstance(value, _METHODS) or not (name.startswith("_") and name.endswith("_"))
        }
        self._shared_names.update(attributes)
        return [*attributes.values(), owner.__bases__ if isinstance(owner, type) else ()]


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_installed(package: str) -> bool:
    module = sys.modules.get(package)
    paths = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    return any({"site-packages", "dist-packages"} & set(Path(path).parts) for path in paths)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _loads_self(instruction: dis.Instruction) -> bool:
    names = instruction.argval  # since Python 3.13, one instruction may load two
    return (names[-1:] if isinstance(names, tuple) else (names,)) == ("self",)

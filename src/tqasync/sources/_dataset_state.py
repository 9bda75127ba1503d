"""Keeps what a dataset gives next from depending on whether it was sampled for a fingerprint."""

import io
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

_DEPTH = 4  # as from a `Subset` through a `ConcatDataset` to a dataset's transform
_MOST_ITEMS = 64  # that are looked at in one container
_MOST_OBJECTS = 4096


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class DatasetState:
    """The state, as of now, that reading a row may advance: random generators and counters.

    It covers the global generators, and what is found among the attributes of the dataset.
    """

    def __init__(self, dataset: object) -> None:
        held = _objects_within(dataset)
        self.has_iterator = any(
            isinstance(value, Iterator) and not isinstance(value, io.IOBase) for value in held[1:]
        )
        """Whether a read may take an item that cannot be put back."""

        torch = sys.modules.get("torch")
        owners = [random, np.random, torch and torch.default_generator, *held]
        self._generators = [generator for owner in owners if (generator := _as_generator(owner))]
        self._states = [generator.get_state() for generator in self._generators]
        self._numbers = [
            (attributes, name)
            for attributes in map(_attributes, held)
            for name, value in list(attributes.items())
            if type(value) is int
        ]
        self._first = self.numbers()

    def undo_draws(self) -> bool:
        """Put back every generator that has been drawn from, and say whether one has."""
        drawn = [
            (generator, state)
            for generator, state in zip(self._generators, self._states, strict=True)
            if not _is_equal(generator.get_state(), state)
        ]
        for generator, state in drawn:
            generator.set_state(state)
        return bool(drawn)

    def numbers(self) -> list[Any]:
        """The values of the attributes that were integers at first."""
        return [attributes.get(name) for attributes, name in self._numbers]

    def undo_counts(self, before: list[Any], after: list[Any]) -> None:
        """Put back the counters: the `numbers` that changed when a row was read once more.

        Any other number may say what a cache holds, and must stay true to it.
        """
        for (attributes, name), first, old, new in zip(
            self._numbers, self._first, before, after, strict=True
        ):
            if type(old) is type(new) is int and old != new:
                attributes[name] = first


def _objects_within(dataset: object) -> list[Any]:
    """A dataset, and the objects near it through attributes and small containers."""
    found, level = {id(dataset): dataset}, [dataset]
    for _ in range(_DEPTH):
        inner = (value for owner in level for value in _values(owner) if id(value) not in found)
        new = {id(value): value for value in islice(inner, _MOST_OBJECTS)}
        found, level = found | new, list(new.values())
    return list(found.values())


def _values(owner: Any) -> list[Any]:
    if type(owner) in (list, tuple):
        return list(owner[:_MOST_ITEMS])
    if type(owner) is dict:
        return list(islice(owner.values(), _MOST_ITEMS))
    return list(_attributes(owner).values())


def _attributes(owner: object) -> dict[str, Any]:
    """An instance's own attributes, found without running its code."""
    if issubclass(type(owner), type | ModuleType):
        return {}
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def _as_generator(owner: Any) -> _Generator | None:
    torch = sys.modules.get("torch")
    if isinstance(owner, random.SystemRandom):
        return None
    if owner is random or isinstance(owner, random.Random):
        return _Generator(owner.getstate, owner.setstate)
    if owner is np.random or isinstance(owner, np.random.RandomState):
        return _Generator(partial(owner.get_state, legacy=False), owner.set_state)
    if isinstance(owner, np.random.Generator):
        bits = owner.bit_generator
        return _Generator(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    if torch and isinstance(owner, torch.Generator):
        return _Generator(owner.get_state, owner.set_state)
    return None


def _is_equal(state: Any, other: Any) -> bool:
    if isinstance(state, dict):
        return all(_is_equal(value, other[name]) for name, value in state.items())
    return state == other if isinstance(state, tuple) else np.array_equal(state, other)

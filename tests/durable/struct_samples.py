"""Builds samples of stored structs from their types, with a distinct value in every attribute.

A sample holds a struct's encoded bytes, and the value that each attribute must have once those are
decoded. This module imports nothing of tqasync, so it runs against any release.
"""

import dataclasses
import json
from collections import abc
from itertools import count
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import msgspec
import numpy as np


class Attribute(NamedTuple):
    name: str
    type: Any
    required: bool


def is_struct(kind):
    if not isinstance(kind, type) or get_origin(kind):
        return False
    return issubclass(kind, msgspec.Struct) or dataclasses.is_dataclass(kind)


def attributes(kind):
    """The attributes of a msgspec struct or a dataclass, in their stored order."""
    if issubclass(kind, msgspec.Struct):
        fields = msgspec.structs.fields(kind)
        return [Attribute(field.name, field.type, field.required) for field in fields]
    types, missing = get_type_hints(kind), dataclasses.MISSING
    return [
        Attribute(field.name, types[field.name], field.default is field.default_factory is missing)
        for field in dataclasses.fields(kind)
    ]


def omits_defaults(annotation):
    """Whether a type is, or holds, a struct that stores no value which equals its default."""
    config = getattr(annotation, "__struct_config__", None)
    return config.omit_defaults if config else any(map(omits_defaults, get_args(annotation)))


def by_tag(union):
    return {kind.__struct_config__.tag: kind for kind in get_args(union)}


def label(kind):
    """Names a class in a sample. Only the table of renamed attributes refers to it."""
    return f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}"


def plain(value, convert=None):
    """A value as JSON, with its type where JSON has none. `convert` takes each item within it."""
    convert = convert or describe
    if isinstance(value, np.ndarray):
        return {"array": value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, bytes | bytearray):
        return {"bytes": value.decode()}
    if isinstance(value, dict):
        return {"items": [[describe(key), convert(item)] for key, item in value.items()]}
    if isinstance(value, set | frozenset):
        return {"set": [describe(item) for item in sorted(value)]}
    if isinstance(value, list | tuple):
        return [convert(item) for item in value]
    return value


def describe(value):
    """A value as JSON. A struct becomes its label, and its attributes by name and in order."""
    if not is_struct(kind := type(value)):
        return plain(value)
    values = {name: describe(getattr(value, name)) for name, _, _ in attributes(kind)}
    return {"struct": label(kind), "attributes": values}


class Builder:
    """Builds one variant of a struct.

    Variant n takes the nth choice of every literal and union, and makes only the nth boolean of
    each struct true, so that the variants together tell any two attributes apart. Variant None
    keeps the defaults and gives None where it may, but still builds each struct that omits its
    defaults, since those defaults are part of the format.
    """

    def __init__(self, variant):
        self.variant = variant
        self.variants_needed = 1
        self._numbers = count(101)

    def struct(self, kind):
        chosen = [
            attribute
            for attribute in attributes(kind)
            if attribute.required or self.variant is not None or omits_defaults(attribute.type)
        ]
        flags = [attribute.name for attribute in chosen if attribute.type is bool]
        true = self._choose([*flags, None])
        values = {
            name: name == true if name in flags else self._value(annotation, name)
            for name, annotation, _ in chosen
        }
        return kind(**values)

    def _choose(self, choices):
        self.variants_needed = max(self.variants_needed, len(choices))
        return choices[(self.variant or 0) % len(choices)]

    def _value(self, annotation, name):
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        number = next(self._numbers)
        if is_struct(annotation):
            return self.struct(annotation)
        if origin is Annotated:
            return f"{number:064x}" if name == "fingerprint" else self._value(arguments[0], name)
        if origin in (Union, UnionType):
            if self.variant is None and NoneType in arguments and not omits_defaults(annotation):
                return None
            choices = [argument for argument in arguments if argument is not NoneType]
            if all(map(is_struct, choices)):  # tagged ones, which have samples of their own
                return self.struct(choices[0])
            return self._value(self._choose(choices), name)
        if origin is Literal:
            return self._choose(arguments)
        if origin is np.ndarray:
            (scalar,) = get_args(arguments[-1])
            return np.array([number, 0], np.float32 if scalar is Any else scalar)
        if origin in (dict, abc.Mapping):
            return {self._value(arguments[0], name): self._value(arguments[1], name)}
        if origin in (tuple, list, set, frozenset):
            return origin(self._value(item, name) for item in arguments if item is not ...)
        text = f"{name}-{number}"
        scalars = {int: number, float: number + 0.5, bool: True, str: text, Any: text}
        return origin(text.encode()) if origin in (bytes, bytearray) else scalars[origin]


def samples_of(kind, encode):
    first = Builder(0)
    first.struct(kind)
    samples = {}
    for variant in [*range(first.variants_needed), None]:
        value = Builder(variant).struct(kind)
        samples[encode(value).hex()] = describe(value)
    return samples


def write_samples(path, kinds, encode):
    """Writes one line of JSON for each sample of these structs, which are given by their names."""
    with path.open("x") as file:
        for name, kind in kinds.items():
            for data, value in samples_of(kind, encode).items():
                sample = {"name": name, "value": value, "encoded": data}
                print(json.dumps(sample, separators=(",", ":")), file=file)

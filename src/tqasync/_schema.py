"""A partition's schema: field names, field types and declarations. It needs no torch."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct, field

from tqasync._formatting import show_value
from tqasync.errors import ConfigError

FieldKey: TypeAlias = str | tuple[str, ...]
"""A field as users name it: a TensorDict key, which may be nested."""

FieldKind: TypeAlias = Literal["dense", "ragged", "object"]
Basis: TypeAlias = Literal["empty", "values", "arrays", "stacked"]

_NESTED = "\x1f"

# Each of these holds every integer of so many bits.
_EXACT_BITS = {"float32": 24, "complex64": 24, "float64": 53, "complex128": 53, "int64": 63}


def field_name(key: FieldKey) -> str:
    """Flatten a key to the one string by which the controller knows the field."""
    if type(key) is str and key and _NESTED not in key:
        return key
    parts, pending = [], [key]
    while pending:  # with no recursion, since tuples may nest to any depth
        if isinstance(part := pending.pop(), tuple) and part:
            pending += reversed(part)
        elif isinstance(part, str) and part and _NESTED not in part:
            parts.append(part)
        else:
            given = show_value(part)
            raise ConfigError(f"a field's name is a string or a tuple of strings, not {given}")
    return _NESTED.join(map(str.__str__, parts))


def field_key(name: str) -> FieldKey:
    """The key that users know a field by: the inverse of `field_name`."""
    return tuple(name.split(_NESTED)) if _NESTED in name else name


def field_path(name: str) -> tuple[str, ...]:
    """The keys that lead to a field, the outermost first."""
    return tuple(name.split(_NESTED))


def field_keys(names: Collection[str]) -> tuple[FieldKey, ...]:
    return tuple(map(field_key, names) if _NESTED in "".join(names) else names)


def are_flat(keys: Iterable[object]) -> bool:
    """Whether each of these keys is its own name."""
    for key in keys:  # noqa: SIM110 - a generator would cost every put a microsecond
        if type(key) is not str or not key or _NESTED in key:
            return False
    return True


def show_field(name: str) -> str:
    return repr(field_key(name))


def show_shape(shape: tuple[int, ...]) -> str:
    return f"({', '.join('*' if size < 0 else str(size) for size in shape)})"


def dotted(name: str) -> str:
    """A field's name where it has to be a plain string: `("obs", "rgb")` is "obs.rgb"."""
    return name.replace(_NESTED, ".")


def is_within(name: str, parent: str) -> bool:
    """Whether the field `name` is nested in `parent`, at any depth."""
    return name.startswith(parent + _NESTED)


def parents_of(name: str) -> list[str]:
    """The fields that this one is nested in, the outermost first."""
    return list(accumulate(name.split(_NESTED)[:-1], lambda outer, key: outer + _NESTED + key))


def nested_in(parent: str, names: Sequence[str]) -> Sequence[str]:
    """Those of some sorted names that are nested in `parent`, at any depth."""
    first, past = parent + _NESTED, parent + chr(ord(_NESTED) + 1)
    return names[bisect_left(names, first) : bisect_left(names, past)]


class Field(Struct, frozen=True, array_like=True, gc=False):
    """The type of one field. `shape` is that of a row, with -1 on a ragged axis."""

    kind: FieldKind
    dtype: str = "object"
    shape: tuple[int, ...] = ()

    @property
    def axis(self) -> int:
        return self.shape.index(-1)

    def is_ragged_on(self, axis: int) -> bool:
        """Whether rows vary on this axis, which may count from the end."""
        return self.kind == "ragged" and axis in (self.axis, self.axis - len(self.shape))

    def __str__(self) -> str:
        if self.kind == "object":
            return "objects"
        return f"{self.kind} {self.dtype} rows of shape {show_shape(self.shape)}"


OBJECTS = Field("object")


class Inference(Struct, frozen=True, array_like=True, gc=False):
    """What a field's type was inferred from, and so how it may widen. A strict field has none.

    basis     the first rows were                          may widen          as objects
    empty     of length 0                                  to any type        empty lists
    values    Python's values, or a feed's NumPy columns   dtype and shape    numbers and lists
    arrays    a feed's tensors or arrays, one a row        dtype and shape    tensors
    stacked   tensors of a lazy stack                      shape              tensors
    """

    basis: Basis
    bits: int = 0
    """A bound on the size of the integers that an integer field has taken: 24, 53 or 64."""

    optional: bool = False
    """Whether the field holds objects, and is None in every row that lacks it."""

    @property
    def has_tensors(self) -> bool:
        return self.basis in ("arrays", "stacked")


def bits_of(largest: int) -> int:
    """A bound on integers up to this size: the 24 bits of a float32, 53, or else 64."""
    return 24 if largest <= 2**24 else 53 if largest <= 2**53 else 64


def holds(wide: str, narrow: str, bits: int) -> bool:
    """Whether the dtype `wide` holds every value of `narrow`, whose integers have these bits."""
    if narrow in (wide, "bool") or ("int" in narrow and bits <= _EXACT_BITS.get(wide, 0)):
        return True
    if narrow.startswith(("bfloat", "float8")):
        narrow = "float32"
    known = narrow in np.sctypeDict and wide in np.sctypeDict
    return known and ("int" in narrow) == ("int" in wide) and bool(np.can_cast(narrow, wide))


def may_widen(old: Field, inference: Inference | None, new: Field) -> bool:
    """Whether a field may take another type: one that changes no value that it has."""
    if inference is None or old == OBJECTS:
        return False
    if new == OBJECTS:
        return True
    if inference.basis == "empty":
        return new.kind == "ragged"
    shape = old.shape
    if old.kind == "dense" and new.kind == "ragged" and new.axis < len(shape):
        if shape[new.axis] >= 2**32:  # a cell could not hold the lengths of its rows
            return False
        shape = with_ragged_axis(shape, new.axis)
    return shape == new.shape and holds(new.dtype, old.dtype, inference.bits)


def with_ragged_axis(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], -1, *shape[axis + 1 :])


class Declaration(Struct, frozen=True):
    """What `declare` has said of a partition."""

    tasks: tuple[str, ...] = field(name="tasks", default=())
    ragged: dict[str, int] = field(name="ragged", default_factory=dict)
    dtypes: dict[str, str] = field(name="dtypes", default_factory=dict)
    producers: int | None = field(name="producers", default=None)
    capacity: int | None = field(name="capacity", default=None)
    max_staleness: int | None = field(name="max_staleness", default=None)
    groups_per_version: int | None = field(name="groups_per_version", default=None)
    keep_dropped: int | None = field(name="keep_dropped", default=None)
    on_stale: Literal["drop", "retry", "wait"] | None = field(name="on_stale", default=None)
    paced_by: str | None = field(name="paced_by", default=None)

    def is_trainer(self, task: str, *, grouped: bool) -> bool:
        """Whether a task is `paced_by`, or else samples groups, or is the only one."""
        return task == self.paced_by if self.paced_by else grouped or self.tasks == (task,)


class Schema(Struct, frozen=True):
    """All that a client needs to encode a put. No two schemas of a queue share a revision."""

    revision: int = field(name="revision", default=0)
    fields: dict[str, Field] = field(name="fields", default_factory=dict)
    declared: Declaration = field(name="declared", default=Declaration())
    inferred: dict[str, Inference] = field(name="inferred", default_factory=dict)
    widenings: tuple[dict[str, Field], ...] = field(name="widenings", default=())
    """For each write that widened some fields, the types that those had before.

    Stored bytes never change. A blob or a step notes its *generation*: how many of these writes
    there had been, which tells its types.
    """

    @property
    def generation(self) -> int:
        return len(self.widenings)

    @property
    def optional(self) -> set[str]:
        return {name for name, inference in self.inferred.items() if inference.optional}

    def has(self, fields: Mapping[str, Field], inferred: Mapping[str, Inference]) -> bool:
        """Whether a write of these types leaves the schema as it is."""
        if not fields.items() <= self.fields.items():
            return False
        return not (inferred or self.inferred) or inferred == self.inferred_among(fields)

    def inferred_among(self, names: Iterable[str]) -> dict[str, Inference]:
        own = self.inferred
        return {name: own[name] for name in names if name in own}

    def widened_by(self, fields: Mapping[str, Field]) -> dict[str, Field]:
        """The present types of the fields to which a write gives other ones."""
        own = self.fields
        return {name: own[name] for name, new in fields.items() if own.get(name, new) != new}

    def field_in(self, generation: int, name: str) -> Field:
        """The type that a field had in an earlier generation, or has now."""
        earlier = (types[name] for types in self.widenings[generation:] if name in types)
        return next(earlier, self.fields[name])

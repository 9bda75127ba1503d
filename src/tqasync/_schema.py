"""A partition's schema: field names, field types and declarations. It needs no torch."""

from collections.abc import Collection, Iterable
from typing import Literal, TypeAlias

from msgspec import Struct, field

from tqasync.errors import ConfigError

FieldKey: TypeAlias = str | tuple[str, ...]
"""A field as users name it: a TensorDict key, which may be nested."""

FieldKind: TypeAlias = Literal["dense", "ragged", "object"]

_NESTED = "\x1f"


def field_name(key: FieldKey) -> str:
    """Flatten a key to the one string by which the controller knows the field."""
    if type(key) is str and key and _NESTED not in key:
        return key
    if isinstance(key, str) and type(key) is not str:
        return field_name(str.__str__(key))
    if isinstance(key, tuple) and key:
        return _NESTED.join(map(field_name, key))
    raise ConfigError(f"a field's name is a string or a tuple of strings, not {key!r}")


def field_key(name: str) -> FieldKey:
    """The key that users know a field by: the inverse of `field_name`."""
    return tuple(name.split(_NESTED)) if _NESTED in name else name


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


def dotted(name: str) -> str:
    """A field's name where it has to be a plain string: `("obs", "rgb")` is "obs.rgb"."""
    return name.replace(_NESTED, ".")


def is_within(name: str, parent: str) -> bool:
    """Whether the field `name` is nested in `parent`, at any depth."""
    return name.startswith(parent + _NESTED)


def parents_of(name: str) -> list[str]:
    """The fields that this one is nested in, the outermost first."""
    return [name[:at] for at, letter in enumerate(name) if letter == _NESTED]


def leaves(wanted: str, names: Iterable[str]) -> list[str]:
    """The fields that asking for `wanted` selects: itself, or all that are nested in it."""
    return [name for name in names if name == wanted or is_within(name, wanted)]


class Field(Struct, frozen=True, array_like=True, gc=False):
    """The type of one field. `shape` is that of a row, with -1 on a ragged axis."""

    kind: FieldKind
    dtype: str = "object"
    shape: tuple[int, ...] = ()

    @property
    def axis(self) -> int:
        return self.shape.index(-1)

    def __str__(self) -> str:
        if self.kind == "object":
            return "objects"
        shape = ", ".join("*" if size < 0 else str(size) for size in self.shape)
        return f"{self.kind} {self.dtype} rows of shape ({shape})"


OBJECTS = Field("object")


class Declaration(Struct, frozen=True):
    """What `declare` has said of a partition."""

    tasks: tuple[str, ...] = field(name="tasks", default=())
    ragged: dict[str, int] = field(name="ragged", default_factory=dict)
    dtypes: dict[str, str] = field(name="dtypes", default_factory=dict)
    producers: int | None = field(name="producers", default=None)
    capacity: int | None = field(name="capacity", default=None)
    max_staleness: int | None = field(name="max_staleness", default=None)
    groups_per_version: int | None = field(name="groups_per_version", default=None)


class Schema(Struct, frozen=True):
    """All that a client needs to encode a put. No two schemas of a queue share a revision."""

    revision: int = field(name="revision", default=0)
    fields: dict[str, Field] = field(name="fields", default_factory=dict)
    declared: Declaration = field(name="declared", default=Declaration())

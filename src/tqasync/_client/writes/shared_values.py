"""The values that `shared=` gives every row of a put or of a group.

They are encoded as columns of one row, and stored in a blob of their own. Each row's cells then
point at the same bytes. A group's later puts name the blob that its first put stored.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from msgspec.structs import replace

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._codec.column_encoder import EncodedColumn
from tqasync._codec.encode import Encoded
from tqasync._codec.inputs import columns_of
from tqasync._schema import Field, is_within, show_field
from tqasync.errors import SchemaError

Shared: TypeAlias = Mapping[Any, Any]
"""A value for each of some fields."""


def shared_columns(shared: Shared) -> dict[str, Any]:
    """Check a `shared` argument, and return it as columns of one row."""
    checks.instance("shared", shared, Mapping, "a mapping from fields to values")
    return columns_of({key: [value] for key, value in shared.items()})[0]


class SharedFields:
    """The fields of one `shared` argument, and where a put has stored their values."""

    def __init__(self, names: Collection[str], *, of_group: bool = False) -> None:
        self.names = tuple(names)
        self.of_group = of_group
        self.stored: wire.SharedValues | None = None
        """How to name the values again. Only a group keeps their blob for that."""

        self.types: dict[str, Field] = {}  # with which they are stored

    def covers(self, name: str) -> bool:
        """Whether a field is one of these. A None is spread over the fields nested in it."""
        return name in self.names or any(is_within(name, own) for own in self.names)

    def check_apart(self, others: Collection[str]) -> None:
        """Refuse rows that have one of these fields themselves."""
        for name in self.names:
            for other in others:
                if other == name or is_within(other, name) or is_within(name, other):
                    has = "it" if other == name else f"field {show_field(other)}"
                    raise SchemaError(
                        f"field {show_field(name)} is shared, but this put has {has} too: "
                        "leave it out of one of the two"
                    )


@dataclass
class SharedPart:
    """The encoded values of some `SharedFields`, in one attempt at a write."""

    fields: SharedFields
    encoded: Encoded
    stored: wire.SharedValues | None

    @property
    def types(self) -> dict[str, Field]:
        return {name: column.field for name, column in self.encoded.columns.items()}

    def note_stored(self, blob: wire.StoredBlob, cells: bytearray) -> None:
        names, of_group = tuple(self.encoded.columns), self.fields.of_group
        self.stored = wire.SharedValues(blob.name, blob.nbytes, names, bytes(cells), True, of_group)

    def note_reply(self, reply: wire.WriteReply) -> None:
        """Remember a group's committed values, or forget those that the controller turns back."""
        fields, stored = self.fields, self.stored
        assert stored is not None
        if isinstance(reply, wire.Written):
            if stored.is_new and fields.of_group:
                fields.stored, fields.types = replace(stored, nbytes=0, is_new=False), self.types
        elif reply.schema.revision == self.encoded.form.schema.revision and fields.stored is stored:
            fields.stored = None


def split_shared(encoded: Encoded, shared: list[SharedFields]) -> tuple[Encoded, list[SharedPart]]:
    """Take the shared columns out of a write. Its `nbytes` keeps those yet to be stored."""
    own, parts, nbytes = dict(encoded.columns), [], encoded.nbytes
    for fields in shared:
        columns = {name: own.pop(name) for name in list(own) if fields.covers(name)}
        part = SharedPart(fields, Encoded(encoded.form, columns, 1, _nbytes(columns)), None)
        if fields.stored and fields.types == part.types:
            part.stored = fields.stored
            nbytes -= part.encoded.nbytes
        parts.append(part)
    return replace(encoded, columns=own, nbytes=nbytes), parts


def _nbytes(columns: dict[str, EncodedColumn]) -> int:
    return sum(len(buffer) for column in columns.values() for buffer in column.buffers)

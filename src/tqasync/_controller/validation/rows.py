"""Checks of writes and declarations. Every put passes through here, so the usual case is cheap."""

from math import prod

from tqasync import _wire as wire
from tqasync._controller.state.blobs import BlobRefCounts
from tqasync._controller.state.partition import Partition
from tqasync._controller.validation import values
from tqasync._controller.validation.values import malformed
from tqasync._limits import Limits
from tqasync._schema import Declaration, Field, Schema, field_key, parents_of, show_field

_NO_SCHEMA = Schema()
_MOST_AXES = 64  # NumPy's
_LONGEST_BLOB_NAME = 4096
_LARGEST_BLOB = 2**48


def header(limits: Limits, it: wire.WriteHeader, partition: Partition | None) -> None:
    rows, grouping = it.rows, it.grouping
    values.name(limits, "partition", it.partition)
    if rows > limits.max_rows:
        raise limits.too_large("max_rows", f"a write has {rows} rows", "put fewer at a time")
    if rows < 0 or it.nbytes < 0:
        raise malformed(f"a write has {rows} rows and {it.nbytes} bytes")
    values.number("a version", it.version)
    if it.batch_id:
        values.number("a batch's number", it.batch_id.number)
    schema = partition.schema if partition else _NO_SCHEMA
    if not it.fields.items() <= schema.fields.items():
        _new_fields(limits, it, schema)
    if it.ids is not None:
        if len(it.ids) != 8 * rows or it.keys is not None or grouping is not None:
            raise malformed("an update needs an id for each row, and no keys or groups")
        values.ids(it.ids, distinct=True)
    if it.keys is not None:
        if not rows == len(it.keys) == len(set(it.keys)):
            raise malformed("a write needs a key of its own for each row")
        values.names(limits, "key", it.keys)
    if isinstance(grouping, wire.FixedGroups):
        if len(grouping.keys) != rows:
            raise malformed("a write needs a group for each row")
        values.number("group_size", grouping.size, least=1)
        values.group_keys(limits, grouping.keys)


def write(limits: Limits, it: wire.Write, known: BlobRefCounts) -> None:
    rows, fields = it.header.rows, len(it.header.fields)
    if len(it.cells) != 16 * rows * fields:
        raise malformed(f"{len(it.cells)} bytes of cells describe {rows} rows of {fields} fields")
    stored = nbytes = 0
    for blob in it.blobs:
        within = 0 <= blob.offset <= blob.offset + blob.nbytes < _LARGEST_BLOB
        if blob.rows < 1 or not within or not 0 < len(blob.name) <= _LONGEST_BLOB_NAME:
            raise malformed(f"blob {blob.name[:40]!r} has {blob.rows} rows in {blob.nbytes} bytes")
        if not blob.shared and known.in_use(blob.name):
            raise malformed(f"blob {blob.name[:40]!r} belongs to an earlier write")
        stored += blob.rows
        nbytes += blob.nbytes
    if stored != (rows if fields else 0) or nbytes > it.header.nbytes:
        raise malformed("the blobs of a write do not add up to its rows and bytes")
    if it.tags is not None:
        if len(it.tags) != rows:
            raise malformed("a write needs tags for each row")
        values.tags(limits, it.tags)


def declaration(limits: Limits, it: Declaration, partition: Partition | None) -> None:
    values.names(limits, "task", it.tasks)
    old = (partition.schema if partition else _NO_SCHEMA).declared
    values.fields(limits, list({*old.ragged, *old.dtypes, *it.ragged, *it.dtypes}))
    values.names(limits, "dtype", it.dtypes.values())
    sensible(it)


def sensible(it: Declaration) -> None:
    for axis in it.ragged.values():
        values.number("a ragged axis", axis)
    values.number("max_staleness", it.max_staleness)
    for what in ("producers", "capacity", "groups_per_version"):
        values.number(what, getattr(it, what), least=1)


def _new_fields(limits: Limits, it: wire.WriteHeader, schema: Schema) -> None:
    """A field's first write fixes its type, for every later reader and writer."""
    everything = schema.fields | it.fields
    if len(everything) > limits.max_fields:
        what = f"partition {it.partition!r} would have {len(everything)} fields"
        raise limits.too_many("max_fields", what, "keep some together in one object field")
    values.names(limits, "field", it.fields)
    for name, field in it.fields.items():
        if not is_a_field(name, field):
            raise malformed(f"field {show_field(name)} has no possible type")
    if it.revision != schema.revision:
        return  # the writer will be sent the schema, and encode again
    for name, field in it.fields.items():
        axis = schema.declared.ragged.get(name)
        if (
            schema.fields.get(name, field) != field
            or schema.declared.dtypes.get(name, field.dtype) != field.dtype
            or (axis is not None and field.shape[axis:][:1] != (-1,))
        ):
            raise malformed(f"field {show_field(name)} disagrees with its partition's schema")
    if any(parent in everything for name in everything for parent in parents_of(name)):
        raise malformed("a field would hold both values and other fields")


def is_a_field(name: str, field: Field) -> bool:
    if not name or not all(field_key(name)):
        return False
    if field.kind == "object":
        return field == Field("object")
    open_axes = [size for size in field.shape if size < 0]
    return (
        field.dtype.isidentifier()
        and field.dtype != "object"
        and open_axes == ([-1] if field.kind == "ragged" else [])
        and len(field.shape) <= _MOST_AXES
        and abs(prod(filter(None, field.shape))) < 2**56
    )

"""Checks the arguments of a put or an update, and gathers them in a `WriteRequest`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import torch
from msgspec import Struct

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._client.writes.shared_values import Shared, SharedFields, shared_columns
from tqasync._codec.columns import PartialTable
from tqasync._codec.cuda_streams import Streams
from tqasync._codec.encode import Encoded, Encoder
from tqasync._codec.inputs import PLAIN_TABLES, Data, columns_of
from tqasync._codec.tags import encode_tags
from tqasync._codec.tensors import declared_name
from tqasync._schema import Declaration, FieldKey, field_name
from tqasync.errors import ConfigError, SchemaError

Tags: TypeAlias = Sequence[Mapping[str, Any] | None]
Versions: TypeAlias = int | Sequence[int]
"""The policy version of all rows of a put, or of each."""


class WriteRequest(Struct):
    """A put or an update, before it is encoded."""

    partition: str
    columns: dict[str, Any]
    rows: int
    tags: list[bytes | None] | None
    keys: list[str] | None = None
    ids: bytes | None = None
    consumes: wire.LeaseRef | None = None
    timeout: float | None = None
    grouping: wire.Grouping | None = None
    group_key: wire.GroupKey | None = None  # of the entered `Group` that puts the rows
    version: int | list[int] | None = None
    batch_id: wire.BatchId | None = None
    nbytes: int = 0  # known once it is encoded
    origin: wire.TaskKey | None = None  # the task whose stream yielded the updated rows
    provisional: bool = False  # a feed took its arrays' types from this batch alone
    absent: dict[str, list[int]] | None = None  # that of a `PartialTable`
    cuda_streams: Streams | None = None  # the caller's, from when encoding first needs them
    waits: bool = True  # for room; if not, it raises `Timeout`
    version_is_default: bool = False  # as in `WriteHeader`
    reserves: bool = False  # its room before it is stored, however small it is
    before_commit: Callable[[], object] | None = None  # may raise, just before the commit is sent
    needs_none: tuple[str, ...] = ()  # as the controller has said in a `Described`
    encoded: Encoded | None = None  # for the cached schema
    caller: wire.Caller | None = None
    shared: list[SharedFields] | None = None  # their `columns` have one row, which stands for all
    shared_values: list[wire.SharedValues] | None = None  # those of the commit that is being sent
    origin_step: int | None = None  # the step in which `origin` yielded the rows
    lineage: int | None = None  # of the work that made the rows, where that is known

    def share(self, columns: dict[str, Any], fields: SharedFields) -> None:
        """Give every row the values of these columns of one row."""
        fields.check_apart(self.columns)
        if self.rows and columns:
            self.columns, self.encoded = self.columns | columns, None
            if self.rows > 1 or fields.of_group:
                self.shared = [*(self.shared or ()), fields]


def declared_types(
    ragged: Iterable[FieldKey] | Mapping[Any, int] | None, dtypes: Mapping[Any, Any] | None
) -> Declaration:
    """Check the `ragged` and `dtypes` of `declare` or of a feed, and return what they declare."""
    if not isinstance(ragged, Mapping):
        ragged = dict.fromkeys(checks.list_of("ragged", ragged or ()), 0)
    if not isinstance(dtypes, Mapping | None):
        raise ConfigError(f"dtypes must map fields to dtypes, not be {dtypes!r}")
    return Declaration(
        ragged={
            field_name(key): checks.integer("a ragged axis", axis, least=-64)
            for key, axis in ragged.items()
        },
        dtypes={field_name(key): declared_name(dtype) for key, dtype in (dtypes or {}).items()},
    )


def checked_keys(keys: Sequence[str] | None) -> list[str] | None:
    if keys is None:
        return None
    names = keys.copy() if type(keys) is list else checks.list_of("keys", keys)
    for row, key in enumerate(names):
        if type(key) is not str or not key:
            names[row] = checks.name("a key", key)
    return names


def _unique_keys(keys: Sequence[str]) -> list[str] | None:
    names = checked_keys(keys)
    if names and len(set(names)) < len(names):
        key, times = Counter(names).most_common(1)[0]
        text = f"key {key!r} is repeated {times} times in one put: give each row its own"
        raise SchemaError(text)
    return names


def group_key(key: Any) -> wire.GroupKey:
    what = "a group's key"
    if hasattr(key, "__index__"):
        return checks.integer(what, key, least=-(2**63))
    return checks.name(what, key)


def _fixed_groups(groups: Sequence[str | int] | None, size: int | None) -> wire.FixedGroups:
    if groups is None or size is None:
        raise ConfigError("groups and group_size go together; for an unknown size, use tq.group")
    keys = map(group_key, groups if type(groups) is list else checks.list_of("groups", groups))
    return wire.FixedGroups(list(keys), checks.integer("group_size", size))


def put_request(
    partition: str,
    data: Data | None,
    keys: Sequence[str] | None,
    tags: Tags | None,
    timeout: float | None,
    groups: Sequence[str | int] | None,
    group_size: int | None,
    version: Versions | None,
    shared: Shared | None,
    encoder_of: Callable[[str], Encoder] | None = None,
) -> WriteRequest:
    """Check the arguments of a put, and build its write. `encoder_of` gives a partition's."""
    if type(partition) is not str or not partition:
        partition = checks.name("partition", partition)
    encoder = encoder_of(partition) if encoder_of else None
    request = build_request(partition, data, tags, keys, timeout, None, encoder)
    if groups is not None or group_size is not None:
        request.grouping = grouping = _fixed_groups(groups, group_size)
        if (given := len(grouping.keys)) != (rows := request.rows):
            raise SchemaError(f"groups needs a key for each of {rows} rows, but has {given}")
    if version is not None:
        request.version = _checked_versions(version, request.rows)
    if shared is not None:
        request.share(columns := shared_columns(shared), SharedFields(columns))
    return request


def _checked_versions(version: Any, rows: int) -> int | list[int]:
    """Check the version of a put's rows, or that of each. Equal ones come back as one."""
    if type(version) is not int and hasattr(version, "tolist"):
        is_scalar = (
            isinstance(version, torch.Tensor) and version.numel() == 1
        )  # as from a broadcast
        version = version.item() if is_scalar else version.tolist()
    if (
        type(version) is int
        or not isinstance(version, Sequence)
        or isinstance(version, str | bytes)
    ):
        return checks.integer("version", version, least=0)
    versions = [checks.integer("a version", each, least=0) for each in version]
    if len(versions) != rows:
        raise SchemaError(
            f"version needs one entry for each of {rows} rows, but has {len(versions)}"
        )
    return versions[0] if len(set(versions)) == 1 else versions


def build_request(
    partition: str,
    data: Data | None,
    tags: Tags | None,
    keys: Sequence[str] | None,
    timeout: float | None,
    rows: int | None = None,
    encoder: Encoder | None = None,
) -> WriteRequest:
    """Build a write, and check that data, tags, keys and updated `rows` agree in number.

    Data that matches a form of the `encoder` is checked and encoded in one pass.
    """
    keys = None if keys is None else _unique_keys(keys)
    is_list = tags is None or type(tags) is list
    if not is_list and (isinstance(tags, Mapping | str) or not isinstance(tags, Iterable)):
        raise SchemaError("tags must be a list with one dict per row")
    encoded, count = None, None
    if encoder and data is not None and type(data) in PLAIN_TABLES:
        encoded = encoder.encode_now(columns := dict(data.items()))
    if encoded:
        count = encoded.rows
    else:
        columns, count = columns_of(data)
    limit = None if timeout is None else checks.seconds("timeout", timeout)
    row_tags = None if tags is None else encode_tags(tags)
    if (
        not count
        or (rows is not None and rows != count)
        or (keys is not None and len(keys) != count)
        or (row_tags is not None and len(row_tags) != count)
    ):
        count = _agreed_rows(partition, rows, count, keys, row_tags)
        columns = columns if count else {}
    request = WriteRequest(partition, columns, count, row_tags, keys, None, None, limit)
    request.encoded = encoded
    if type(data) is PartialTable:
        request.absent = data.absent
    return request


def _agreed_rows(
    partition: str, meta: int | None, data: int | None, keys: Sized | None, tags: Sized | None
) -> int:
    """The number of rows that all the given parts of a write have."""
    counts = {
        "meta": meta,
        "data": data,
        "keys": None if keys is None else len(keys),
        "tags": None if tags is None else len(tags),
    }
    agreed = set(counts.values()) - {None}
    if len(agreed) != 1:
        listed = ", ".join(f"{what} has {n}" for what, n in counts.items() if n is not None)
        raise SchemaError(
            f"a write to partition {partition!r} needs one entry per row everywhere, but {listed}"
            if agreed
            else f"a put to partition {partition!r} needs data, keys or tags"
        )
    return agreed.pop() or 0

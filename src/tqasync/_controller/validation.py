"""Validates messages: refuses those that are malformed or pass a limit, before a handler acts.

Every request gets `check_request`, and then the check that its route names. Applying a fact must
not fail half-way, so handlers take for granted whatever is checked here. Every put passes through
here, so the usual case is cheap.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from msgspec import DecodeError, msgpack

from tqasync import _wire as wire
from tqasync._controller.sessions import Session
from tqasync._controller.state import Ledger, Partition
from tqasync._limits import Limits
from tqasync._schema import (
    OBJECTS,
    Declaration,
    Field,
    Inference,
    Schema,
    field_key,
    may_widen,
    parents_of,
    show_field,
)
from tqasync.errors import ConfigError, NotFound, abandoned

TAGS = msgpack.Decoder(dict[str, Any])
_FLAT_TAGS = msgpack.Decoder(dict[str, str | float | bool | None])
_NO_SCHEMA = Schema()
_CELL_BYTES = 4 * wire.CELL_WORDS
_MOST_AXES = 64  # NumPy's
_LONGEST_BLOB_NAME = 4096
_LARGEST_BLOB = 2**48


def check_request(limits: Limits, session: Session, request: wire.RpcRequest) -> None:
    """Check that a client may make a request now, and check its timeout and its partition."""
    if session.backlog <= limits.max_backlog:
        session.requests_over_backlog = 0
    else:
        session.requests_over_backlog += 1
        if isinstance(request, wire.LOOKUPS):
            raise limits.too_much_unread(session.backlog)
    if request.id in session.holds:
        raise malformed(f"its id {request.id} is that of a call under way")
    if len(session.holds) >= limits.max_requests and wire.starts_work(request):
        raise limits.too_many_requests()
    if (timeout := request.timeout) is not None:
        check_seconds("timeout", timeout)
    if (partition := request.partition) is not None:
        check_name(limits, "partition", partition)


def check_header(ledger: Ledger, request: wire.Reserve | wire.Write) -> None:
    limits, header = ledger.limits, request.header
    rows, grouping = header.rows, header.grouping
    if (partition := ledger.partitions.get(header.partition)) is None:
        check_name(limits, "partition", header.partition)
    if rows > limits.max_rows:
        raise limits.too_large("max_rows", f"a write has {rows} rows", "put fewer at a time")
    if rows < 0 or header.nbytes < 0:
        raise malformed(f"a write has {rows} rows and {header.nbytes} bytes")
    if (version := header.version) is not None:
        if isinstance(version, int):
            check_number("a version", version)
        elif len(version) != rows or not all(0 <= each < 2**63 for each in version):
            raise malformed("a write needs one version, or one for each row")
    if header.batch_id:
        check_number("a batch's number", header.batch_id.number)
    schema = partition.schema if partition else _NO_SCHEMA
    if not schema.has(header.fields, header.inferred):  # else its first write has been checked
        _check_new_fields(limits, header, schema)
    if header.ids is not None:
        if len(header.ids) != 8 * rows or header.keys is not None or grouping is not None:
            raise malformed("an update needs an id for each row, and no keys or groups")
        check_ids(header.ids, distinct=True)
        _check_lineage(ledger, header.lineage)
    elif ledger.replaced_at:
        _check_not_abandoned(ledger, header)
    if header.keys is not None:
        if not rows == len(header.keys) == len(set(header.keys)):
            raise malformed("a write needs a key of its own for each row")
        check_names(limits, "key", header.keys)
    if header.absent or header.no_default:
        absent = header.absent or {}
        within = all(0 <= row < rows for each in absent.values() for row in each)
        if not (within and set(header.no_default) <= absent.keys() <= header.fields.keys()):
            raise malformed("the absent values of a write are not among its rows and fields")
    if type(grouping) is wire.FixedGroups:
        if len(grouping.keys) != rows:
            raise malformed("a write needs a group for each row")
        check_number("group_size", grouping.size, least=1)
        check_group_keys(limits, grouping.keys)


def check_write(ledger: Ledger, request: wire.Write) -> None:
    check_header(ledger, request)
    rows, fields = request.header.rows, len(request.header.fields)
    stored = nbytes = 0
    if request.shared:
        _check_shared(ledger, request, request.shared)
        fields -= sum(len(values.fields) for values in request.shared)
        nbytes = sum(values.nbytes for values in request.shared)
    if len(request.cells) != _CELL_BYTES * rows * fields:
        raise malformed(
            f"{len(request.cells)} bytes of cells describe {rows} rows of {fields} fields"
        )
    for blob in request.blobs:
        within = 0 <= blob.offset <= blob.offset + blob.nbytes < _LARGEST_BLOB
        if blob.rows < 1 or not within or not 0 < len(blob.name) <= _LONGEST_BLOB_NAME:
            raise malformed(f"blob {blob.name[:40]!r} has {blob.rows} rows in {blob.nbytes} bytes")
        if not blob.shared and ledger.blobs.in_use(blob.name):
            raise malformed(f"blob {blob.name[:40]!r} belongs to an earlier write")
        stored += blob.rows
        nbytes += blob.nbytes
    if stored != (rows if fields else 0) or nbytes > request.header.nbytes:
        raise malformed("the blobs of a write do not add up to its rows and bytes")
    if request.tags is not None:
        if len(request.tags) != rows:
            raise malformed("a write needs tags for each row")
        check_tags(ledger.limits, request.tags)


def _check_shared(ledger: Ledger, request: wire.Write, shared: list[wire.SharedValues]) -> None:
    header, names = request.header, [name for values in shared for name in values.fields]
    if len(set(names)) < len(names) or not set(names) <= header.fields.keys():
        raise malformed("the shared fields of a write are not among its fields")
    if not header.rows or header.ids is not None or header.batch_id:
        raise malformed("only a put of rows has shared fields")
    blobs = [values.blob for values in shared] + list({blob.name for blob in request.blobs})
    for values in shared:
        name, fields = values.blob, len(values.fields)
        most = _LARGEST_BLOB if values.is_new else 1
        if not (0 < len(name) <= _LONGEST_BLOB_NAME and 0 <= values.nbytes < most):
            raise malformed(f"blob {name[:40]!r} has shared values in {values.nbytes} bytes")
        if not fields or len(values.cells) != _CELL_BYTES * fields:
            raise malformed(f"{len(values.cells)} bytes of cells describe {fields} shared fields")
        if blobs.count(name) > 1 or (values.is_new and ledger.blobs.in_use(name)):
            raise malformed(f"blob {name[:40]!r} belongs to an earlier write")


def check_settle(ledger: Ledger, request: wire.Settle) -> None:
    check_ids(request.ids)


def _check_lineage(ledger: Ledger, lineage: int | None) -> None:
    """Refuse ids from before a restore, since they may now name other rows."""
    if lineage is not None and lineage != ledger.lineage:
        if lineage < ledger.replaced_at:
            raise abandoned("these rows have gone")
        raise NotFound("these rows are from before a checkpoint was restored; find them again")


def _check_not_abandoned(ledger: Ledger, header: wire.WriteHeader) -> None:
    """Refuse rows that were made before a replacing restore.

    A put that neither consumes rows nor is in an entered group may show that only by its version,
    with which its rows would pass for fresh ones.
    """
    if header.lineage is not None and header.lineage < ledger.replaced_at:
        raise abandoned(f"rows that were made before that cannot go into {header.partition!r}")
    highest, version = ledger.abandoned_versions.get(header.partition), header.version
    is_judged = header.consumes or type(header.grouping) is int or header.version_is_default
    if highest and version is not None and not is_judged:
        partition = ledger.partitions[header.partition]
        is_bounded = partition.schema.declared.max_staleness is not None
        version = max(version, default=0) if isinstance(version, list) else version
        if is_bounded and partition.version < version <= highest:
            raise abandoned(
                f"{partition} is at version {partition.version}, and takes no rows of version "
                f"{version} until that is set again"
            )


def check_locate(ledger: Ledger, request: wire.Locate) -> None:
    _check_lineage(ledger, request.lineage)
    check_ids(request.ids)
    check_fields(ledger.limits, request.fields)


def check_find(ledger: Ledger, request: wire.Find) -> None:
    check_names(ledger.limits, "key", request.keys)
    check_number("limit", request.limit)
    check_fields(ledger.limits, request.fields)
    check_nesting(ledger.limits, "the tags in `where`", request.where)


def check_clear(ledger: Ledger, request: wire.Clear) -> None:
    _check_lineage(ledger, request.lineage)
    check_ids(request.ids, distinct=True)


def check_seal(ledger: Ledger, request: wire.Seal) -> None:
    if request.producer:
        check_name(ledger.limits, "producer", request.producer)


def check_group(ledger: Ledger, request: wire.OpenGroup | wire.DropGroup) -> None:
    check_group_keys(ledger.limits, [request.key])
    if isinstance(request, wire.OpenGroup):
        check_number("a group's reserve", request.reserve)
        check_seconds("deadline", request.deadline)


def check_version(ledger: Ledger, request: wire.SetVersion | wire.WaitVersion) -> None:
    check_number("a version", request.version)


def check_set_version(ledger: Ledger, request: wire.SetVersion) -> None:
    check_version(ledger, request)
    if request.lineage is not None and request.lineage < ledger.replaced_at:
        raise abandoned("a step from before that cannot set a version: resume the stream first")


def check_restore(ledger: Ledger, request: wire.Restore) -> None:
    check_names(ledger.limits, "blob", request.blobs)
    if any(map(ledger.blobs.in_use, request.blobs or ())):
        raise malformed("a blob to restore belongs to an earlier write")


def check_declare(ledger: Ledger, request: wire.Declare) -> None:
    _check_declaration(ledger.limits, request.declaration, ledger.partitions.get(request.partition))


def _check_declaration(limits: Limits, declared: Declaration, partition: Partition | None) -> None:
    check_names(limits, "task", declared.tasks)
    if declared.paced_by is not None:
        check_name(limits, "task", declared.paced_by)
    old = (partition.schema if partition else _NO_SCHEMA).declared
    fields = {*old.ragged, *old.dtypes, *declared.ragged, *declared.dtypes}
    check_fields(limits, list(fields))
    check_names(limits, "dtype", declared.dtypes.values())
    check_declared_numbers(declared)


def check_declared_numbers(declared: Declaration) -> None:
    """Check a declaration's numbers, whatever the limits. Checkpoints are checked so too."""
    for axis in declared.ragged.values():
        check_number("a ragged axis", axis, least=-_MOST_AXES)
    check_number("max_staleness", declared.max_staleness)
    for what in ("producers", "capacity", "groups_per_version", "keep_dropped"):
        check_number(what, getattr(declared, what), least=1)


def _check_new_fields(limits: Limits, header: wire.WriteHeader, schema: Schema) -> None:
    """Check a write that adds fields to the schema, or widens some."""
    everything = schema.fields | header.fields
    if len(everything) > limits.max_fields:
        what = f"partition {header.partition!r} would have {len(everything)} fields"
        raise limits.too_many("max_fields", what, "keep some together in one object field")
    check_names(limits, "field", header.fields)
    for name, field in header.fields.items():
        if not is_valid_field(name, field):
            raise malformed(f"field {show_field(name)} has no possible type")
    for name, inference in header.inferred.items():
        if name not in header.fields or not is_valid_inference(header.fields[name], inference):
            raise malformed(f"field {show_field(name)} cannot have been inferred so")
    if header.revision != schema.revision:
        return  # the writer will be sent the schema, and encode again
    for name, field in header.fields.items():
        axis, old = schema.declared.ragged.get(name), schema.fields.get(name, field)
        if (
            (old != field and not may_widen(old, schema.inferred.get(name), field))
            or (name in header.inferred and _is_strict(schema, name))
            or schema.declared.dtypes.get(name, field.dtype) != field.dtype
            or (axis is not None and not field.is_ragged_on(axis))
        ):
            raise malformed(f"field {show_field(name)} disagrees with its partition's schema")
    if has_nested_values(everything):
        raise malformed("a field would hold both values and other fields")


def _is_strict(schema: Schema, name: str) -> bool:
    return schema.fields.get(name, OBJECTS) != OBJECTS and name not in schema.inferred


def is_valid_inference(field: Field, inference: Inference) -> bool:
    if inference.optional:
        return field == OBJECTS
    return inference.basis != "empty" or field.kind == "ragged"


def has_nested_values(fields: Collection[str]) -> bool:
    """Whether one of these fields is also the parent of another."""
    return any(parent in fields for name in fields for parent in parents_of(name))


def is_valid_field(name: str, field: Field) -> bool:
    """Whether a writer could have produced this name and type."""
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
        and abs(math.prod(filter(None, field.shape))) < 2**56
    )


def check_join(ledger: Ledger, request: wire.Join) -> None:
    if not request.stream:
        raise malformed("a stream has no id")
    _check_task(ledger.limits, request.task, request.config)
    _check_params(ledger.limits, request.params, request.config)
    if request.loaded:
        check_watermark(request.loaded)


def check_seek(ledger: Ledger, request: wire.Seek) -> None:
    _check_task(ledger.limits, request.task, request.config)
    _check_params(ledger.limits, wire.ConsumerParams(request.rank_id, prefetch=0), request.config)
    check_watermark(request.mark)


def check_seek_all(ledger: Ledger, request: wire.SeekAll) -> None:
    for saved in request.tasks:
        if saved.task[0] != request.partition:
            raise malformed("a feed's state names a task of another partition")
        check_seek(ledger, wire.Seek(request.id, saved.task, saved.config, (0, 0), saved.mark))


def check_watermark(mark: wire.Watermark) -> None:
    counts = (mark.steps, mark.rows, mark.digest, mark.reach, mark.recipe, mark.batch, mark.base)
    if not (all(0 <= count < 2**62 for count in counts) and math.isfinite(mark.cursor)):
        raise malformed(f"no stream has been at position {mark}")
    if mark.feed:
        for reweight in mark.feed.reweights or ():
            check_number("the batch of a saved reweight", reweight.batch)
            _check_weights(reweight.weights)


def _check_ranks(limits: Limits, count: int) -> None:
    if count > limits.max_ranks:
        raise limits.too_large("max_ranks", f"a task has {count} ranks", "use fewer")


def check_config_numbers(config: wire.TaskConfig) -> None:
    """Check a configuration's numbers, whatever the limits. Checkpoints are checked so too."""
    for what in (
        "batch_size", "micro_batch_size", "dp_size", "replicas", "max_deliveries", "max_tokens",
        "mini_batches", "passes", "align",
    ):  # fmt: skip
        check_number(what, getattr(config, what), least=1)
    if config.batch_size % (config.micro_batch_size or 1):
        raise malformed("micro_batch_size does not divide batch_size")
    if config.mini_batches > config.batch_size or config.mini_steps > wire.MAX_MINI_STEPS:
        raise malformed("it has too many mini-steps")
    if not config.ranked and (config.lockstep or config.replicas != 1):
        raise malformed("a stream without a rank has a dp_size or replicas")


def check_pacing(
    partition: Partition,
    declared: Declaration,
    name: str,
    config: wire.TaskConfig,
    *,
    grouped: bool,
) -> None:
    """Check that a task suits `groups_per_version` and `on_stale`, which need one trainer."""
    limit, on_stale = declared.groups_per_version, declared.on_stale
    if declared.is_trainer(name, grouped=grouped):
        if grouped and limit is not None and config.step_size > limit:
            raise ConfigError(
                f"a step of task {name!r} needs {config.step_size} groups, but {partition} has "
                f"groups_per_version={limit}: raise that, or lower batch_size"
            )
        if on_stale == "wait" and config.sampler != "group":
            raise ConfigError(
                f"{partition} has on_stale='wait', which chooses the groups of each step, so task "
                f"{name!r} needs sampler='group', not {config.sampler!r}"
            )
    is_selective = on_stale in ("retry", "wait")
    if declared.paced_by or not (limit or is_selective):
        return
    what = f"on_stale={on_stale!r}" if is_selective else "groups_per_version"
    counts = f"{partition} has {what}, which counts the groups of one task"
    advice = "name the trainer with declare(paced_by=...)"
    others = {key[1]: task.grouped for key, task in partition.tasks.items() if key[1] != name}
    if grouped and any(others.values()):
        other = min(other for other, is_grouped in others.items() if is_grouped)
        raise ConfigError(f"{counts}, but both {name!r} and {other!r} sample groups: {advice}")
    if is_selective and not grouped and declared.tasks != (name,):
        if not declared.tasks:
            raise ConfigError(f"{counts}, and {name!r} may or may not be that one: {advice}")
        if not any(others.get(other, True) for other in declared.tasks if other != name):
            raise ConfigError(f"{counts}, but none of its tasks samples groups: {advice}")


def _check_task(limits: Limits, key: wire.TaskKey, config: wire.TaskConfig) -> None:
    check_name(limits, "partition", key[0])
    check_name(limits, "task", key[1])
    check_number("epoch", key[2])
    check_fields(limits, config.fields)
    check_name(limits, "sampler", config.sampler)
    check_names(limits, "tag", config.tags)
    check_nesting(limits, "sampler_options", config.sampler_options)
    if config.balance is not None:
        check_name(limits, "field", config.balance)
    check_config_numbers(config)
    _check_ranks(limits, config.shares * (config.replicas or 1))
    if config.step_size > limits.max_rows:
        raise limits.too_large(
            "max_rows", f"a step has {config.step_size} rows", "lower batch_size"
        )
    if (rows := config.step_size * config.passes) > limits.max_rows:
        raise limits.too_large("max_rows", f"a step's passes have {rows} rows", "lower passes")


def _check_params(limits: Limits, params: wire.ConsumerParams, config: wire.TaskConfig) -> None:
    counts = (config.dp_size if config.ranked else 1, config.replicas)
    for index, count in zip(params.rank_id, counts, strict=True):
        if not 0 <= index < (count or 2**63):
            raise malformed(f"rank {params.rank_id} is not one of its task's")
    check_number("prefetch", params.prefetch)
    check_number("max_steps", params.max_steps)
    check_number("max_unacked", params.max_unacked, least=1)
    check_seconds("max_wait", params.max_wait)
    check_seconds("lease_timeout", params.lease_timeout)
    if params.lease_timeout is not None and (config.ranked or config.replicas != 1):
        raise malformed("a rank has a lease_timeout")
    if params.prefetch > limits.max_prefetch:
        what = f"a stream prefetches {params.prefetch} steps"
        raise limits.too_large("max_prefetch", what, "lower prefetch")


def check_open_feed(ledger: Ledger, request: wire.OpenFeed) -> None:
    check_names(ledger.limits, "a feed's name", [request.run, *filter(None, [request.key])])
    declared = request.params.declaration(request.tasks)
    _check_declaration(ledger.limits, declared, ledger.partitions.get(request.partition))
    _check_feed_params(request.params)


def check_admit_batch(ledger: Ledger, request: wire.AdmitBatch) -> None:
    check_number("a batch's number", request.number)
    check_number("the known reweights", request.known_reweights)


def check_reweight_feed(ledger: Ledger, request: wire.ReweightFeed) -> None:
    _check_weights(request.weights)


def _check_weights(weights: tuple[float, ...]) -> None:
    if not (all(0 <= weight <= 1 for weight in weights) and math.isclose(sum(weights), 1)):
        raise malformed("a blend's weights do not add up to 1")


def check_get_recipe(ledger: Ledger, request: wire.GetRecipe) -> None:
    check_watermark(request.mark)


def check_open_catalog(ledger: Ledger, request: wire.OpenCatalog) -> None:
    check_names(ledger.limits, "dataset", request.datasets)
    for dataset in request.datasets.values():
        _check_feed_params(dataset.params)
        _check_declaration(ledger.limits, dataset.params.declaration(()), None)


def _check_feed_params(params: wire.FeedParams) -> None:
    check_number("a feed's buffer", params.buffer)
    check_number("a feed's ahead", params.ahead, least=1)


def check_begin_pass(ledger: Ledger, request: wire.BeginPass) -> None:
    check_watermark(request.saved or wire.Watermark())
    check_name(ledger.limits, "task", request.task)
    check_number("epoch", request.epoch)
    check_number("start", request.start)
    dp_rank, replica = request.rank_id
    if not (0 <= dp_rank < request.dp_size and 0 <= replica < request.replicas):
        raise malformed(f"rank {request.rank_id} is not one of its pass's")
    _check_ranks(ledger.limits, request.dp_size * request.replicas)


# Values that many requests share


def malformed(what: str) -> ConfigError:
    return ConfigError(f"a request is malformed: {what}")


def check_number(what: str, value: int | None, *, least: int = 0) -> None:
    if value is not None and not least <= value < 2**63:
        raise malformed(f"{what} is {value}")


def check_seconds(what: str, value: float | None) -> None:
    if value is not None and not 0 <= value < math.inf:
        raise malformed(f"{what} is {value} seconds")


def check_name(limits: Limits, what: str, value: str) -> None:
    if not value:
        raise malformed(f"{what} is empty")
    if len(value) > limits.max_name_length:
        raise limits.too_large(
            "max_name_length", f"{what} {value[:40]!r}... has {len(value)} characters", "shorten it"
        )


def check_names(limits: Limits, what: str, values: Iterable[str] | None) -> None:
    longest = limits.max_name_length
    for value in values or ():
        if not 0 < len(value) <= longest:
            check_name(limits, what, value)


def check_fields(limits: Limits, wanted: Sequence[str] | None) -> None:
    if wanted and len(wanted) > limits.max_fields:
        raise limits.too_large("max_fields", f"a call names {len(wanted)} fields", "name fewer")
    check_names(limits, "field", wanted)


def check_group_keys(limits: Limits, keys: Iterable[wire.GroupKey]) -> None:
    check_names(limits, "group key", [key for key in keys if isinstance(key, str)])


def check_ids(data: bytes | None, *, distinct: bool = False) -> None:
    """Check packed row ids. With `distinct`, only the marker that skips a row may repeat."""
    if data is None:
        return
    if len(data) % 8:
        raise malformed(f"its row ids take {len(data)} bytes, and not 8 each")
    if distinct and len(data) > 8:
        real = wire.unpack_ids(data)
        if (real[1:] > real[:-1]).all():  # as most are, which spares a sort
            return
        real = real[real >= 0]
        real.sort()
        if (real[1:] == real[:-1]).any():
            raise malformed("it names a row twice")


def check_tags(limits: Limits, rows: Iterable[bytes | None]) -> None:
    for row, data in enumerate(rows):
        if data is None:
            continue
        if len(data) > limits.max_tag_size:
            raise oversized_tags(limits, row, len(data))
        try:
            _FLAT_TAGS.decode(data)  # the usual kind, which has no depth to measure
        except (DecodeError, ValueError):
            try:
                check_nesting(limits, f"the tags of row {row}", wire.decode(TAGS, data))
            except DecodeError as error:
                raise malformed(f"the tags of row {row} cannot be read ({error})") from None


def oversized_tags(limits: Limits, row: int, size: int) -> ConfigError:
    return limits.too_large(
        "max_tag_size", f"the tags of row {row} take {size} bytes", "put large values in a field"
    )


def check_nesting(limits: Limits, what: str, value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(limits.max_tag_depth):
        items = (item for one in level for item in _items(one))
        level = [item for item in items if isinstance(item, dict | list | tuple)]
        if not level:
            return
    raise limits.too_large("max_tag_depth", f"{what} nest too deeply", "flatten them")


def _items(container: Any) -> Iterable[Any]:
    return (*container, *container.values()) if isinstance(container, dict) else container

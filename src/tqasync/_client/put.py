"""Puts rows, on their own or inside a `Group`, and returns their meta."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, Self

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._async.tasks import shielded
from tqasync._client.context import ClientContext
from tqasync._client.writes.arguments import Tags, WriteRequest, build_request
from tqasync._codec.inputs import MANY_ROWS, Data
from tqasync._codec.tags import decode_tags
from tqasync._schema import field_keys
from tqasync.errors import ConfigError, Error, SchemaError
from tqasync.meta import BatchMeta


def fixed_groups(groups: Sequence[str | int] | None, size: int | None) -> wire.FixedGroups | None:
    """Check the `groups` and `group_size` of a put."""
    if groups is None and size is None:
        return None
    if groups is None or size is None:
        raise ConfigError("groups and group_size go together; for an unknown size, use tq.group")
    keys = [group_key(key) for key in checks.list_of("groups", groups)]
    return wire.FixedGroups(keys, checks.integer("group_size", size))


def group_key(key: Any) -> wire.GroupKey:
    what = "a group's key"
    if hasattr(key, "__index__"):
        return checks.integer(what, key, least=-(2**63))
    return checks.name(what, key)


async def put(
    client: ClientContext, request: WriteRequest, version: int | None, consumes: BatchMeta | None
) -> BatchMeta:
    """Write rows, and return their meta."""
    writer, rows, grouping, keys = client.writer, request.rows, request.grouping, request.keys
    if type(grouping) is wire.FixedGroups and (given := len(grouping.keys)) != rows:
        raise SchemaError(f"groups needs a key for each of {rows} rows, but has {given}")
    if version is not None:
        request.version = checks.integer("version", version, least=0)
    if not keys and consumes is None:
        written = await writer.write(request)
    else:  # hold back the automatic ack of streamed rows that the put may touch
        request.consumes = None if consumes is None else client.lease_ref(consumes)
        with (
            writer.deferring_acks(request.partition, keys) if keys else nullcontext(),
            writer.deferring_acks(consumes.partition, consumes.ids) if consumes else nullcontext(),
        ):
            written = await writer.write(request)
    if rows < MANY_ROWS:
        return _meta_of(client, request, written)
    return await client.threads.run(_meta_of, client, request, written)


def _meta_of(client: ClientContext, request: WriteRequest, written: wire.Written) -> BatchMeta:
    """The meta of a put. New rows skip `build_meta`, which would pack their ids and unpack them."""
    partition, rows, grouping = request.partition, request.rows, request.grouping
    if written.row_metadata:
        return client.build_meta(partition, written.row_metadata, request.columns)
    return BatchMeta(
        partition,
        tuple(range(written.first, written.first + rows)),
        tuple(request.keys) if request.keys else (None,) * rows,
        decode_tags(request.tags, rows),
        (False,) * rows,
        field_keys(request.columns),
        tuple(grouping.keys) if type(grouping) is wire.FixedGroups else (request.group_key,) * rows,
        (written.version,) * rows,
        _queue=client.connection.origin,
    )


class Group:
    """The rollouts of one prompt, put inside an `async with` block. Get one from `Queue.group`.

    Entering waits for room, and for admission under `groups_per_version`. A clean exit completes
    the group and acks the prompt that it consumes, in one step. An exception, a cancellation or the
    producer's death drops it, and gives the prompt back.
    """

    version: int
    """The partition's version when the group was admitted: the policy to roll out with."""

    def __init__(
        self,
        client: ClientContext,
        partition: str,
        key: wire.GroupKey,
        consumes: BatchMeta | None,
        timeout: float | None,
    ) -> None:
        self.partition = partition
        self.key = key
        self._client = client
        self._consumes = consumes
        self._timeout = timeout
        self._admitted: wire.GroupAdmitted | None = None
        self._deferred_acks = ExitStack()
        self._puts: set[asyncio.Event] = set()

    def __repr__(self) -> str:
        return f"<Group {self.key!r} in partition {self.partition!r}>"

    async def __aenter__(self) -> Self:
        """Wait until the group is admitted, which sets `version`. Cancelling leaves no group.

        Raises:
            Timeout: It was not admitted within the `timeout` of `Queue.group`.
            Sealed: The partition takes no more rows.
            LeaseLost: The rows of `consumes` are no longer leased.
            ConfigError: The group is already entered, or `consumes` did not come from a stream.
        """
        if self._admitted:
            raise ConfigError(f"{self!r} is already entered: call tq.group again for another")
        client, prompt = self._client, self._consumes
        lease_ref = None if prompt is None else client.lease_ref(prompt)
        with ExitStack() as stack:
            if prompt is not None:
                stack.enter_context(client.writer.deferring_acks(prompt.partition, prompt.ids))
            admitted = await client.connection.request(
                self._timeout, wire.OpenGroup, self.partition, self.key, lease_ref, self._timeout
            )
            self._deferred_acks = stack.pop_all()
        self._admitted, self.version = admitted, admitted.version
        return self

    async def put(
        self,
        data: Data | None = None,
        *,
        keys: Sequence[str] | None = None,
        tags: Tags | None = None,
        version: int | None = None,
    ) -> BatchMeta:
        """Add rows to the group, all or none, also if cancelled. It never waits for room.

        Args:
            data: The rows' fields, as for `Queue.put`.
            keys: A name for each row.
            tags: A dict for each row.
            version: That of the policy that made the rows, by default the group's.

        Returns:
            The meta of the rows.

        Raises:
            ConfigError: The call is outside the group's `with` block.
            SchemaError: The data does not fit the partition, or the numbers of rows differ.
            Full: The rows do not fit in twice the capacity.
            Sealed: The partition takes no more rows.
        """
        if self._admitted is None:
            raise ConfigError(f"{self!r} takes rows only inside its `with` block")
        request = build_request(self.partition, data, tags, keys, None)
        request.grouping, request.group_key = self._admitted.group, self.key
        version = self.version if version is None else version
        self._puts.add(finished := asyncio.Event())
        try:
            return await put(self._client, request, version, None)
        finally:
            self._puts.remove(finished)
            finished.set()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        """Wait for the puts under way and complete the group; after an exception, drop it.

        A cancellation during that wait drops the group too. A later one does not.

        Raises:
            Sealed: The partition was sealed meanwhile, and the group is dropped.
            LeaseLost: The rows of `consumes` were lost meanwhile, and the group is dropped.
        """
        complete = False
        try:
            while kind is None and self._puts:
                await next(iter(self._puts)).wait()
            complete = kind is None
        finally:
            admitted, self._admitted = self._admitted, None
            assert admitted is not None
            closing = self._client.connection.request(None, wire.CloseGroup, admitted.id, complete)
            with self._deferred_acks, suppress(*() if complete else (Error,)):
                await shielded(closing)

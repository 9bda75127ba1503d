"""Puts rows, on their own or inside a `Group`, and returns their meta."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, Self

from tqasync import _wire as wire
from tqasync._client.context import ClientContext
from tqasync._client.group_values import GroupValues
from tqasync._client.writes.arguments import Tags, Versions, WriteRequest, put_request
from tqasync._client.writes.group_block import GroupBlock
from tqasync._client.writes.outputs import streams_of_caller
from tqasync._client.writes.shared_values import Shared, shared_columns
from tqasync._codec.inputs import MANY_ROWS, Data
from tqasync._codec.tags import decode_tags
from tqasync._formatting import show_error
from tqasync.errors import ConfigError
from tqasync.meta import BatchMeta


async def put(
    client: ClientContext, request: WriteRequest, consumes: BatchMeta | None = None
) -> BatchMeta:
    """Write rows, and return their meta."""
    writes, keys = client.writes, request.keys
    if request.lineage is not None:  # as it is only in a stream's loop
        request.caller = wire.Caller(streams_of_caller())
    if not keys and consumes is None:
        written = await writes.write(request)
    else:  # hold back the automatic ack of streamed rows that the put may touch
        request.consumes = None if consumes is None else client.lease_ref(consumes)
        with (
            writes.deferring_acks(request.partition, keys) if keys else nullcontext(),
            writes.deferring_acks(consumes.partition, consumes.ids) if consumes else nullcontext(),
        ):
            written = await writes.write(request)
    if request.rows < MANY_ROWS:
        return _meta_of(client, request, written)
    return await client.threads.run(_meta_of, client, request, written)


def _meta_of(client: ClientContext, request: WriteRequest, written: wire.Written) -> BatchMeta:
    """The meta of a put. New rows skip `build_meta`, which would pack their ids and unpack them."""
    assert request.encoded is not None
    rows, grouping, form, first = (
        request.rows,
        request.grouping,
        request.encoded.form,
        written.first,
    )
    origin = client.connection.origin
    if written.lineage != client.connection.lineage:
        origin = client.connection.origin_of(written.lineage)
    if metadata := written.row_metadata:
        return client.build_meta(request.partition, metadata, form.fields, origin=origin)
    nones: tuple[Any, ...] = (None,) * rows
    if grouping is None:
        groups = group_ids = nones
    elif isinstance(grouping, int):
        groups, group_ids = (request.group_key,) * rows, (grouping,) * rows
    else:
        groups, group_ids = tuple(grouping.keys), tuple(written.group_ids or nones)
    return BatchMeta(
        request.partition,
        (first,) if rows == 1 else tuple(range(first, first + rows)),
        tuple(request.keys) if request.keys else nones,
        decode_tags(request.tags, rows),
        (False,) * rows,
        form.keys,
        groups,
        tuple(request.version) if type(request.version) is list else (written.version,) * rows,
        group_ids=group_ids,
        _queue=origin,
    )


class Group:
    """The rollouts of one prompt, put inside an `async with` block. Get one from `Queue.group`.

    Entering waits for room, and for admission under `groups_per_version`. A clean exit completes
    the group and acks the prompt that it consumes, in one step. An exception, a cancellation or the
    producer's death drops it, and gives the prompt back. So do its deadline and `drop_group`.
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
        deadline: float | None,
        shared: Shared | None,
        reserve: int,
    ) -> None:
        self.partition = partition
        self.key = key
        self._client = client
        self._consumes = consumes
        self._timeout = timeout
        self._deadline = deadline
        self._reserve = reserve
        self._shared = {} if shared is None else shared_columns(shared)
        self._open: GroupBlock | None = None
        self._values: GroupValues | None = None  # while it is open

    def __repr__(self) -> str:
        return f"<Group {self.key!r} in partition {self.partition!r}>"

    async def __aenter__(self) -> Self:
        """Wait until the group is admitted, which sets `version`. Cancelling leaves no group.

        Raises:
            Timeout: It was not admitted within the `timeout` of `Queue.group`.
            Sealed: The partition takes no more rows.
            LeaseLost: The rows of `consumes` are no longer leased.
            SchemaError: A shared value cannot be stored.
            Full: The `reserve` or the shared values can never fit.
            ConfigError: The group is already entered, or `consumes` did not come from a stream.
        """
        if self._open:
            raise ConfigError(f"{self!r} is already entered: call tq.group again for another")
        client, prompt = self._client, self._consumes
        lease_ref = None if prompt is None else client.lease_ref(prompt)
        timeout, deadline = self._timeout, self._deadline
        with ExitStack() as deferred_acks:
            if prompt is not None:
                deferral = client.writes.deferring_acks(prompt.partition, prompt.ids)
                deferred_acks.enter_context(deferral)
            values = None
            if self._shared:
                values = await GroupValues.copy_of(client, self.partition, self._shared)
            opening = client.connection.send(
                timeout, wire.OpenGroup, self.partition, self.key, lease_ref, timeout, deadline,
                self._reserve, wire.Caller(streams_of_caller()),
            )  # fmt: skip
            group = GroupBlock(opening, deadline)
            group.deferred_acks.push(deferred_acks.pop_all())
        await group.enter()
        self._open, self._values, self.version = group, values, group.admitted.version
        return self

    async def put(
        self,
        data: Data | None = None,
        *,
        keys: Sequence[str] | None = None,
        tags: Tags | None = None,
        version: Versions | None = None,
        shared: Shared | None = None,
        timeout: float | None = None,
    ) -> BatchMeta:
        """Add rows to the group, all or none, also if cancelled. It never waits for room.

        Args:
            data: The rows' fields, as for `Queue.put`.
            keys: A name for each row.
            tags: A dict for each row.
            version: That of the policy that made the rows, or one for each; by default the group's.
            shared: Values that the rows of this put have, beside those of the whole group.
            timeout: Seconds to wait for storage and for the controller.

        Returns:
            The meta of the rows.

        Raises:
            ConfigError: The call is outside the group's `with` block.
            SchemaError: The data does not fit the partition or has a field that is shared, or the
                numbers of rows differ.
            Full: The rows fit neither in the group's `reserve` nor in twice the capacity.
            Sealed: The partition takes no more rows.
            Timeout: The time ran out, and nothing was written; or the group's deadline has passed.
            LeaseLost: `drop_group`, or the `lease_timeout` of its prompt, has ended the group.
        """
        if (group := self._open) is None:
            raise ConfigError(f"{self!r} takes rows only inside its `with` block")
        version = self.version if version is None else version
        encoder_of = self._client.writes.encoders.get
        request = put_request(
            self.partition, data, keys, tags, timeout, None, None, version, shared, encoder_of
        )
        request.grouping, request.group_key = group.admitted.group, self.key
        with group.writing():
            if self._values is None:
                return await put(self._client, request)
            async with self._values.added_to(request):
                return await put(self._client, request)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Wait for the puts under way and complete the group; after an exception, drop it.

        A cancellation during that wait drops the group too. A later one does not.

        Raises:
            Sealed: The partition was sealed meanwhile, and the group is dropped.
            Timeout: The group's deadline passed first, and it is dropped.
            LeaseLost: The rows of `consumes` were lost meanwhile, or `drop_group` was called. The
                group is dropped.
        """
        group, complete = self._open, False
        assert group is not None
        is_cancelled_by_deadline = group.stop_cancelling()
        try:
            if kind is None:
                await group.wait_for_puts()
                complete = True
        finally:
            self._open = self._values = None
            await group.close(None if error is None else show_error(error), complete=complete)
        if is_cancelled_by_deadline and isinstance(error, asyncio.CancelledError):
            group.raise_if_ended(error)  # whose traceback shows where the block hung

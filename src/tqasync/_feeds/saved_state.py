"""What a feed's `state_dict` returns. docs/resume.md describes the format."""

from collections.abc import Callable
from typing import Any, Self

import msgspec

from tqasync import _wire as wire
from tqasync._async.tasks import LoopThread
from tqasync._client.connection import Connection
from tqasync._client.context import ClientContext
from tqasync._client.streaming.saved_state import SavedState
from tqasync.errors import ConfigError


class FeedState(SavedState, frozen=True, kw_only=True):
    """What a feed's `state_dict` returns: the saved position of each task."""

    partition: str = msgspec.field(name="partition")
    feed: str = msgspec.field(name="feed")
    tasks: str = msgspec.field(name="tasks")
    """As JSON, since torch.distributed.checkpoint loads only the keys that it is shown."""

    @classmethod
    def of(cls, partition: str, name: str | None, positions: list[wire.TaskPosition]) -> Self:
        tasks = [
            {
                "task": position.task[1],
                "epoch": position.task[2],
                "plan": _to_keys(position.config),
                "mark": _to_keys(position.mark),
            }
            for position in positions
        ]
        return cls(partition=partition, feed=name or "", tasks=msgspec.json.encode(tasks).decode())

    def positions(self, partition: str, owner: object) -> list[wire.TaskPosition]:
        if partition != self.partition:
            raise ConfigError(f"{owner!r} cannot load a state of partition {self.partition!r}")
        try:
            positions = [
                (
                    (partition, saved["task"], saved["epoch"]),
                    _from_keys(wire.TaskConfig, saved["plan"]),
                    _from_keys(wire.Watermark, saved["mark"]),
                )
                for saved in msgspec.json.decode(self.tasks)
            ]
            return msgspec.convert(msgspec.to_builtins(positions), list[wire.TaskPosition])
        except (msgspec.MsgspecError, TypeError, LookupError, RecursionError) as error:
            raise ConfigError(f"{owner!r} was given a state that is damaged: {error}") from None


def _to_keys(struct: wire.WireStruct) -> dict[str, Any]:
    """A struct's values under their stored keys. Messages hold the same values as a list."""
    fields = msgspec.structs.fields(struct)
    return {field.encode_name: getattr(struct, field.name) for field in fields}


def _from_keys(kind: type[wire.WireStruct], stored: dict[str, Any]) -> wire.WireStruct:
    names = {field.encode_name: field.name for field in msgspec.structs.fields(kind)}
    return kind(**{names[key]: stored[key] for key in stored})


def _blocking_request(
    owner: ClientContext, request: Callable[[int], wire.RpcRequest]
) -> wire.Reply:
    """Make a request on a thread and a connection of its own, and block for the reply.

    Callers of `state_dict` expect it to block, and the owner's loop may be the one that is blocked.
    """

    async def call() -> wire.Reply:
        connection = Connection(owner.connection.address, owner.settings)
        try:
            await connection.open()
            return await connection.call(request(connection.new_id()))
        finally:
            await connection.aclose(lost=False, no_orphans=True)

    thread = LoopThread("tqasync-state")
    try:
        return thread.call(call())
    finally:
        thread.stop()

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
    partition: str = msgspec.field(name="partition")
    feed: str = msgspec.field(name="feed")
    tasks: str = msgspec.field(name="tasks")
    """As JSON, since torch.distributed.checkpoint loads only the keys that it is shown."""

    @classmethod
    def of(cls, partition: str, name: str | None, standings: list[wire.TaskPosition]) -> Self:
        tasks = [
            {
                "task": it.task[1],
                "epoch": it.task[2],
                "plan": _to_keys(it.config),
                "mark": _to_keys(it.mark),
            }
            for it in standings
        ]
        return cls(partition=partition, feed=name or "", tasks=msgspec.json.encode(tasks).decode())

    def standings(self, partition: str, owner: object) -> list[wire.TaskPosition]:
        if partition != self.partition:
            raise ConfigError(f"{owner!r} cannot load a state of partition {self.partition!r}")
        try:
            standings = [
                (
                    (partition, it["task"], it["epoch"]),
                    _from_keys(wire.TaskConfig, it["plan"]),
                    _from_keys(wire.Watermark, it["mark"]),
                )
                for it in msgspec.json.decode(self.tasks)
            ]
            return msgspec.convert(msgspec.to_builtins(standings), list[wire.TaskPosition])
        except (msgspec.MsgspecError, TypeError, LookupError, RecursionError) as error:
            raise ConfigError(f"{owner!r} was given a state that is damaged: {error}") from None


def _to_keys(part: wire.WireStruct) -> dict[str, Any]:
    """A part's values under their stored keys. Messages hold the same values as a list."""
    fields = msgspec.structs.fields(part)
    return {field.encode_name: getattr(part, field.name) for field in fields}


def _from_keys(kind: type[wire.WireStruct], stored: dict[str, Any]) -> wire.WireStruct:
    names = {field.encode_name: field.name for field in msgspec.structs.fields(kind)}
    return kind(**{names[key]: stored[key] for key in stored})


def ask(owner: ClientContext, request: Callable[[int], wire.RpcRequest]) -> wire.Reply:
    """Blocks, as savers of states expect. The owner's loop may be the one that is blocked."""

    async def call() -> wire.Reply:
        connection = Connection(owner.connection.address, owner.settings)
        try:
            await connection.open()
            return await connection.call(request(connection.new_id()))
        finally:
            await connection.aclose(lost=False, tidy=True)

    thread = LoopThread("tqasync-state")
    try:
        return thread.call(call())
    finally:
        thread.stop()

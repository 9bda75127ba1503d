"""Messages that open, keep up and close a session, and that ask for the queue's status."""

from typing import Any, Final

from tqasync._limits import Limits
from tqasync._wire.parts import (
    Done,
    ErrorInfo,
    Message,
    RepeatableReply,
    Reply,
    RpcRequest,
    WireStruct,
)
from tqasync.status import Status

VERSION: Final = 2


def show_process(process: str) -> str:
    """The "PID on HOST" of a `Hello.process`, without the key that tells reused pids apart."""
    return process.rpartition("/")[0]


class ProcessId(WireStruct, frozen=True):
    """Identifies a process, so that a peer on its host can see whether it has exited."""

    namespace: str
    pid: int


class Hello(WireStruct, frozen=True):
    """A socket's first message. `process` is the same for all sessions of a process."""

    version: int
    session: str
    process: str
    resume: bool
    process_id: ProcessId | None = None


class Welcome(WireStruct, tag="Welcome", frozen=True):
    """The answer to `Hello`, unless that is a `Refusal`."""

    queue: str
    capacity: int
    storage: str
    storage_options: dict[str, Any]
    spill: str | None = None
    limits: Limits = Limits()
    run: int = 0  # how often the controller has been restarted
    lineage: int = 0  # as in `Restored`
    restart_timeout: float | None = None  # how long a restart may take; None if there will be none
    fsync: bool = False
    outage_timeout: float = 3.0  # how long to reconnect, if there will be no restart
    process_id: ProcessId | None = None
    replaced_at: int = 0  # as in `Restored`
    is_restored: bool = False  # whether the queue has ever loaded a checkpoint


class Refusal(WireStruct, tag="Refusal", frozen=True):
    failure: ErrorInfo


class Ping(RpcRequest[Done], tag="Ping", frozen=True):
    """Ask whether the controller answers."""


class Goodbye(RpcRequest[Done], tag="Goodbye", frozen=True):
    """End the session. `clean` says that the client stored no blob without reporting it."""

    lost: bool = False
    clean: bool = False


class Cancel(Message, tag="Cancel", frozen=True):
    """Withdraw a parked request, or release what an answered one holds."""

    request: int


class CaughtUp(Message, tag="CaughtUp", frozen=True):
    """The client has resent all that it must after a controller's restart."""


class Fragment(RpcRequest[Done], tag="Fragment", frozen=True):
    """A part of a large encoded request, which other requests may pass. Offset 0 starts anew."""

    offset: int
    data: bytes


class Reassemble(RpcRequest[Reply], tag="Reassemble", frozen=True):
    """Stands for the request that the fragments make up. That has this `id`, and gets the reply."""


class Notice(Message, tag="Notice", frozen=True):
    """A warning for the client's log."""

    text: str


class Closing(Message, tag="Closing", frozen=True):
    reason: str


class GetStatus(RpcRequest["StatusReply"], tag="Report", frozen=True):
    """Ask for a snapshot of every partition and task."""


class StatusReply(RepeatableReply, tag="Reported", frozen=True):
    status: Status

"""Groups of rollouts, and the policy version."""

from tqasync.wire.parts import Claim, GroupKey, Reply, Request


class Enter(Request, frozen=True):
    """Wait to begin a group, which lasts until an `Exit` or a `Cancel`."""

    partition: str
    key: GroupKey
    consumes: Claim | None = None
    timeout: float | None = None


class Admitted(Reply, frozen=True):
    group: int
    version: int


class Exit(Request, frozen=True):
    entry: int
    complete: bool


class DropGroup(Request, frozen=True):
    partition: str
    key: GroupKey


class SetVersion(Request, frozen=True):
    partition: str
    version: int


class WaitVersion(Request, frozen=True):
    partition: str
    version: int
    timeout: float | None = None


class Version(Reply, frozen=True):
    version: int

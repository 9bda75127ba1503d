"""Groups of rollouts, and the policy version."""

from tqasync.wire.parts import Claim, GroupKey, Reply, Request


class Enter(Request, tag="Enter", frozen=True):
    """Wait to begin a group, which lasts until an `Exit` or a `Cancel`."""

    partition: str
    key: GroupKey
    consumes: Claim | None = None
    timeout: float | None = None


class Admitted(Reply, tag="Admitted", frozen=True):
    group: int
    version: int


class Exit(Request, tag="Exit", frozen=True):
    entry: int
    complete: bool


class DropGroup(Request, tag="DropGroup", frozen=True):
    partition: str
    key: GroupKey


class SetVersion(Request, tag="SetVersion", frozen=True):
    partition: str
    version: int


class WaitVersion(Request, tag="WaitVersion", frozen=True):
    partition: str
    version: int
    timeout: float | None = None


class Version(Reply, tag="Version", frozen=True):
    version: int

"""Groups of rollouts, and the policy version."""

from tqasync._wire.parts import GroupKey, LeaseRef, Reply, RpcRequest


class OpenGroup(RpcRequest, tag="Enter", frozen=True):
    """Wait to begin a group, which lasts until an `CloseGroup` or a `Cancel`."""

    partition: str
    key: GroupKey
    consumes: LeaseRef | None = None
    timeout: float | None = None


class GroupAdmitted(Reply, tag="Admitted", frozen=True):
    group: int
    version: int


class CloseGroup(RpcRequest, tag="Exit", frozen=True):
    entry: int
    complete: bool


class DropGroup(RpcRequest, tag="DropGroup", frozen=True):
    partition: str
    key: GroupKey


class SetVersion(RpcRequest, tag="SetVersion", frozen=True):
    partition: str
    version: int


class WaitVersion(RpcRequest, tag="WaitVersion", frozen=True):
    partition: str
    version: int
    timeout: float | None = None


class Version(Reply, tag="Version", frozen=True):
    version: int

"""Messages by which a client follows a partition's policy version."""

from tqasync._wire.parts import RepeatableReply, RpcRequest


class WatchVersion(RpcRequest["VersionChanged"], tag="WatchVersion", frozen=True):
    """Wait, with no warning, until a partition's version is not `known`. A missing one's is 0."""

    partition: str
    known: int | None = None


class VersionChanged(RepeatableReply, tag="VersionChanged", frozen=True):
    version: int

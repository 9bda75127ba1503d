"""Asking how the queue stands."""

from typing import ClassVar

from tqasync._wire.parts import Reply, RpcRequest
from tqasync.status import Status


class GetStatus(RpcRequest, tag="Report", frozen=True):
    pass


class StatusReply(Reply, tag="Reported", frozen=True):
    repeatable: ClassVar[bool] = True

    status: Status

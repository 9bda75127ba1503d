"""Asking how the queue stands."""

from typing import ClassVar

from tqasync.status import Status
from tqasync.wire.parts import Reply, Request


class Report(Request, tag="Report", frozen=True):
    pass


class Reported(Reply, tag="Reported", frozen=True):
    repeatable: ClassVar[bool] = True

    status: Status

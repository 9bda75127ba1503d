"""Asking how the queue stands."""

from typing import ClassVar

from tqasync.status import Status
from tqasync.wire.parts import Reply, Request


class Report(Request, frozen=True):
    pass


class Reported(Reply, frozen=True):
    repeatable: ClassVar[bool] = True

    status: Status

"""Pipelines on the driver's made-up clock, in which every stage takes the time that it is given."""

from itertools import count

from msgspec.structs import replace

from tests.controller.driver import CELL, Driver
from tqasync import _wire as wire
from tqasync.samplers.group import WholeGroups

AWKWARD = '<img src=x onerror=alert(1)>[red]"\x1b[2J\n\u202e\\'
"""A name that is markup, a control code or the end of a label to whatever takes it for one."""

ROWS = 4
"""In a put, and in a step of one rank."""


class Pipeline:
    def __init__(self, *tasks, capacity=1 << 30, **declared):
        self.driver = Driver(capacity=capacity, samplers={"group": WholeGroups})
        self.client = self.driver.connect()
        self.client.declare("train", tasks=tuple(sorted(tasks)), **declared)
        self._actors = []

    def producer(self, seconds, partition="train"):
        def act():
            while True:
                yield from _pause(seconds)
                yield from _write(client, partition, [{"ids": 0}] * ROWS)

        client = self.driver.connect()
        self._actors.append(act())

    def feed(self, buffer):
        """A quick one, which may be so many puts ahead."""

        def act():
            for number in count():
                yield from _write(
                    client, "train", [{"ids": 0}] * ROWS, batch_id=wire.BatchId("r", number)
                )

        client = self.driver.connect()
        params = wire.FeedParams(ordered=True, buffer=buffer * ROWS * CELL, order={})
        client.call(wire.OpenFeed, "train", None, "r", params)
        self._actors.append(act())

    def rollout(self, seconds):
        def act():
            for number in count():
                enter = wire.OpenGroup(self.driver.new_id(), "train", f"{client.session} {number}")
                admitted = yield from _ask(client, enter)
                yield from _pause(seconds)
                yield from _write(client, "train", [{"ids": 0}] * ROWS, grouping=admitted.group)
                client.call(wire.CloseGroup, admitted.id, complete=True)

        client = self.driver.connect()
        self._actors.append(act())

    def trainer(self, seconds):
        """It takes a group at a time, and makes a version of each."""

        def act():
            for version in count(1):
                lease = yield from _work(stream, seconds)
                stream.settle(lease, sorted(lease.pending))
                client.call(wire.SetVersion, "train", version)

        client = self.driver.connect()
        config = wire.TaskConfig(("ids",), 1, ranked=True, dp_size=1, sampler="group")
        stream = client.join(("train", "update", 0), config, prefetch=0)
        self._actors.append(act())

    def consumer(self, task, fields, seconds, *, writes=None, feeds=None, rank=None, of="train"):
        """It adds the field `writes` to its rows, or makes rows for the partition `feeds`."""

        def act():
            while True:
                lease = yield from _work(stream, seconds)
                if feeds:
                    lease_ref = stream.lease_ref(lease, lease.pending)
                    yield from _write(client, feeds, [{"ids": 0}] * ROWS, consumes=lease_ref)
                    stream.give_up(lease, set(lease.pending))
                    continue
                if writes:
                    ids, rows = list(lease.ids.values()), [{writes: 0}] * ROWS
                    yield from _write(client, of, rows, ids=ids, origin=stream.task)
                stream.settle(lease, sorted(lease.pending))

        rank_id, size = rank or (0, None)
        client = self.driver.connect(f"7 on host{rank_id}")
        config = wire.TaskConfig(tuple(fields), ROWS, ranked=bool(rank), dp_size=size)
        stream = client.join((of, task, 0), config, rank_id=(rank_id, 0), prefetch=0)
        self._actors.append(act())
        return stream

    def run(self, seconds):
        for _ in range(seconds):
            for actor in self._actors:
                next(actor)
            self.driver.wait(1)
        return self.client.status()

    def diagnosis(self, seconds):
        return [str(finding) for finding in self.run(seconds).diagnosis]


def _pause(seconds):
    yield from range(seconds)


def _work(stream, seconds):
    stream.ask()
    while stream.asking:
        yield
    yield from _pause(seconds)
    return stream.begun[-1]


def _ask(client, request):
    replies = []
    client.send(request, replies.append)
    while not replies:
        yield
    assert not isinstance(replies[0], wire.Failed), replies
    return replies[0]


def _write(client, partition, rows, *, ids=None, **how):
    header, *stored = client.store(partition, rows, ids=ids)
    yield from _ask(client, wire.Write(client.driver.new_id(), replace(header, **how), *stored))

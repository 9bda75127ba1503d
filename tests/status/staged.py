"""Pipelines on the driver's made-up clock, in which every stage takes the time that it is given."""

from msgspec.structs import replace

from tests.controller.driver import Driver
from tqasync import wire

AWKWARD = '<img src=x onerror=alert(1)>[red]"\x1b[2J\n\u202e\\'
"""A name that is markup, a control code or the end of a label to whatever takes it for one."""

ROWS = 4
"""In a put, and in a step of one rank."""


class Pipeline:
    def __init__(self, *tasks, capacity=1 << 30):
        self.driver = Driver(capacity=capacity)
        self.client = self.driver.connect()
        self.client.declare("train", tasks=tuple(sorted(tasks)))
        self._actors = []

    def producer(self, seconds, partition="train"):
        def act():
            while True:
                yield from _pause(seconds)
                yield from _write(client, partition, [{"ids": 0}] * ROWS)

        client = self.driver.connect()
        self._actors.append(act())

    def consumer(self, task, fields, seconds, *, writes=None, feeds=None, rank=None, of="train"):
        """It adds the field `writes` to its rows, or makes rows for the partition `feeds`."""

        def act():
            while True:
                stream.ask()
                while stream.asking:
                    yield
                lease = stream.begun[-1]
                yield from _pause(seconds)
                if feeds:
                    claim = stream.claim(lease, lease.pending)
                    yield from _write(client, feeds, [{"ids": 0}] * ROWS, consumes=claim)
                    stream.give_up(lease, set(lease.pending))
                    continue
                if writes:
                    ids = list(lease.ids.values())
                    yield from _write(client, of, [{writes: 0}] * ROWS, stream.task, ids=ids)
                stream.settle(lease, sorted(lease.pending))

        seat, size = rank or (0, None)
        client = self.driver.connect(f"7 on host{seat}")
        plan = wire.Plan(tuple(fields), ROWS, ranked=bool(rank), dp_size=size)
        stream = client.join((of, task, 0), plan, seat=(seat, 0), prefetch=0)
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


def _write(client, partition, rows, origin=None, **how):
    intent, *stored = client.store(partition, rows, **how)
    replies = []
    write = wire.Write(client.driver.new_id(), replace(intent, origin=origin), *stored)
    client.send(write, replies.append)
    while not replies:
        yield
    assert isinstance(replies[0], wire.Written), replies

"""Pipelines on the driver's made-up clock, in which every stage takes the time that it is given."""

from itertools import chain, count, repeat

from msgspec import msgpack
from msgspec.structs import replace

from tests.controller.driver import CELL, Driver
from tqasync import _wire as wire
from tqasync.samplers.group import WholeGroups

AWKWARD = '<img src=x onerror=alert(1)>[red]"\x1b[2J\n\u202e\\'
"""A name that is markup, a control code or the end of a label to whatever takes it for one."""

ROWS = 4
"""In a put, and in a step of one rank."""

HANG = 10**9  # seconds


class Pipeline:
    def __init__(self, *tasks, capacity=1 << 30, **declared):
        self.driver = Driver(capacity=capacity, samplers={"group": WholeGroups})
        self.client = self.driver.connect()
        self.client.declare("train", tasks=tuple(sorted(tasks)), **declared)
        self._actors = {}

    def producer(self, seconds, partition="train", *, process=None, tags=None):
        def act():
            while True:
                yield from _pause(seconds)
                yield from _write(client, partition, [{"ids": 0}] * ROWS, tags=tags)

        client = self.driver.connect(process)
        self._actors[client] = act()
        return client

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
        self._actors[client] = act()
        return client

    def rollout(self, seconds, rewards=lambda number: range(ROWS)):
        """It makes a group at a time, whose rows have these values of the tag 'reward'."""

        def act():
            for number in count():
                enter = wire.OpenGroup(self.driver.new_id(), "train", f"{client.session} {number}")
                admitted = yield from _ask(client, enter)
                yield from _pause(seconds)
                rows, tags = [{"ids": 0}] * ROWS, [{"reward": each} for each in rewards(number)]
                yield from _write(client, "train", rows, tags=tags, grouping=admitted.group)
                client.call(wire.CloseGroup, admitted.id, complete=True)

        client = self.driver.connect()
        self._actors[client] = act()
        return client

    def trainer(self, seconds, **options):
        """It takes a group at a time, and makes a version of each."""

        def act():
            for version in count(1):
                lease = yield from _work(stream, seconds)
                stream.settle(lease, sorted(lease.pending))
                client.call(wire.SetVersion, "train", version)

        client = self.driver.connect()
        config = wire.TaskConfig(
            ("ids",), 1, ranked=True, dp_size=1, sampler="group", sampler_options=options
        )
        stream = client.join(("train", "update", 0), config, prefetch=0)
        self._actors[client] = act()

    def consumer(
        self, task, fields, seconds, *, writes=None, feeds=None, rank=None, of="train",
        tags=None, needs=(), process=None, **options,
    ):  # fmt: skip
        """It adds the field `writes` and `tags` to its rows, or makes rows for partition `feeds`.

        `seconds` is the time of every step, or of each in turn, after which it hangs.
        """

        def act():
            for pause in repeat(seconds) if isinstance(seconds, int) else chain(seconds, [HANG]):
                lease = yield from _work(stream, pause)
                if feeds:
                    lease_ref = stream.lease_ref(lease, lease.pending)
                    yield from _write(client, feeds, [{"ids": 0}] * ROWS, consumes=lease_ref)
                    stream.give_up(lease, set(lease.pending))
                    continue
                if writes or tags:
                    ids, rows = list(lease.ids.values()), [{writes or "ids": 0}] * ROWS
                    yield from _write(client, of, rows, ids=ids, tags=tags, origin=stream.task)
                stream.settle(lease, sorted(lease.pending))

        rank_id, size = rank or (0, None)
        client = self.driver.connect(process or f"7 on host{rank_id}")
        config = wire.TaskConfig(
            tuple(fields), ROWS, ranked=bool(rank), dp_size=size, totals=tuple(needs), **options
        )
        stream = client.join((of, task, 0), config, rank_id=(rank_id, 0), prefetch=0)
        self._actors[client] = act()
        return stream

    def stop(self, client):
        """Have a client do nothing more."""
        del self._actors[client]

    def kill(self, client):
        self.stop(client)
        client.cut()

    def silence(self, client):
        """Have a client's host fall silent, which the controller notices after 6 s."""
        self.stop(client)
        self.run(6)
        self.driver.machine.note_silence(client.session, 6)

    def run(self, seconds):
        for _ in range(seconds):
            for actor in self._actors.values():
                next(actor)
            self.driver.wait(1)
        status = self.client.status()
        assert all(repr(finding.partition) in finding.summary for finding in status.diagnosis)
        return status

    def blamed(self, seconds):
        return [(finding.kind, finding.task) for finding in self.run(seconds).diagnosis]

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


def _write(client, partition, rows, *, ids=None, tags=None, **how):
    """Write rows, with the same `tags` or a list of each row's."""
    header, *stored = client.store(partition, rows, ids=ids)
    if tags:
        stored.append(list(map(msgpack.encode, [tags] * ROWS if isinstance(tags, dict) else tags)))
        how["nbytes"] = header.nbytes + wire.metadata_bytes(stored[-1])
    yield from _ask(client, wire.Write(client.driver.new_id(), replace(header, **how), *stored))

"""Groups and replay account for every row, under every arrangement of consumers."""

import random
from itertools import product

import pytest

from tests.rl.messages import ack, micro_batches, new_driver, put
from tqasync import _wire as wire

ARRANGEMENTS = {
    "competitors": ({}, [(0, 0)] * 2),
    "own pace": ({"ranked": True, "replicas": 2}, list(product(range(2), range(2)))),
    "lockstep": ({"ranked": True, "dp_size": 3}, list(product(range(3), [0]))),
    "replicas": ({"ranked": True, "dp_size": 2, "replicas": 2}, list(product(range(2), range(2)))),
}
SAMPLERS = {"group": {}, "priority": {"max_times_sampled": 3, "max_size": 8}}
SEEDS = range(6)


class Run:
    """One task's consumers, and the actions that a test applies to them in a random order."""

    def __init__(self, sampler, arrangement, seed):
        self.rng = rng = random.Random(seed)
        self.client = new_driver().connect()
        self.client.declare("train", tasks=("update",), max_staleness=1)
        ranks, self.rank_ids = ARRANGEMENTS[arrangement]
        self.config = wire.TaskConfig(
            ("ids",), rng.randint(1, 3), **ranks, balance="ids", max_tokens=10,
            sampler=sampler, sampler_options=SAMPLERS[sampler],
            tail=rng.choice(["keep", "pad", "drop"]), max_deliveries=rng.choice([None, 2]),
        )  # fmt: skip
        self.lengths, self.version, self.streams = {}, 0, []
        self.restart()

    def restart(self):
        for stream in self.streams:
            stream.leave(lost=True)
        self.streams = [
            self.client.join(
                ("train", "update", 0), self.config, rank_id=rank_id,
                prefetch=self.rng.randint(0, 2),
                manual=True, max_unacked=self.rng.choice([None, 4]),
            )
            for rank_id in self.rank_ids
        ]  # fmt: skip

    def put(self):
        lengths = self.rng.choices(range(11), k=self.rng.randint(1, 3))
        size = len(lengths) + (self.rng.random() < 0.1)
        grouping = wire.FixedGroups([len(self.lengths)] * len(lengths), size)
        tags = [{"priority": length} for length in lengths]
        ids = put(self.client, lengths, tags=tags, grouping=grouping)
        self.lengths.update(zip(ids, lengths, strict=True))

    def drop_group(self):
        self.client.call(wire.DropGroup, "train", len(self.lengths) - self.rng.randrange(5))

    def raise_version(self):
        self.version += 1
        self.client.call(wire.SetVersion, "train", self.version)

    def ask(self, stream=None):
        stream = stream or self.rng.choice(self.streams)
        if not stream.asking and not stream.ended:
            for lease in list(stream.leases.values())[-1:]:
                stream.give_up(lease, lease.offer.padding)  # asking acks the last step's padding
            stream.ask()

    def settle(self):
        stream = self.rng.choice(self.streams)
        for lease in list(stream.leases.values()):
            positions = self.rng.sample(sorted(lease.pending), min(3, len(lease.pending)))
            stream.settle(lease, positions, release=self.rng.random() < 0.2)
            self.check(lease)

    def finish(self):
        self.client.call(wire.Seal, "train")
        for _ in range(200):
            for stream in self.streams:
                for lease in list(stream.leases.values()):
                    self.check(lease)
                    ack(stream, lease)
                self.ask(stream)
        assert all(stream.ended and not stream.refusals for stream in self.streams), "deadlock"

    def check(self, lease):
        assert all(sum(map(self.lengths.get, batch)) <= 10 for batch in micro_batches(lease))


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_row_ends_as_done_or_dropped(sampler, arrangement):
    for seed in SEEDS:
        run = Run(sampler, arrangement, seed)
        actions = [run.put, run.ask, run.settle, run.drop_group, run.raise_version, run.restart]
        for action in run.rng.choices(actions, [6, 12, 12, 1, 1, 1], k=80):
            action()
        run.finish()
        partition = run.client.status().partitions["train"]
        task = partition.tasks["update"]
        assert task.done + task.dropped.total() == len(run.lengths), seed
        assert (partition.rows, partition.bytes) == (0, 0), seed
        run.client.driver.check_replay()

"""Rollouts, a stage and a trainer act in a random order, under "retry" and under "wait"."""

import random
from collections import Counter

import pytest

from tests.rl.messages import ack, new_driver, put, retag
from tqasync import _wire as wire

SEEDS = range(12)
PROMPTS = 20


class Job:
    """A whole job on one state machine. Each public method is one client's next action."""

    def __init__(self, on_stale, seed, *, resumed=0.0):
        self.resumed = resumed  # the share of rollouts with rows of an earlier version
        self.rng = rng = random.Random(seed)
        self.driver = new_driver()
        self.client = client = self.driver.connect()
        self.ranks, size = rng.randint(1, 2), rng.randint(1, 2)
        self.per_version = self.ranks * size * rng.randint(1, 2)
        self.staleness = rng.randint(0, 2)
        client.declare("prompts", tasks=("roll",))
        client.put("prompts", [{"q": prompt} for prompt in range(PROMPTS)])
        client.call(wire.Seal, "prompts")
        client.declare(
            "train", tasks=("advantage", "update"), paced_by="update", on_stale=on_stale,
            max_staleness=self.staleness, groups_per_version=self.per_version,
        )  # fmt: skip
        self.prompts = client.join(
            ("prompts", "roll", 0), wire.TaskConfig(("q",), 1), manual=True,
            max_unacked=rng.choice([3, 12, None if on_stale == "retry" else 6]),
        )  # fmt: skip
        filtering = {"sampler": "group", "sampler_options": {"drop_uniform": "reward"}}
        stage = wire.TaskConfig(("ids",), rng.randint(1, 3), **filtering)
        self.stage = client.join(("train", "advantage", 0), stage)
        trainer = wire.TaskConfig(
            ("ids",), size, ranked=True, dp_size=self.ranks, sampler="group", totals=("advantage",)
        )
        self.trainers = [
            client.join(
                ("train", "update", 0), trainer, rank_id=(rank, 0), prefetch=rng.randint(0, 3)
            )
            for rank in range(self.ranks)
        ]
        self.entered, self.running, self.sealed = set(), [], False
        self.filtered, self.trained, self.version = set(), Counter(), 0

    @staticmethod
    def _ask(stream):
        if not (stream.asking or stream.ended):
            stream.ask()

    def take_a_prompt(self):
        if self.prompts.ended and not (self.sealed or self.prompts.leases):
            self.sealed = bool(self.client.call(wire.Seal, "train"))
        self._ask(self.prompts)
        for step, lease in list(self.prompts.leases.items()):
            if step not in self.entered:
                self.entered.add(step)
                self._enter(lease)

    def _enter(self, lease):
        [prompt], consumes = lease.ids.values(), self.prompts.lease_ref(lease, lease.ids)
        request = wire.OpenGroup(self.driver.new_id(), "train", prompt, consumes)
        self.client.send(request, lambda reply: self.running.append((reply, prompt, lease)))

    def end_a_rollout(self):
        if not self.running:
            return
        # The latest tends to end first, so that the oldest become stragglers.
        index = max(self.rng.choices(range(len(self.running)), k=3))
        admitted, prompt, lease = self.running.pop(index)
        complete, uniform = self.rng.random() < 0.9, self.rng.random() < 0.15
        tags = [{"reward": 0}, {"reward": int(not uniform)}]
        version = admitted.version
        if self.resumed and self.rng.random() < self.resumed:
            version = max(version - self.rng.randint(0, self.staleness), 0)
        put(self.client, [1, 1], tags=tags, grouping=admitted.group, version=version)
        self.prompts.give_up(lease, lease.ids)
        self.client.call(wire.CloseGroup, admitted.id, complete)
        if complete and uniform:
            self.filtered.add(prompt)

    def compute_advantages(self):
        for lease in list(self.stage.leases.values()):
            retag(self.client, list(lease.ids.values()), [{"advantage": 1}] * len(lease.ids))
            ack(self.stage, lease)
        self._ask(self.stage)

    def train(self):
        trainer = self.rng.choice(self.trainers)
        for lease in list(trainer.leases.values()):
            groups = dict(enumerate(lease.offer.row_metadata.groups, lease.offer.start))
            self.trained.update({groups[position] for position in lease.ids})
            ack(trainer, lease)
        self._ask(trainer)

    def publish_weights(self):
        """Raise the version by one for each B groups trained, however late."""
        if self.version < self.trained.total() // self.per_version:
            self.version += 1
            self.client.call(wire.SetVersion, "train", self.version)

    def restart_the_controller(self):
        if self.rng.random() < 0.5:
            self.driver.compact()
        self.driver.restart()

    def run(self):
        """Act until every stream has ended, and return the rows that the trainer dropped."""
        actions = [self.take_a_prompt, self.end_a_rollout, self.compute_advantages, self.train]
        actions += [self.publish_weights, self.restart_the_controller]
        weights = [60, self.rng.choice([10, 40]), 40, 60, self.rng.choice([5, 60]), 1]
        streams = [self.prompts, self.stage, *self.trainers]
        for action in self.rng.choices(actions, weights, k=5000):
            action()
            if all(stream.ended and not stream.leases for stream in streams):
                break
        assert all(stream.ended and not stream.refusals for stream in streams), "deadlock"
        self.driver.check_replay()
        partitions = self.client.status().partitions
        assert (partitions["prompts"].rows, partitions["train"].rows) == (0, 0)
        assert set(self.trained.values()) == {1}
        assert self.trained.keys() | self.filtered == set(range(PROMPTS))
        return partitions["train"].tasks["update"].dropped


@pytest.mark.parametrize("seed", SEEDS)
def test_no_group_goes_stale_while_the_version_rises_by_one_for_each_b_groups(seed):
    assert not Job("wait", seed).run()["stale"]


def test_no_prompt_is_lost_under_wait_though_resumed_groups_go_stale():
    assert sum(Job("wait", seed, resumed=0.5).run()["stale"] for seed in SEEDS) > 0


def test_every_prompt_is_trained_on_once_or_filtered_out_though_groups_go_stale():
    assert sum(Job("retry", seed).run()["stale"] for seed in SEEDS) > 0

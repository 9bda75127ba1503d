"""Rollouts, a scorer and trainer ranks, whose turns come in a random order.

Whatever could happen next is a move. A deadlock is a state with no move and a rank yet to end.
"""

import random
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from tests.controller.driver import GRACE
from tests.rl.messages import ack, config_for, micro_batches, new_driver, put, retag
from tqasync import _wire as wire

LONGEST = 12


@dataclass(frozen=True)
class Setup:
    seed: int
    prompts: int
    ranks: int
    batch_size: int
    spare_slots: int
    max_staleness: int
    max_tokens: int
    scorer_batch_size: int
    prefetch: int
    tail: str
    publisher: str
    """`"ranks"` set the version before they ask for a step; `"other"` does when it gets to it."""

    faults: frozenset[str]


@dataclass(eq=False)
class Rollout:
    key: int
    client: object
    admitted: wire.GroupAdmitted | None = None
    rows: list[int] = field(default_factory=list)


@dataclass
class Step:
    started_at: int
    version: int  # to publish after it
    shares: dict = field(default_factory=dict)
    released: set[int] = field(default_factory=set)
    acks: int = 0


class Pipeline:
    def __init__(self, setup):
        self.setup, self.chance, self.driver = setup, random.Random(setup.seed), new_driver()
        self.admin = self.driver.connect()
        self.config = config_for(
            setup.ranks,
            batch_size=setup.batch_size,
            sampler="group",
            sampler_options={"drop_uniform": "reward"},
            tail=setup.tail,
            balance="ids",
            max_tokens=setup.max_tokens,
            totals=("tokens",),
        )
        self.admin.declare(
            "train",
            tasks=("score", "update"),
            max_staleness=setup.max_staleness,
            groups_per_version=self.config.step_size + setup.spare_slots,
        )
        self.prompts, self.rollouts = list(range(setup.prompts)), []
        self.lengths, self.versions, self.rewards, self.group_of = {}, {}, {}, {}
        self.complete, self.cleared, self.trained = set(), set(), Counter()
        self.ages, self.unpublished = set(), []
        self.version, self.sealed, self.mishaps = 0, False, 6
        self._start_scorer()
        self._start_trainer()

    def run(self):
        while moves := list(self._moves()):
            self.chance.choice(moves)()
            self._watch_steps()
        assert self._trainer_has_ended, "deadlock"
        self.driver.check_replay()
        return self.admin.status().partitions["train"]

    def _moves(self):
        if self.prompts and len(self.rollouts) < 6:
            yield self._enter
        yield from (partial(self._roll, rollout) for rollout in self.rollouts if rollout.admitted)
        if not (self.prompts or self.rollouts or self.sealed):
            yield self._seal
        if not self.scorer.asking and not self.scorer.ended:
            yield self._score
        if self.unpublished:
            yield lambda: self._publish(self.admin, self.unpublished.pop(0))
        for rank in range(self.setup.ranks):
            if rank not in self.ranks:
                yield partial(self._join, rank)
            elif not self.ranks[rank].asking and not self.ranks[rank].ended:
                yield partial(self._train, rank)
        if self._trainer_has_ended and any(step.released for step in self.steps.values()):
            yield self._start_trainer  # rows released after a rank's end wait for new streams

    def _happens(self, fault):
        happens = fault in self.setup.faults and self.mishaps > 0 and self.chance.random() < 0.12
        self.mishaps -= happens
        return happens

    def _kill(self, client):
        client.cut()
        self.driver.wait(GRACE + 0.1)

    # Rollouts

    def _enter(self):
        rollout = Rollout(self.prompts.pop(), self.driver.connect())
        self.rollouts.append(rollout)
        request = wire.OpenGroup(self.driver.new_id(), "train", rollout.key)
        rollout.client.send(request, partial(self._admit, rollout))

    def _admit(self, rollout, reply):
        assert reply.version == self.version
        rollout.admitted = reply

    def _roll(self, rollout):
        client, admitted = rollout.client, rollout.admitted
        if self._happens("failed rollout"):
            self.prompts.append(rollout.key)
            client.call(wire.CloseGroup, admitted.id, False)
        elif self._happens("dead producer"):
            self.prompts.append(rollout.key)
            self._kill(client)
        elif len(rollout.rows) < 2 or self.chance.random() < 0.3:
            lengths = self.chance.choices(range(LONGEST + 1), k=self.chance.randint(1, 3))
            tags = [{"tokens": length} for length in lengths]
            ids = put(client, lengths, tags=tags, grouping=admitted.group, version=admitted.version)
            rollout.rows += ids
            self.lengths.update(zip(ids, lengths, strict=True))
            self.versions.update(dict.fromkeys(ids, admitted.version))
            self.group_of.update(dict.fromkeys(ids, rollout))
            return
        else:
            self.complete.add(rollout)
            client.call(wire.CloseGroup, admitted.id, True)
            client.goodbye()
        self.rollouts.remove(rollout)

    def _seal(self):
        self.sealed = True
        self.admin.call(wire.Seal, "train")

    # The scorer

    def _start_scorer(self):
        config = wire.TaskConfig(fields=("ids",), batch_size=self.setup.scorer_batch_size)
        client = self.driver.connect()
        self.scorer = client.join(("train", "score", 0), config, prefetch=self.setup.prefetch)

    def _score(self):
        scorer = self.scorer
        if self._happens("dead scorer"):
            self._kill(scorer.client)
            self._start_scorer()
            return
        for lease in list(scorer.leases.values()):
            ids = list(lease.ids.values())
            if self._happens("clear"):
                self.cleared.add(ids[0])
                self.admin.call(wire.Clear, "train", wire.pack_ids(ids[:1]))
            self.rewards.update({row: self.chance.randint(0, 2) for row in ids})
            retag(scorer.client, ids, [{"reward": self.rewards[row]} for row in ids])
            ack(scorer, lease)
        scorer.ask()

    # The trainer

    @property
    def _trainer_has_ended(self):
        return sum(stream.ended for stream in self.ranks.values()) == self.setup.ranks

    def _start_trainer(self):
        self.ranks, self.steps = {}, {}

    def _join(self, rank):
        self.ranks[rank] = self.driver.connect().join(
            ("train", "update", 0), self.config, rank_id=(rank, 0), prefetch=self.setup.prefetch
        )

    def _publish(self, client, version):
        self.version = max(self.version, version)
        client.call(wire.SetVersion, "train", version)

    def _train(self, rank):
        stream = self.ranks[rank]
        assert not stream.refusals
        if self._happens("lost rank"):
            self._kill(self.ranks.pop(rank).client)
            for other in self.ranks.values():
                other.client.goodbye(lost=True)
            self._start_trainer()
            return
        for lease in list(stream.leases.values()):
            step = self.steps[lease.offer.step]
            if self.setup.publisher == "ranks":
                self._publish(stream.client, step.version)
            elif not step.acks:
                self.unpublished.append(step.version)
            if lease.ids and self._happens("release"):
                position, row = self.chance.choice(list(lease.ids.items()))
                step.released.update(self.group_of[row].rows)
                stream.settle(lease, [position], release=True)
            if lease.pending:
                ack(stream, lease)
            step.acks += 1
            if step.acks == self.setup.ranks:
                self._check_finished(step)
        stream.ask()

    # What must hold

    def _watch_steps(self):
        for rank, stream in self.ranks.items():
            for id, lease in stream.leases.items():
                if id not in self.steps:
                    self.steps[id] = self._start_step()
                if rank not in self.steps[id].shares:
                    self.steps[id].shares[rank] = lease
                    self._check_share(lease)

    def _start_step(self):
        earlier = (step.version for step in self.steps.values())
        return Step(self.version, max([self.version, *self.unpublished, *earlier]) + 1)

    def _check_share(self, lease):
        rows = list(lease.ids.values())
        groups = {self.group_of[row] for row in rows}
        assert groups <= self.complete
        assert len(groups) <= self.setup.batch_size
        assert sorted(rows) == sorted(row for group in groups for row in group.rows)
        assert all(len({self.rewards[row] for row in group.rows}) > 1 for group in groups)
        for batch in micro_batches(lease):
            assert batch
            assert sum(self.lengths[row] for row in batch) <= self.setup.max_tokens
        self.ages.update(
            self.steps[lease.offer.step].started_at - self.versions[row] for row in rows
        )
        assert max(self.ages, default=0) <= self.setup.max_staleness

    def _check_finished(self, step):
        shares = step.shares.values()
        rows = [row for lease in shares for row in lease.ids.values()]
        assert len({(lease.number, len(lease.offer.micro_batches)) for lease in shares}) == 1
        assert {lease.offer.totals["tokens"] for lease in shares} == {
            sum(self.lengths[row] for row in rows)
        }
        assert self.sealed or len({self.group_of[row] for row in rows}) == self.config.step_size
        self.trained.update(row for row in rows if row not in step.released)

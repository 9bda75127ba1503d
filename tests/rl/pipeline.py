"""Rollout workers, two stages and trainer ranks, whose turns come in a random order.

    prompts --> workers --groups--> scorer --> advantage stage --> ranks --> weights

Whatever could happen next is a move. A deadlock is a state with no move and a stream yet to end.
"""

import random
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import pytest
from msgspec.structs import replace

from tests.controller.driver import GRACE, Lease, Stream
from tests.rl.history import Group, History, Step
from tests.rl.messages import ack, config_for, new_driver, put, retag, store_shared
from tests.rl.setups import IMAGE_BYTES, LONGEST, RESERVE, ROW_BYTES, WEIGHTS_BYTES
from tqasync import LeaseLost
from tqasync import _wire as wire

MOST_FAULTS = 12
MOST_MOVES = 10_000
FILTER = {"drop_uniform": "reward"}


@dataclass(eq=False)
class Rollout:
    """A prompt that a worker holds."""

    worker: Stream
    lease: Lease
    prompt: int
    progress: int | None  # the version of the saved turns
    slow: bool
    open_id: int | None = None
    group: Group | None = None
    image: wire.SharedValues | None = None
    end_hang: Callable[[], object] | None = None  # the move that may end it, once it hangs

    @property
    def lease_ref(self):
        return self.worker.lease_ref(self.lease, self.lease.ids)


class Pipeline:
    def __init__(self, setup):
        self.setup, self.chance = setup, random.Random(setup.seed)
        self.driver = new_driver(capacity=setup.capacity)
        self.admin = self.driver.connect()
        self.history, self.checkpoint = History(setup), None
        self.events = Counter()
        """How often each fault has happened, and each feature has had an effect."""

        self.stage_configs = {"score": wire.TaskConfig(("ids",), setup.scorer_batch_size)}
        if size := setup.advantage_batch_size:
            whole_groups = {"sampler": "group", "sampler_options": FILTER}
            self.stage_configs["advantage"] = wire.TaskConfig(("ids",), size, **whole_groups)
        self._declare()
        self.workers = [self._new_worker(self.driver.connect()) for _ in range(setup.workers)]
        self.rollouts = []
        self.stages = {task: self._new_stage(task) for task in self.stage_configs}
        self._start_trainer()

    def _declare(self):
        setup, admin = self.setup, self.admin
        admin.declare("prompts", tasks=("roll",), keep_dropped=1000)
        for prompt in range(setup.prompts):  # one blob each, so that each frees its own
            assert admin.put("prompts", [{"q": prompt, "progress": None}]) == [prompt]
        admin.call(wire.Seal, "prompts")
        admin.declare("weights")
        admin.declare(
            "train",
            tasks=(*self.stage_configs, "update"),
            paced_by="update",
            on_stale=setup.on_stale,
            max_staleness=setup.max_staleness,
            groups_per_version=setup.groups_per_version,
            keep_dropped=1000,
        )

    def run(self):
        """Make moves until none is left."""
        for _ in range(MOST_MOVES):
            if not (moves := list(self._moves())):
                break
            if not self._disturb():
                self.chance.choices(*zip(*moves, strict=True))[0]()
            self._watch()
        streams = [*self.workers, *self.stages.values(), *self.ranks.values()]
        assert not moves, f"livelock: {self.admin.status()}"
        assert all(stream.ended for stream in streams), f"deadlock: {self.admin.status()}"
        self.driver.check_replay()

    def _moves(self):
        """Yield each possible move, with its weight."""
        history = self.history
        for worker in self.workers:
            if _is_idle(worker):
                yield worker.ask, 1
            if worker.recall:
                yield worker.catch_up, 1
        for rollout in self.rollouts:
            if rollout.open_id is None:
                yield partial(self._enter, rollout), 1
            elif rollout.end_hang:
                yield rollout.end_hang, 0.05
            elif rollout.group:
                yield partial(self._roll, rollout), 0.03 if rollout.slow else 1
        if all(worker.ended for worker in self.workers) and not (self.rollouts or history.sealed):
            yield self._seal, 1
        for task, stage in self.stages.items():
            if _is_idle(stage):
                yield partial(self._run_stage, task), 2
        if history.unpublished:
            yield self._publish_late, 0.3
        for rank in range(self.setup.ranks):
            if rank not in self.ranks:
                yield partial(self._join, rank), 1
            elif _is_idle(self.ranks[rank]) and not self._awaits_weights(rank):
                yield partial(self._train, rank), 2
        has_ended = sum(stream.ended for stream in self.ranks.values()) == self.setup.ranks
        if has_ended and any(step.released for step in self.steps.values()):
            yield self._start_trainer, 1  # rows released after a rank's end wait for new streams

    def _watch(self):
        """Act on what the controller has told the clients."""
        self._watch_prompts()
        self._watch_steps()
        self._watch_drops()
        for stream in [*self.workers, *self.stages.values(), *self.ranks.values()]:
            assert not stream.refusals
            assert not stream.error
        usage = self.driver.machine.ledger.usage
        assert usage.held + usage.reserved <= 2 * self.setup.capacity

    # Faults

    def _happens(self, fault, probability=0.08):
        faults = self.setup.faults
        if fault not in faults or sum(self.events[each] for each in faults) >= MOST_FAULTS:
            return False
        if happens := self.chance.random() < probability:
            self.events[fault] += 1
        return happens

    def _kill(self, client):
        client.cut()
        self.driver.wait(GRACE + 0.1)

    def _disturb(self):
        """Perhaps take a checkpoint, or cause a fault on no client's turn. Returns whether so."""
        if self._happens("restart", 0.01):
            if self.chance.random() < 0.5:
                self.driver.compact()
            self.driver.restart()
        elif self._happens("dead worker", 0.006):
            worker = self.workers.pop(self.chance.randrange(len(self.workers)))
            self.rollouts = [each for each in self.rollouts if each.worker is not worker]
            self._kill(worker.client)
            self.workers.append(self._new_worker(self.driver.connect()))
        elif self.ranks and self._happens("lost rank", 0.005):
            self._lose_a_rank()
        elif self.checkpoint and self._happens("restore", 0.012):
            self._restore()
        elif "restore" in self.setup.faults and self.chance.random() < (
            0.01 if self.checkpoint else 0.03
        ):
            self.checkpoint = self.admin.checkpoint(), deepcopy(self.history)
        else:
            return False
        return True

    def _restore(self):
        """Go back to the checkpoint, with a new trainer and the same workers."""
        if self.ranks:
            self._lose_a_rank()
            self._watch()
        saved, history = self.checkpoint
        rollouts, self.rollouts = self.rollouts, []
        self.admin.restore(*saved)
        self.history = deepcopy(history)
        for rollout in rollouts:
            if rollout.group:
                assert isinstance(rollout.worker.client.ended_groups[rollout.open_id], LeaseLost)
                self.events["group ended by a restore"] += 1
        for stream in [*self.workers, *self.stages.values()]:
            assert stream.ended or isinstance(stream.error, LeaseLost)
        self.workers = [self._new_worker(worker.client) for worker in self.workers]
        self.stages = {
            task: self._new_stage(task, stage.client) for task, stage in self.stages.items()
        }

    # Rollouts

    def _new_worker(self, client):
        setup = self.setup
        config = wire.TaskConfig(("q", "progress"), 1, max_deliveries=setup.max_deliveries)
        limits = {"max_unacked": setup.max_unacked, "lease_timeout": setup.lease_timeout}
        task = ("prompts", "roll", 0)
        return client.join(task, config, manual=True, prefetch=setup.prefetch, **limits)

    def _watch_prompts(self):
        for rollout in list(self.rollouts):
            worker, step = rollout.worker, rollout.lease.offer.step
            if error := worker.client.ended_groups.get(rollout.open_id):
                worker.leases.pop(step, None)
                self._check_taken_back(rollout, error)
            if step not in worker.leases:
                self.rollouts.remove(rollout)
        held = {rollout.lease for rollout in self.rollouts}
        for worker in self.workers:
            for lease in worker.leases.values():
                if lease not in held:
                    [row] = self.driver.read(lease.offer.layout)
                    # It has been fetched, so the controller may free it.
                    lease.offer = replace(lease.offer, layout=replace(lease.offer.layout, blobs={}))
                    slow = self.chance.random() < 0.15
                    self.rollouts.append(Rollout(worker, lease, row["q"], row["progress"], slow))
        assert len({rollout.prompt for rollout in self.rollouts}) == len(self.rollouts)

    def _check_taken_back(self, rollout, error):
        [cause] = [
            each for each in ("deadline", "lease_timeout", "drop_group") if each in str(error)
        ]
        self.events[cause] += 1
        with pytest.raises(LeaseLost):
            self._save_progress(rollout)

    def _enter(self, rollout):
        setup, rollout.open_id = self.setup, self.driver.new_id()
        reserve = 0 if setup.spare_room is None else RESERVE
        request = wire.OpenGroup(
            rollout.open_id,
            "train",
            rollout.prompt,
            rollout.lease_ref,
            None,
            setup.deadline,
            reserve,
        )
        rollout.worker.client.send(request, partial(self._admit, rollout))
        if not rollout.group:
            for_room = self.driver.machine.ledger.partitions["train"].admits_groups
            self.events["wait for a reserve" if for_room else "wait for a slot"] += 1

    def _admit(self, rollout, reply):
        if rollout not in self.rollouts:  # its worker has died, or a restore has ended it
            return
        assert isinstance(reply, wire.GroupAdmitted), reply
        assert reply.version == self.history.version
        version, saved = reply.version, rollout.progress
        if saved is not None and saved >= version - self.setup.max_staleness:
            self.events["resumed" if saved == version else "resumed from an older version"] += 1
            version = saved
        rollout.group = Group(rollout.prompt, reply.group, version)
        if rollout.prompt in self.history.finished:
            earlier = self.history.finished[rollout.prompt]
            assert self.setup.may_retry
            assert reply.version - earlier.version > self.setup.max_staleness
            self.events[f"retried under {self.setup.on_stale}"] += 1

    def _roll(self, rollout):
        client, group = rollout.worker.client, rollout.group
        if self._happens("hung rollout", 0.03):
            self._hang(rollout)
        elif self._happens("failed rollout", 0.03):
            rollout.worker.give_up(rollout.lease, rollout.lease.ids)
            client.call(wire.CloseGroup, rollout.open_id, False, "the tool refused")
        elif self.setup.resumes and rollout.progress != group.version:
            self._save_progress(rollout)
        elif len(group.rows) < 2 or (len(group.rows) < 4 and self.chance.random() < 0.3):
            self._put_rows(rollout)
        else:
            group.complete, self.history.finished[group.prompt] = True, group
            rollout.worker.give_up(rollout.lease, rollout.lease.ids)
            client.call(wire.CloseGroup, rollout.open_id, True)

    def _save_progress(self, rollout):
        client, rollout.progress = rollout.worker.client, rollout.group.version
        row, ids = {"progress": rollout.progress}, [rollout.prompt]
        header, *stored = client.store("prompts", [row], ids=ids)
        origin = {"origin": rollout.worker.task, "origin_step": rollout.lease.offer.step}
        client.call(wire.Write, replace(header, **origin), *stored)

    def _put_rows(self, rollout):
        group = rollout.group
        lengths = self.chance.choices(range(LONGEST + 1), k=self.chance.randint(1, 3))
        image = rollout.image or store_shared(self.driver, "image", group.id, IMAGE_BYTES)
        self.events["shared value used again"] += not image.is_new
        ids = put(
            rollout.worker.client,
            lengths,
            tags=[{"tokens": length} for length in lengths],
            grouping=group.id,
            version=group.version,
            shared=image,
            row_bytes=ROW_BYTES,
        )
        rollout.image = replace(image, nbytes=0, is_new=False)
        group.rows += ids
        self.history.lengths.update(zip(ids, lengths, strict=True))
        self.history.group_of.update(dict.fromkeys(ids, group))

    def _hang(self, rollout):
        """Leave a rollout to its deadline or lease timeout, or else to `drop_group`."""
        if (self.setup.deadline or self.setup.lease_timeout) and self.chance.random() < 0.8:
            rollout.end_hang = partial(self.driver.wait, 4)
        else:
            rollout.end_hang = partial(self.admin.call, wire.DropGroup, "train", rollout.prompt)

    def _seal(self):
        self.history.sealed = True
        self.admin.call(wire.Seal, "train")

    # The stages

    def _new_stage(self, task, client=None):
        client, config = client or self.driver.connect(), self.stage_configs[task]
        return client.join(("train", task, 0), config, prefetch=self.setup.prefetch)

    def _run_stage(self, task):
        stage = self.stages[task]
        if self._happens("dead stage", 0.04):
            self._kill(stage.client)
            self.stages[task] = self._new_stage(task)
            return
        for lease in list(stage.leases.values()):
            ids = list(lease.ids.values())
            if self._happens("clear", 0.04):
                self.history.cleared.add(ids[0])
                self.admin.call(wire.Clear, "train", wire.pack_ids(ids[:1]))
            if task == "score":
                rewards = [
                    self.history.rewards.setdefault(row, self.chance.randint(0, 2)) for row in ids
                ]
                retag(stage.client, ids, [{"reward": reward} for reward in rewards])
            else:
                stage.client.update("train", ids, [{"advantage": 1}] * len(ids))
            ack(stage, lease)
        stage.ask()

    # The trainer

    def _start_trainer(self):
        self.ranks, self.steps, self.putting_weights = {}, {}, False

    def _join(self, rank):
        setup, has_stage = self.setup, "advantage" in self.stages
        config = config_for(
            setup.ranks,
            fields=("advantage", "ids", "image") if has_stage else ("ids", "image"),
            batch_size=setup.batch_size,
            sampler="group",
            sampler_options={} if has_stage else FILTER,
            tail=setup.tail,
            balance="ids",
            max_tokens=setup.max_tokens,
            totals=("tokens",),
            mini_batches=setup.mini_batches,
            passes=setup.passes,
            align=setup.align,
        )
        self.ranks[rank] = self.driver.connect().join(
            ("train", "update", 0), config, rank_id=(rank, 0), prefetch=setup.prefetch
        )

    def _lose_a_rank(self):
        ranks = list(self.ranks.values())
        self.chance.shuffle(ranks)
        self._start_trainer()
        self._kill(ranks.pop().client)
        for other in ranks:
            other.client.goodbye(lost=True)

    def _awaits_weights(self, rank):
        """Whether a rank is in its put of the weights, or in the barrier after that."""
        if rank == 0:
            return self.putting_weights
        return not all(self.steps[id].has_weights for id in self.ranks[rank].leases)

    def _train(self, rank):
        stream = self.ranks[rank]
        for lease in list(stream.leases.values()):
            step = self.steps[lease.offer.step]
            if not step.has_weights:
                self._put_weights(stream.client, step)
                return
            if rank == 0:
                self._clear_old_weights(stream.client)
            version = (lease.number + 1) // self.setup.steps_per_version
            if self.setup.publisher == "ranks":
                self._publish(stream.client, version)
            elif not step.acks:
                self.history.unpublished.append(version)
            if lease.ids and self._happens("release"):
                position, row = self.chance.choice(list(lease.ids.items()))
                step.released.update(self.history.group_of[row].rows)
                stream.settle(lease, [position], release=True)
            if lease.pending:
                ack(stream, lease)
            step.acks += 1
            if step.acks == self.setup.ranks:
                self._finish_step(step)
        stream.ask()

    def _put_weights(self, client, step):
        """Put a new row with the step in hand. The old one is cleared only afterwards."""

        def answered(reply):
            if step in self.steps.values():
                assert isinstance(reply, wire.Written), reply
                step.has_weights, self.putting_weights = True, False
                usage = self.driver.machine.ledger.usage
                self.events["overdraft"] += usage.held + usage.reserved > self.setup.capacity

        self._clear_old_weights(client)  # which a lost rank may have left
        header, [blob], cells = client.store("weights", [{"weights": 0}])
        header = replace(header, nbytes=WEIGHTS_BYTES, caller=wire.Caller((("train", "update"),)))
        blob = replace(blob, nbytes=WEIGHTS_BYTES)
        self.putting_weights = True
        client.send(wire.Write(self.driver.new_id(), header, [blob], cells), answered)

    def _clear_old_weights(self, client):
        ids = wire.unpack_ids(client.call(wire.Find, "weights").row_metadata.ids)
        if len(ids) > 1:
            client.call(wire.Clear, "weights", wire.pack_ids(ids[:-1]))

    def _publish(self, client, version):
        self.history.version = max(self.history.version, version)
        client.call(wire.SetVersion, "train", version)

    def _publish_late(self):
        self._publish(self.admin, max(self.history.version, self.history.unpublished.pop(0)))

    def _watch_steps(self):
        for rank, stream in self.ranks.items():
            for id, lease in stream.leases.items():
                step = self.steps.setdefault(id, Step(self.history.version))
                if rank not in step.shares:
                    step.shares[rank] = lease
                    self.history.check_share(step, lease, self.driver.read(lease.offer.layout))

    def _finish_step(self, step):
        setup, groups = self.setup, self.history.finish_step(step)
        self.events["mini-steps"] += setup.mini_batches * setup.passes > 1
        self.events["padding"] += any(lease.offer.padding for lease in step.shares.values())
        if len(groups) < setup.step_size:
            assert self.history.sealed or setup.may_retry
            self.events["short step"] += 1

    # Dropped rows

    def _watch_drops(self):
        """Read the reasons as they come, since dropped rows give way to later writes."""
        for name, drops in self.history.drops.items():
            partition = self.driver.machine.ledger.partitions[name]
            by_tasks = (sum(task.dropped.values()) for task in partition.tasks.values())
            count = partition.discarded + sum(by_tasks)
            if self.history.drop_counts[name] != count:
                self.history.drop_counts[name] = count
                drops |= self.find_dropped(name)

    def find_dropped(self, partition):
        """The drop of each row that `find(dropped=True)` gives."""
        found = self.admin.call(wire.Find, partition, dropped=True)
        return dict(zip(wire.unpack_ids(found.row_metadata.ids).tolist(), found.drops, strict=True))


def _is_idle(stream):
    return not (stream.asking or stream.ended)

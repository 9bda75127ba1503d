"""The rules for streams: finds each request's task, and judges what spans several tasks."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.persistence.snapshot import SavedSampler
from tqasync._controller.scheduling import explain, locality
from tqasync._controller.scheduling.members import Member
from tqasync._controller.scheduling.readiness import unbalanced
from tqasync._controller.scheduling.sampler_host import CheckedSampler
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import Session
from tqasync._controller.state import facts
from tqasync._controller.state.feed_offsets import window_for
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.task import SETTLED, WAITING, Task
from tqasync._controller.writes.partitions import check_group_task
from tqasync.errors import ConfigError, Error, LeaseLost, ProducerFailed
from tqasync.protocols import SamplerFactory
from tqasync.samplers.shuffle import Shuffle


class Schedulers:
    def __init__(self, ledger: Ledger, find_sampler: Callable[[str], SamplerFactory]) -> None:
        self._ledger = ledger
        self._find_sampler = find_sampler
        self._schedulers: dict[str, dict[wire.TaskKey, TaskScheduler]] = {}

    def schedulers(self, partition: str) -> list[TaskScheduler]:
        return list(self._schedulers.get(partition, {}).values())

    def declared(self, partition: Partition) -> Iterator[tuple[str, TaskScheduler | None]]:
        """Each declared task, with the dealer of its latest epoch if it has ever had a consumer."""
        for name in partition.schema.declared.tasks:
            passes = partition.passes(name)
            yield name, self._schedulers[partition.name][passes[-1].key] if passes else None

    def member(self, task: wire.TaskKey, stream: str) -> tuple[TaskScheduler, Member] | None:
        scheduler = self._schedulers.get(task[0], {}).get(task)
        member = scheduler and scheduler.membership.members.get(stream)
        return (scheduler, member) if scheduler and member else None

    def sampler_for(self, partition: Partition, config: wire.TaskConfig) -> CheckedSampler:
        factory = locality.adapted(self._find_sampler(config.sampler), partition, config)
        if factory is Shuffle and config.sampler_options.get("window") is None:
            window = window_for(self._ledger, partition, config)
            config = replace(config, sampler_options=config.sampler_options | {"window": window})
        return CheckedSampler(factory, config, partition.table)

    def expect_feed(self, partition: Partition) -> None:
        """Consumers that came before a feed get the sampler that those after it would."""
        for scheduler in self.schedulers(partition.name):
            if scheduler.pool and scheduler.pool.order and not partition.table.placed:
                scheduler.use(self.sampler_for(partition, scheduler.task.config))

    def appoint(self, partition: Partition, task: Task) -> TaskScheduler:
        scheduler = TaskScheduler(self._ledger, partition, task)
        self._schedulers.setdefault(partition.name, {})[task.key] = scheduler
        return scheduler

    def saved_sampler(self, task: Task) -> SavedSampler | None:
        pool = self._schedulers[task.key[0]][task.key].pool
        if pool is None:
            return None
        return SavedSampler(fields=pool.fields, state=None if pool.clears else pool.sampler.save())

    # Requests

    def join(self, session: Session, request: wire.Join) -> wire.Joined:
        membership = self.prepare(session, request.task, request.config).membership
        return wire.Joined(request.id, membership.join(request.stream, session, request.params))

    def prepare(
        self, session: Session, key: wire.TaskKey, config: wire.TaskConfig
    ) -> TaskScheduler:
        """The task's dealer, ready to follow this plan."""
        partition = self._ledger.ensure(key[0])
        if (tasks := partition.schema.declared.tasks) and key[1] not in tasks:
            raise ConfigError(f"{partition} has no task {key[1]!r}; it declares {list(tasks)}")
        if partition.error is not None:
            raise producer_failed(partition)
        if config.balance and (problem := unbalanced(partition, config.balance)):
            raise ConfigError(f"task {key[1]!r} {problem}")
        scheduler = self._schedulers.get(key[0], {}).get(key)
        changed = scheduler is not None and scheduler.task.config != config
        if scheduler is None or changed or scheduler.pool is None:
            sampler = self.sampler_for(partition, config)
            if sampler.whole_groups:
                check_group_task(partition, partition.schema.declared, key[1], config)
            if scheduler is None:
                self._begin_epoch(session, partition, key)
            elif changed:
                self._vacate(scheduler, config)
            tags = (*sampler.needs_tags, *config.totals)
            self._ledger.apply(facts.TaskConfigured(key, config, sampler.whole_groups, tags))
            if scheduler is None:
                scheduler = self.appoint(partition, partition.tasks[key])
            scheduler.use(sampler)
        return scheduler

    def _begin_epoch(self, session: Session, partition: Partition, key: wire.TaskKey) -> None:
        earlier = [self._schedulers[key[0]][task.key] for task in partition.passes(key[1])]
        for scheduler in earlier:
            if not scheduler.membership.members:
                scheduler.use(None)
        if earlier and partition.freed:
            text = (
                f"epoch {key[2]} of task {key[1]!r} will not see the {partition.freed} rows that "
                f"{partition} has freed: declare no tasks to keep rows for several epochs"
            )
            session.send(wire.Notice(text))

    def check_config(self, scheduler: TaskScheduler, config: wire.TaskConfig) -> None:
        """New arguments are allowed once no consumer is attached, but never within a pass.

        A rank that has left a pass keeps its share, which steps formed anew would give out again.
        """
        if scheduler.task.config == config:
            return
        in_pass = scheduler.partition.name in self._ledger.feeding.passes
        if in_pass or any(
            it.session.expiry is None for it in scheduler.membership.members.values()
        ):
            raise ConfigError(explain.disagreement(scheduler.task, config, in_pass))

    def _vacate(self, scheduler: TaskScheduler, config: wire.TaskConfig) -> None:
        self.check_config(scheduler, config)
        for member in list(scheduler.membership.members.values()):
            if member.attached:
                scheduler.membership.leave(member, "lost its connection")
        scheduler.membership.reset()

    def next(self, session: Session, request: wire.Next) -> None:
        self.ack(request.task, request.stream, request.ack)
        found = self.member(request.task, request.stream)
        if found is None:
            raise LeaseLost(f"this stream of task {request.task[1]!r} is detached; open another")
        scheduler, member = found
        scheduler.ask(member, request.id, request.timeout)

    def offer_again(self, request: wire.Next, step: int) -> None:
        """The offer of a step that was begun may have been lost with the last controller."""
        if (found := self.member(request.task, request.stream)) and step in found[1].leases:
            found[0].offer(found[1], found[1].leases[step].step)

    def ack(self, task: wire.TaskKey, stream: str, steps: tuple[int, ...]) -> None:
        if found := self.member(task, stream):
            scheduler, member = found
            for step in steps:
                scheduler.settling.ack(member, step)

    def leave(self, request: wire.Leave) -> None:
        self.ack(request.task, request.stream, request.ack)
        if found := self.member(request.task, request.stream):
            scheduler, member = found
            if request.yielded is not None and member.begun > request.yielded and member.leases:
                last = next(reversed(member.leases))
                self._ledger.apply(facts.LeaseEnded(request.task, request.stream, last))
            scheduler.membership.leave(member, "was left by an exception" if request.lost else None)

    def settle(self, request: wire.Settle) -> None:
        lease_ref = request.lease_ref
        if found := self.member(lease_ref.task, lease_ref.stream):
            scheduler, member = found
            settle = scheduler.settling.release if request.release else scheduler.settling.ack
            settle(member, lease_ref.step, lease_ref.positions)
        elif not request.release and not self._was_acked(lease_ref, request.ids):
            raise _lease_lost(lease_ref, "cannot be acked")

    def _was_acked(self, lease_ref: wire.LeaseRef, ids: bytes) -> bool:
        partition = self._ledger.partitions.get(lease_ref.task[0])
        task = partition.tasks.get(lease_ref.task) if partition else None
        if task is None or task.replays:
            return True
        if (step := task.steps.get(lease_ref.step)) and (
            lease_ref.rank_id in step.acked or task.config.replicas is None
        ):
            return True
        return bool((task.states[task.table.slots_of(wire.unpack_ids(ids))] == SETTLED).all())

    def check(self, lease_ref: wire.LeaseRef) -> None:
        """Raise unless the claimed rows are still leased, and not yet settled."""
        found = self.member(lease_ref.task, lease_ref.stream)
        lease = found[1].leases.get(lease_ref.step) if found else None
        # Padding needs no lease, and its stream may have acked it and left.
        if not (lease.covers(lease_ref.positions) if lease else lease_ref.only_padding):
            raise _lease_lost(lease_ref, "cannot be consumed, and nothing was written")

    def spend(self, lease_ref: wire.LeaseRef) -> None:
        if found := self.member(lease_ref.task, lease_ref.stream):
            found[0].settling.spend(found[1], lease_ref.step, lease_ref.positions)

    def release(self, lease_ref: wire.LeaseRef) -> None:
        if found := self.member(lease_ref.task, lease_ref.stream):
            found[0].settling.release(found[1], lease_ref.step, lease_ref.positions)

    def check_tags(self, partition: str, tags: list[bytes | None]) -> None:
        for scheduler in self.schedulers(partition):
            if scheduler.pool:
                scheduler.pool.sampler.check_tags(tags)

    # Events

    def part_with(self, session: Session, lost: str | None) -> None:
        for schedulers in self._schedulers.values():
            for scheduler in schedulers.values():
                scheduler.membership.part_with(session, lost)

    def fail(self, partition: str, error: Error) -> None:
        for scheduler in self.schedulers(partition):
            scheduler.fail(error)

    def forget(self, partition: str) -> None:
        self._schedulers.pop(partition, None)

    def advance(self, partition: Partition) -> None:
        schedulers = self.schedulers(partition.name)
        freed = None
        while freed != partition.freed:  # a row that one task frees may be all that another awaits
            freed = partition.freed
            for scheduler in schedulers:
                scheduler.advance()
        if partition.sealed and (stuck := [it for it in schedulers if _lacks_fields(it)]):
            self._report_stranded(partition, stuck)

    def _report_stranded(self, partition: Partition, stuck: list[TaskScheduler]) -> None:
        """Fail the waits for fields that no declared task is left to write."""
        names = {scheduler.task.key[1] for scheduler in stuck}
        others = [scheduler for name, scheduler in self.declared(partition) if name not in names]
        if not partition.schema.declared.tasks or not all(map(_has_finished, others)):
            return
        for scheduler in stuck:
            if (error := explain.stranded(partition, scheduler.task)) is None:
                continue
            for member in scheduler.idle:
                if wait := member.stop_asking():
                    wait.fail(error)
                scheduler.membership.stir(member)
            scheduler.advance()


def producer_failed(partition: Partition) -> ProducerFailed:
    return ProducerFailed(f"a producer of {partition} failed: {partition.error}")


def _lacks_fields(scheduler: TaskScheduler) -> bool:
    return bool(scheduler.idle) and scheduler.task.count(WAITING) > 0 and scheduler.is_starved


def _has_finished(scheduler: TaskScheduler | None) -> bool:
    if scheduler is None or scheduler.task.count(SETTLED) < scheduler.task.table.rows:
        return False
    return all(member.ended for member in scheduler.membership.members.values())


def _lease_lost(lease_ref: wire.LeaseRef, consequence: str) -> LeaseLost:
    partition, task, _ = lease_ref.task
    return LeaseLost(
        f"these rows of task {task!r} in partition {partition!r} {consequence}: they were "
        "already acked or released, or their stream has closed and given them back"
    )

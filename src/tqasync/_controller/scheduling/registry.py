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
        self._dealers: dict[str, dict[wire.TaskKey, TaskScheduler]] = {}

    def dealers(self, partition: str) -> list[TaskScheduler]:
        return list(self._dealers.get(partition, {}).values())

    def declared(self, partition: Partition) -> Iterator[tuple[str, TaskScheduler | None]]:
        """Each declared task, with the dealer of its latest epoch if it has ever had a consumer."""
        for name in partition.schema.declared.tasks:
            passes = partition.passes(name)
            yield name, self._dealers[partition.name][passes[-1].key] if passes else None

    def member(self, task: wire.TaskKey, stream: str) -> tuple[TaskScheduler, Member] | None:
        dealer = self._dealers.get(task[0], {}).get(task)
        member = dealer and dealer.roster.members.get(stream)
        return (dealer, member) if dealer and member else None

    def sampler_for(self, partition: Partition, plan: wire.TaskConfig) -> CheckedSampler:
        factory = locality.adapted(self._find_sampler(plan.sampler), partition, plan)
        if factory is Shuffle and plan.sampler_options.get("window") is None:
            window = window_for(self._ledger, partition, plan)
            plan = replace(plan, sampler_options=plan.sampler_options | {"window": window})
        return CheckedSampler(factory, plan, partition.table)

    def expect_feed(self, partition: Partition) -> None:
        """Consumers that came before a feed get the sampler that those after it would."""
        for dealer in self.dealers(partition.name):
            if dealer.pool and dealer.pool.order and not partition.table.placed:
                dealer.use(self.sampler_for(partition, dealer.task.plan))

    def appoint(self, partition: Partition, task: Task) -> TaskScheduler:
        dealer = TaskScheduler(self._ledger, partition, task)
        self._dealers.setdefault(partition.name, {})[task.key] = dealer
        return dealer

    def saved_sampler(self, task: Task) -> SavedSampler | None:
        pool = self._dealers[task.key[0]][task.key].pool
        if pool is None:
            return None
        return SavedSampler(fields=pool.fields, state=None if pool.clears else pool.sampler.save())

    # Requests

    def join(self, session: Session, request: wire.Join) -> wire.Joined:
        roster = self.prepare(session, request.task, request.plan).roster
        return wire.Joined(request.id, roster.join(request.stream, session, request.terms))

    def prepare(self, session: Session, key: wire.TaskKey, plan: wire.TaskConfig) -> TaskScheduler:
        """The task's dealer, ready to follow this plan."""
        partition = self._ledger.ensure(key[0])
        if (tasks := partition.schema.declared.tasks) and key[1] not in tasks:
            raise ConfigError(f"{partition} has no task {key[1]!r}; it declares {list(tasks)}")
        if partition.error is not None:
            raise producer_failed(partition)
        if plan.balance and (problem := unbalanced(partition, plan.balance)):
            raise ConfigError(f"task {key[1]!r} {problem}")
        dealer = self._dealers.get(key[0], {}).get(key)
        changed = dealer is not None and dealer.task.plan != plan
        if dealer is None or changed or dealer.pool is None:
            sampler = self.sampler_for(partition, plan)
            if sampler.whole_groups:
                check_group_task(partition, partition.schema.declared, key[1], plan)
            if dealer is None:
                self._begin_epoch(session, partition, key)
            elif changed:
                self._vacate(dealer, plan)
            tags = (*sampler.needs_tags, *plan.totals)
            self._ledger.apply(facts.TaskConfigured(key, plan, sampler.whole_groups, tags))
            if dealer is None:
                dealer = self.appoint(partition, partition.tasks[key])
            dealer.use(sampler)
        return dealer

    def _begin_epoch(self, session: Session, partition: Partition, key: wire.TaskKey) -> None:
        earlier = [self._dealers[key[0]][task.key] for task in partition.passes(key[1])]
        for dealer in earlier:
            if not dealer.roster.members:
                dealer.use(None)
        if earlier and partition.freed:
            text = (
                f"epoch {key[2]} of task {key[1]!r} will not see the {partition.freed} rows that "
                f"{partition} has freed: declare no tasks to keep rows for several epochs"
            )
            session.send(wire.Notice(text))

    def check_plan(self, dealer: TaskScheduler, plan: wire.TaskConfig) -> None:
        """New arguments are allowed once no consumer is attached, but never within a pass.

        A rank that has left a pass keeps its share, which steps formed anew would give out again.
        """
        if dealer.task.plan == plan:
            return
        in_pass = dealer.partition.name in self._ledger.feeding.passes
        if in_pass or any(it.session.expiry is None for it in dealer.roster.members.values()):
            raise ConfigError(explain.disagreement(dealer.task, plan, in_pass))

    def _vacate(self, dealer: TaskScheduler, plan: wire.TaskConfig) -> None:
        self.check_plan(dealer, plan)
        for member in list(dealer.roster.members.values()):
            if member.attached:
                dealer.roster.leave(member, "lost its connection")
        dealer.roster.reset()

    def next(self, session: Session, request: wire.Next) -> None:
        self.ack(request.task, request.stream, request.ack)
        found = self.member(request.task, request.stream)
        if found is None:
            raise LeaseLost(f"this stream of task {request.task[1]!r} is detached; open another")
        dealer, member = found
        dealer.ask(member, request.id, request.timeout)

    def offer_again(self, request: wire.Next, step: int) -> None:
        """The offer of a step that was begun may have been lost with the last controller."""
        if (found := self.member(request.task, request.stream)) and step in found[1].leases:
            found[0].offer(found[1], found[1].leases[step].step)

    def ack(self, task: wire.TaskKey, stream: str, steps: tuple[int, ...]) -> None:
        if found := self.member(task, stream):
            dealer, member = found
            for step in steps:
                dealer.settling.ack(member, step)

    def leave(self, request: wire.Leave) -> None:
        self.ack(request.task, request.stream, request.ack)
        if found := self.member(request.task, request.stream):
            dealer, member = found
            if request.yielded is not None and member.begun > request.yielded and member.leases:
                last = next(reversed(member.leases))
                self._ledger.apply(facts.LeaseEnded(request.task, request.stream, last))
            dealer.roster.leave(member, "was left by an exception" if request.lost else None)

    def settle(self, request: wire.Settle) -> None:
        claim = request.claim
        if found := self.member(claim.task, claim.stream):
            dealer, member = found
            settle = dealer.settling.release if request.release else dealer.settling.ack
            settle(member, claim.step, claim.positions)
        elif not request.release and not self._was_acked(claim, request.ids):
            raise _lease_lost(claim, "cannot be acked")

    def _was_acked(self, claim: wire.LeaseRef, ids: bytes) -> bool:
        partition = self._ledger.partitions.get(claim.task[0])
        task = partition.tasks.get(claim.task) if partition else None
        if task is None or task.replays:
            return True
        if (step := task.steps.get(claim.step)) and (
            claim.seat in step.acked or task.plan.replicas is None
        ):
            return True
        return bool((task.states[task.table.slots_of(wire.unpack_ids(ids))] == SETTLED).all())

    def check(self, claim: wire.LeaseRef) -> None:
        """Raise unless the claimed rows are still leased, and not yet settled."""
        found = self.member(claim.task, claim.stream)
        lease = found[1].leases.get(claim.step) if found else None
        # Padding needs no lease, and its stream may have acked it and left.
        if not (lease.covers(claim.positions) if lease else claim.only_padding):
            raise _lease_lost(claim, "cannot be consumed, and nothing was written")

    def spend(self, claim: wire.LeaseRef) -> None:
        if found := self.member(claim.task, claim.stream):
            found[0].settling.spend(found[1], claim.step, claim.positions)

    def release(self, claim: wire.LeaseRef) -> None:
        if found := self.member(claim.task, claim.stream):
            found[0].settling.release(found[1], claim.step, claim.positions)

    def check_tags(self, partition: str, tags: list[bytes | None]) -> None:
        for dealer in self.dealers(partition):
            if dealer.pool:
                dealer.pool.sampler.check_tags(tags)

    # Events

    def part_with(self, session: Session, lost: str | None) -> None:
        for dealers in self._dealers.values():
            for dealer in dealers.values():
                dealer.roster.part_with(session, lost)

    def fail(self, partition: str, error: Error) -> None:
        for dealer in self.dealers(partition):
            dealer.fail(error)

    def forget(self, partition: str) -> None:
        self._dealers.pop(partition, None)

    def advance(self, partition: Partition) -> None:
        dealers = self.dealers(partition.name)
        freed = None
        while freed != partition.freed:  # a row that one task frees may be all that another awaits
            freed = partition.freed
            for dealer in dealers:
                dealer.advance()
        if partition.sealed and (stuck := [it for it in dealers if _lacks_fields(it)]):
            self._report_stranded(partition, stuck)

    def _report_stranded(self, partition: Partition, stuck: list[TaskScheduler]) -> None:
        """Fail the waits for fields that no declared task is left to write."""
        names = {dealer.task.key[1] for dealer in stuck}
        others = [dealer for name, dealer in self.declared(partition) if name not in names]
        if not partition.schema.declared.tasks or not all(map(_has_finished, others)):
            return
        for dealer in stuck:
            if (error := explain.stranded(partition, dealer.task)) is None:
                continue
            for member in dealer.idle:
                if wait := member.stop_asking():
                    wait.fail(error)
                dealer.roster.stir(member)
            dealer.advance()


def producer_failed(partition: Partition) -> ProducerFailed:
    return ProducerFailed(f"a producer of {partition} failed: {partition.error}")


def _lacks_fields(dealer: TaskScheduler) -> bool:
    return bool(dealer.idle) and dealer.task.count(WAITING) > 0 and dealer.is_starved


def _has_finished(dealer: TaskScheduler | None) -> bool:
    if dealer is None or dealer.task.count(SETTLED) < dealer.task.table.rows:
        return False
    return all(member.ended for member in dealer.roster.members.values())


def _lease_lost(claim: wire.LeaseRef, consequence: str) -> LeaseLost:
    partition, task, _ = claim.task
    return LeaseLost(
        f"these rows of task {task!r} in partition {partition!r} {consequence}: they were "
        "already acked or released, or their stream has closed and given them back"
    )

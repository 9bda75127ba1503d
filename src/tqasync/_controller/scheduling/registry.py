"""Keeps a scheduler for each task, and routes the requests of streams to it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from tqasync import _wire as wire
from tqasync._controller.feed_interface import is_read, pass_of
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.filtering import drop_filtered
from tqasync._controller.scheduling.membership import Member
from tqasync._controller.scheduling.prompts import PromptHandler
from tqasync._controller.scheduling.readiness import unbalanced, unread_balance
from tqasync._controller.scheduling.repacking import can_repack, repack
from tqasync._controller.scheduling.sampler_host import CheckedSampler
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import Action, Session
from tqasync._controller.state import Ledger, Partition, facts
from tqasync._controller.state.task import SETTLED, WAITING, Task
from tqasync._controller.validation import check_pacing, malformed
from tqasync.errors import ConfigError, Error, LeaseLost, ProducerFailed
from tqasync.protocols import Ids, SamplerFactory

IDLE_EPOCHS = 3
"""How many of a task's idle epochs stay active. A late rank's load needs their votes."""

_GIVEN_UP = "they were already acked or released, or their stream has closed and given them back"


class Schedulers:
    """The schedulers of all tasks, and the checks that span the tasks of a partition."""

    def __init__(self, ledger: Ledger, find_sampler: Callable[[str], SamplerFactory]) -> None:
        self._ledger = ledger
        self._find_sampler = find_sampler
        self._schedulers: dict[str, dict[wire.TaskKey, TaskScheduler]] = {}
        self.prompts = PromptHandler(ledger, self.find)
        self._in_use: dict[TaskScheduler, None] = {}
        """Every scheduler that a session's end may concern, and some that none does any more."""

        self._by_process: dict[str, list[tuple[TaskScheduler, Member]]] | None = None
        """The members, and some that have left. It is built when first needed after a change."""

    def members_of(self, process: str) -> Iterator[tuple[TaskScheduler, Member]]:
        """The members whose streams are in a process."""
        if self._by_process is None:
            self._by_process = {}
            for each in self._in_use:
                for member in each.members.values():
                    self._by_process.setdefault(member.session.process, []).append((each, member))
        for scheduler, member in self._by_process.get(process, ()):
            if member.attached:
                yield scheduler, member

    def in_partition(self, partition: str) -> list[TaskScheduler]:
        return list(self._schedulers.get(partition, {}).values())

    def declared(self, partition: Partition) -> Iterator[tuple[str, TaskScheduler | None]]:
        """Each declared task, with its latest epoch's scheduler if it ever had a consumer."""
        for name in partition.schema.declared.tasks:
            epochs = partition.epochs(name)
            yield name, self._schedulers[partition.name][epochs[-1].key] if epochs else None

    def find(self, task: wire.TaskKey) -> TaskScheduler | None:
        return self._schedulers.get(task[0], {}).get(task)

    def member(self, task: wire.TaskKey, stream: str) -> tuple[TaskScheduler, Member] | None:
        scheduler = self.find(task)
        member = scheduler and scheduler.members.get(stream)
        return (scheduler, member) if scheduler and member else None

    def sampler_for(self, partition: Partition, config: wire.TaskConfig) -> CheckedSampler:
        return CheckedSampler(self._find_sampler(config.sampler), self._ledger, partition, config)

    def expect_feed(self, partition: Partition) -> None:
        """Give consumers that came before a feed the sampler that later ones would get."""
        if partition.table.placed:
            return
        for scheduler in self.in_partition(partition.name):
            readiness = scheduler.readiness
            if readiness and (readiness.order or readiness.sampler.follows_feeds):
                try:
                    scheduler.use(self.sampler_for(partition, scheduler.task.config))
                except ConfigError as error:
                    scheduler.fail(error)

    def create(self, partition: Partition, task: Task) -> TaskScheduler:
        scheduler = TaskScheduler(self._ledger, partition, task, self.prompts.kept_open)
        self._schedulers.setdefault(partition.name, {})[task.key] = scheduler
        self._in_use[scheduler] = self._by_process = None
        return scheduler

    # Requests

    def join(self, session: Session, request: wire.Join) -> wire.Joined:
        joined = self._join(session, request)
        self._archive_idle_epochs(self._ledger.partitions[request.task[0]], request.task[1])
        return joined

    def _join(self, session: Session, request: wire.Join) -> wire.Joined:
        if self.member(request.task, request.stream):
            raise malformed("its stream has joined already")
        scheduler = self.prepare(session, request.task, request.config)
        peers = scheduler.membership.restarted_peers(request)
        rejoins = [self.suspend(scheduler, peer) for peer in peers]
        mark = scheduler.membership.join(session, request)
        for rejoin in rejoins:
            rejoin()
        self._in_use[scheduler] = self._by_process = None
        if not request.config.ranked and len(scheduler.members) > 1:
            scheduler.delivery.take_back()
        member = scheduler.members[request.stream]
        return wire.Joined(request.id, scheduler.delivery.with_recipe(member, mark))

    def suspend(self, scheduler: TaskScheduler, member: Member) -> Action:
        """Detach a member that holds no lease, and return a function that joins it again.

        Its stream notices nothing, but that its task may have moved in between.
        """
        return partial(self._rejoin, member.session, *self._detach(scheduler, member))

    def suspend_until_reconnect(
        self, scheduler: TaskScheduler, member: Member, error: Error
    ) -> None:
        """Suspend a member that may be dead, and so must hold no rank meanwhile.

        If it comes back to find its rank taken or its task gone, it is sent `error`.
        """
        session, (join, ask) = member.session, self._detach(scheduler, member)

        def rejoin() -> None:
            holder = scheduler.membership.holder(member.cohort.name, member.params.rank_id)
            is_taken = holder not in (None, member) and join.config.ranked
            if is_taken or self.find(join.task) is not scheduler:
                _evict_suspended(session, join, ask, error)
            else:
                self._rejoin(session, join, ask)

        session.on_reconnect.append(rejoin)

    def _detach(
        self, scheduler: TaskScheduler, member: Member
    ) -> tuple[wire.Join, wire.Next | None]:
        """Detach a member, and return the requests that would bring it back to where it was."""
        task, ask = scheduler.task, None
        if parked := member.stop_asking():
            parked.end()
            ask = wire.Next(parked.request, task.key, member.stream, timeout=parked.remaining)
        for step in islice(member.queue, member.offered):
            member.session.send(wire.Revoke(member.stream, step.id))
        scheduler.membership.detach(member)
        loaded = member.record.loaded
        join = wire.Join(0, member.stream, task.key, task.config, member.params, loaded)
        return join, ask

    def _rejoin(self, session: Session, join: wire.Join, ask: wire.Next | None) -> None:
        try:
            mark = self._join(session, join).mark
            if join.loaded is None:
                session.send(wire.Rejoined(join.stream, mark))
            if ask:
                self.next(session, ask)
        except Error as error:
            _evict_suspended(session, join, ask, error)

    def prepare(
        self, session: Session, key: wire.TaskKey, config: wire.TaskConfig
    ) -> TaskScheduler:
        """The task's scheduler, created or reconfigured to follow this configuration."""
        partition = self._ledger.ensure(key[0])
        _check_names(partition, key, config)
        if partition.error is not None:
            raise producer_failed(partition)
        scheduler = self.find(key) or self.reopen(partition, key)
        if scheduler and scheduler.readiness and scheduler.task.config == config:
            return scheduler
        sampler = self.check_task(partition, key, config)
        keeps_steps = bool(scheduler and scheduler.readiness and can_repack(scheduler.task, config))
        if scheduler is None:
            self._begin_epoch(session, partition, key)
        elif scheduler.task.config != config:
            scheduler.membership.reset(keep_steps=keeps_steps)
        tags = (*sampler.needs_tags, *config.tags)
        self._ledger.apply(facts.TaskConfigured(key, config, sampler.whole_groups, tags))
        scheduler = scheduler or self.create(partition, partition.tasks[key])
        if keeps_steps:
            repack(self._ledger, partition, scheduler.task)
        else:
            scheduler.use(sampler)
        return scheduler

    def check_task(
        self, partition: Partition, key: wire.TaskKey, config: wire.TaskConfig
    ) -> CheckedSampler:
        """Raise unless a task can follow this configuration, and return a sampler for it."""
        _check_names(partition, key, config)
        sampler = self.sampler_for(partition, config)
        declared = partition.schema.declared
        check_pacing(partition, declared, key[1], config, grouped=sampler.whole_groups)
        if scheduler := self.find(key):
            self._check_config(scheduler, config)
        return sampler

    def _begin_epoch(self, session: Session, partition: Partition, key: wire.TaskKey) -> None:
        _check_not_forgotten(partition, key)
        earlier = [self._schedulers[key[0]][task.key] for task in partition.epochs(key[1])]
        for scheduler in earlier:
            if not scheduler.members:
                scheduler.use(None)
        if earlier and partition.freed:
            text = (
                f"epoch {key[2]} of task {key[1]!r} will not see the {partition.freed} rows that "
                f"{partition} has freed: declare no tasks to keep rows for several epochs"
            )
            session.send(wire.Notice(text))

    def reopen(self, partition: Partition, key: wire.TaskKey) -> TaskScheduler | None:
        """Make an epoch active again and return its scheduler, if it is archived."""
        if partition.archived(key) is None:
            return None
        self._ledger.apply(facts.EpochReopened(key))
        return self.create(partition, partition.tasks[key])

    def _archive_idle_epochs(self, partition: Partition, name: str) -> None:
        """Archive a task's idle epochs, but for the highest and those that were begun last."""
        epochs = partition.epochs(name)
        highest = max(task.key for task in epochs)
        for task in [task for task in epochs if _is_idle(task)][:-IDLE_EPOCHS]:
            if task.key == highest:
                continue
            scheduler = self._schedulers[partition.name].pop(task.key)
            self._in_use.pop(scheduler, None)
            scheduler.membership.reset()
            scheduler.use(None)
            self._ledger.apply(facts.EpochArchived(task.key, task.warning))

    def _check_config(self, scheduler: TaskScheduler, config: wire.TaskConfig) -> None:
        """Refuse a new configuration while a consumer is attached, or once a pass is read.

        A rank that has left a pass keeps its share, which steps formed anew would give out again.
        """
        if scheduler.task.config == config:
            return
        dataset_pass = pass_of(self._ledger, scheduler.partition.name)
        members = scheduler.members.values()
        is_attached = any(member.session.expiry is None for member in members)
        if is_attached or (dataset_pass and is_read(dataset_pass, scheduler.task)):
            raise ConfigError(explain.disagreement(scheduler.task, config, bool(dataset_pass)))

    def next(self, session: Session, request: wire.Next) -> None:
        if found := self.member(request.task, request.stream):
            scheduler, member = found
            if member.session is not session:
                raise malformed("its stream is another client's")
            if member.asking:
                raise malformed("its stream is waiting for a step already")
            if request.ack:
                scheduler.acks.ack_steps(member, request.ack)
            if request.stream in scheduler.members:  # its last ack may have detached it
                why = partial(explain.describe_member, scheduler, member)
                scheduler.ask(member, request, why)
                return
        raise LeaseLost(f"this stream of task {request.task[1]!r} is detached; open another")

    def offer_again(self, request: wire.Next, step: int) -> None:
        """Repeat the offer of a begun step, which may have been lost with the last controller."""
        if (found := self.member(request.task, request.stream)) and step in found[1].leases:
            found[0].delivery.offer(found[1], [found[1].leases[step].step])

    def ack(self, session: Session, request: wire.Ack) -> None:
        if (found := self.member(request.task, request.stream)) and found[1].session is session:
            scheduler, member = found
            if request.begun is not None:
                member.set_ahead(request.ahead)
                scheduler.catch_up(member, request.begun)
            scheduler.acks.ack_steps(member, request.steps)

    def recalled(self, session: Session, request: wire.Recalled) -> None:
        if (found := self.member(request.task, request.stream)) and found[1].session is session:
            scheduler, member = found
            if member.recalled_at == request.time:
                member.recalled_at = None
                if member.may_be_frozen:
                    member.may_be_frozen = False
                    scheduler.membership.mark_dirty(member)
                scheduler.delivery.end_consent(member)

    def _holder(self, lease_ref: wire.LeaseRef) -> tuple[TaskScheduler, Member] | None:
        """Find the member of a lease ref, which may have overtaken the report of its step."""
        scheduler = self.find(lease_ref.task)
        if scheduler is None or (member := scheduler.members.get(lease_ref.stream)) is None:
            return None
        if member.record.consented:
            scheduler.catch_up(member, lease_ref.step)
        return scheduler, member

    def leave(self, session: Session, request: wire.Leave) -> None:
        if (found := self.member(request.task, request.stream)) is None:
            return
        scheduler, member = found
        if member.session is not session:
            raise malformed("its stream is another client's")
        # A rank that only previews a pass may come back for the same step.
        dataset_pass = pass_of(self._ledger, request.task[0])
        if not dataset_pass or is_read(dataset_pass, scheduler.task, member.params.rank_id):
            scheduler.acks.ack_steps(member, request.ack)
        if member.attached:
            yielded = request.yielded
            if yielded is not None and member.record.begun > yielded and member.leases:
                last = next(reversed(member.leases))
                self._ledger.apply(facts.LeaseEnded(request.task, request.stream, last))
            if request.loading and scheduler.membership.rowwise:
                scheduler.membership.hold(member.cohort)
            lost = "was left by an exception" if request.lost else None
            scheduler.membership.leave(member, lost, request.error)

    def settle(self, session: Session, request: wire.Settle) -> None:
        lease_ref = request.lease_ref
        if self._ledger.fences and not request.release:
            self.check_fence(lease_ref.task, lease_ref.step, request.ids, "cannot be acked")
        if found := self._holder(lease_ref):
            scheduler, member = found
            if request.release:
                scheduler.acks.release(member, lease_ref.step, lease_ref.positions, request.error)
            else:
                scheduler.acks.ack(member, lease_ref.step, lease_ref.positions)
        elif not request.release and not self._was_acked(lease_ref, request.ids):
            raise _lease_lost(lease_ref.task, "cannot be acked", _GIVEN_UP)

    def _was_acked(self, lease_ref: wire.LeaseRef, ids: bytes) -> bool:
        partition = self._ledger.partitions.get(lease_ref.task[0])
        task = partition.tasks.get(lease_ref.task) if partition else None
        if partition and (archived := partition.archived(lease_ref.task)):
            slots = partition.table.slots_of(wire.unpack_ids(ids))
            return archived.replays or bool(
                archived.settled.contains(partition.table.ids[slots]).all()
            )
        if task is None or task.replays:
            return True
        if (step := task.steps.get(lease_ref.step)) and (
            lease_ref.rank_id in step.acked or task.config.replicas is None
        ):
            return True
        slots = task.table.slots_of(wire.unpack_ids(ids))
        unsettled = task.table.ids[slots[task.states[slots] != SETTLED]]
        return task.held_prompts.keys() >= set(unsettled.tolist())

    def check(self, lease_ref: wire.LeaseRef) -> None:
        """Raise `LeaseLost` unless these rows are still leased, and not yet settled."""
        found = self._holder(lease_ref)
        lease = found[1].leases.get(lease_ref.step) if found else None
        # Padding needs no lease, and its stream may have acked it and left.
        if not (lease.covers(lease_ref.positions) if lease else lease_ref.only_padding):
            fence, what = self._ledger.fences.get(lease_ref.step), "cannot be consumed"
            if fence:
                why = f"the controller took them back, since {fence.cause}"
            elif found and found[1].params.manual:
                why = _GIVEN_UP
            else:
                why = f"{_GIVEN_UP}. To use rows after the loop has gone on, give ack='manual'"
            raise _lease_lost(lease_ref.task, f"{what}, and nothing was written", why)

    def check_fence(self, task: wire.TaskKey, step: int, ids: bytes, consequence: str) -> None:
        """Raise `LeaseLost` if some of these rows were taken back from this step, or may be."""
        fences = self._ledger.fences
        if step in fences and (cause := fences.cause(step, wire.unpack_ids(ids))):
            raise _lease_lost(task, consequence, f"the controller took them back, since {cause}")
        scheduler = self.find(task) if step <= fences.forgotten else None
        if scheduler and _may_have_lost(scheduler.task, step, wire.unpack_ids(ids)):
            why = "their lease has ended, so long ago that the controller has forgotten how"
            raise _lease_lost(task, consequence, why)

    def consume(self, lease_ref: wire.LeaseRef) -> None:
        if found := self._holder(lease_ref):
            found[0].acks.consume(found[1], lease_ref.step, lease_ref.positions)

    def release(self, lease_ref: wire.LeaseRef, error: str | None = None) -> None:
        if found := self._holder(lease_ref):
            found[0].acks.release(found[1], lease_ref.step, lease_ref.positions, error)

    def take_back(self, lease_ref: wire.LeaseRef, cause: Error) -> None:
        """Release rows against their holder's will. Its later calls on them raise with `cause`."""
        if found := self._holder(lease_ref):
            found[0].acks.take_back(found[1], lease_ref.step, lease_ref.positions, cause)

    def note_waiting(self, lease_ref: wire.LeaseRef, waiting: bool) -> None:
        """Note whether these rows have only waited for admission, which is no failed delivery."""
        if found := self._holder(lease_ref):
            found[0].acks.note_waiting(found[1], lease_ref, waiting)

    def note_prompt(self, lease_ref: wire.LeaseRef) -> tuple[TaskScheduler, Member] | None:
        """Note that an admitted group consumes these rows. Returns their holder, if any."""
        if (found := self._holder(lease_ref)) and (lease := found[1].leases.get(lease_ref.step)):
            lease.prompts = lease.prompts.union(lease_ref.positions)
        return found

    def pause_lease(self, lease_ref: wire.LeaseRef) -> Action:
        """Stop a lease's `lease_timeout`. Returns the function that starts it again."""
        found = self._holder(lease_ref)
        return found[0].lease_timers.pause(found[1], lease_ref.step) if found else lambda: None

    def check_tags(self, partition: str, tags: list[bytes | None]) -> None:
        for scheduler in self.in_partition(partition):
            if scheduler.readiness:
                scheduler.readiness.sampler.check_tags(tags)

    # Events

    def end_session(self, session: Session, lost: str | None) -> None:
        self._by_process = None
        for scheduler in list(self._in_use):
            scheduler.membership.end_session(session, lost)
            if not (scheduler.members or _has_leases(scheduler.task)):
                del self._in_use[scheduler]

    def renew_leases(self) -> None:
        """Start the `lease_timeout` of every lease, after a restart."""
        for scheduler in self._in_use:
            scheduler.lease_timers.renew_all()

    def fail(self, partition: str, error: Error) -> None:
        for scheduler in self.in_partition(partition):
            scheduler.fail(error)

    def forget(self, partition: str) -> None:
        self.prompts.review_ends(partition)
        for scheduler in self._schedulers.pop(partition, {}).values():
            self._in_use.pop(scheduler, None)

    def advance(self, partition: Partition) -> None:
        """Advance every task of a partition that has changed."""
        schedulers = self.in_partition(partition.name)
        freed = None
        while freed != partition.freed:  # a row that one task frees may be all that another awaits
            freed = partition.freed
            for scheduler in schedulers:
                scheduler.advance()
            has_rules = partition.schema.declared.on_stale or partition.groups.awaited_filtered
            if has_rules and self._advance_groups(partition, schedulers):
                freed = None
        if partition.sealed and (stuck := [each for each in schedulers if _lacks_fields(each)]):
            self._report_stranded(partition, stuck)

    def _advance_groups(self, partition: Partition, schedulers: list[TaskScheduler]) -> bool:
        """Apply the rules for groups that span tasks. Returns whether anything changed."""
        if drop_filtered(self._ledger, partition) | self.prompts.review(partition):
            return True
        if self.prompts.drains(partition):
            if any(each.form_short_step(is_tail=True) for each in schedulers):
                return True
            return self.prompts.settle_if_acks_await_the_end(partition, schedulers)
        awaited = (group for each in schedulers for group in each.awaited_groups())
        if partition.groups.running or not any(group.complete for group in awaited):
            return False
        # The trainer waits for a finished group, which a stage may be keeping for a full step.
        return any(each.form_short_step(is_tail=False) for each in schedulers if each.is_stage)

    def _report_stranded(self, partition: Partition, stuck: list[TaskScheduler]) -> None:
        """Fail the requests that wait for fields which no declared task is left to write."""
        names = {scheduler.task.key[1] for scheduler in stuck}
        others = [scheduler for name, scheduler in self.declared(partition) if name not in names]
        if not partition.schema.declared.tasks or not all(map(_has_finished, others)):
            return
        for scheduler in stuck:
            if error := explain.stranded(partition, scheduler.task):
                scheduler.fail_idle(error)


def producer_failed(partition: Partition) -> ProducerFailed:
    return ProducerFailed(f"a producer of {partition} failed: {partition.error}")


def _evict_suspended(
    session: Session, join: wire.Join, ask: wire.Next | None, error: Error
) -> None:
    session.send(wire.Evict(join.stream, wire.ErrorInfo.of(error)))
    if ask:
        session.refuse(ask.id, error)


def _check_names(partition: Partition, key: wire.TaskKey, config: wire.TaskConfig) -> None:
    """Refuse a task that is not declared, or that balances by a field without lengths."""
    if (tasks := partition.schema.declared.tasks) and key[1] not in tasks:
        raise ConfigError(f"{partition} has no task {key[1]!r}; it declares {list(tasks)}")
    if config.balance and (problem := unbalanced(partition, config.balance)):
        raise ConfigError(f"task {key[1]!r} {problem}")
    if config.balance_tag and (problem := unread_balance(partition, config.balance_tag)):
        raise ConfigError(f"task {key[1]!r} {problem}")


def _has_leases(task: Task) -> bool:
    return any(record.leases for record in task.all_member_records())


def _is_idle(task: Task) -> bool:
    """Whether an epoch has no member, and keeps no step for some of its ranks alone."""
    if task.held_prompts:
        return False
    if task.member_records or (task.steps and task.config.replicas is None):
        return False
    size = (task.config.replicas or 0) * task.config.shares
    if any(len(task.rank_holders.get(cohort, ())) not in (0, size) for cohort in task.cohorts):
        return False
    # Lockstep ranks that all stopped early, one within a step, lose their partial acks on return.
    stopped = task.config.lockstep and not any(each.ended for each in task.all_member_records())
    return (stopped and _has_leases(task)) or not any(step.acked for step in task.steps.values())


def _check_not_forgotten(partition: Partition, key: wire.TaskKey) -> None:
    """Refuse to begin a forgotten epoch anew, while rows are left that it may have had."""
    archive, table = partition.archives.get(key[1]), partition.table
    is_forgotten = archive and archive.is_forgotten(key[2]) and table.rows
    if archive and is_forgotten and table.ids[table.first()] < archive.forgotten_rows:
        raise ConfigError(
            f"epoch {key[2]} of task {key[1]!r} in {partition} ended so many epochs ago that the "
            "controller has forgotten which rows it had: use a new epoch, or load a state of it"
        )


def _lacks_fields(scheduler: TaskScheduler) -> bool:
    return bool(scheduler.idle) and scheduler.task.count(WAITING) > 0 and scheduler.is_starved


def _has_finished(scheduler: TaskScheduler | None) -> bool:
    if scheduler is None or scheduler.task.count(SETTLED) < scheduler.task.table.rows:
        return False
    return all(member.ended for member in scheduler.members.values())


def _may_have_lost(task: Task, step_id: int, ids: Ids) -> bool:
    """Whether a step no longer holds some of these rows, in a task that has lost any."""
    if not (task.redelivered or task.dropped["failed"]):
        return False
    step = task.steps.get(step_id)
    return step is None or not np.isin(ids, step.ids[step.open]).all()


def _lease_lost(key: wire.TaskKey, consequence: str, why: str) -> LeaseLost:
    """The error for rows that are no longer leased."""
    partition, task, _ = key
    return LeaseLost(f"these rows of task {task!r} in partition {partition!r} {consequence}: {why}")

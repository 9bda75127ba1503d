"""Holds the prompts of finished groups under `on_stale="retry"`, and keeps their streams open.

    The group                                                  Its prompt is
    ---------------------------------------------------------  ---------------
    is acked by the trainer                                    done
    is filtered out or cleared, or dropped as failed or tail   done
    is stale, and in no step that the trainer has started      delivered again
    is cleared after storage has lost its rows                 delivered again
    is in a partition that is sealed, and so takes no retry    done
    is in a partition that is deleted, or sealed by an error   delivered again

Under `"wait"` the same goes for the few groups whose older rows `expiry.py` has no room for.

A stream that may get a prompt back does not end. That goes for one with held prompts, and for one
with unacked rows that a partition's groups are to consume. Only a group shows whose rows those are,
and it may come at any time after its prompt. So until a partition that retries has had its first
group, any rows that are acked by hand may be its prompts. After that, only those of a task with
the same name may be, and `check` refuses a group of any other whose stream has ended.

At the end of the data the prompts' stream waits for the trainer, the trainer for a full step, and
the seal for the stream. So once only held prompts are left, the partition *drains*: its tasks get
their short last steps without a seal. A consumer may also ack its last step only after its
stream's end, and a replay buffer may draw no more without new rows or a seal. If that is all that
is left to wait for, the prompts are done.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

import numpy as np

from tqasync import _wire as wire
from tqasync._controller.feed_interface import pass_of
from tqasync._controller.scheduling.expiry import fits
from tqasync._controller.scheduling.membership import Member
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import Session
from tqasync._controller.state import Ledger, Partition, facts
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.task import LEASED, READY, Task
from tqasync.errors import ConfigError
from tqasync.protocols import Ids


@dataclass
class PromptHandler:
    """Holds and settles prompts, by the rules above."""

    _ledger: Ledger
    _find: Callable[[wire.TaskKey], TaskScheduler | None]
    _kept_open: dict[str, set[str]] = field(default_factory=dict)
    """For a partition that retries, the partitions with streams that it keeps from ending."""

    # Holding

    def expect(
        self, partition: Partition, lease_ref: wire.LeaseRef | None, deadline: float | None
    ) -> None:
        """Keep a prompt's stream open, if a retry or its group's deadline may give it back."""
        if lease_ref is None or (scheduler := self._find(lease_ref.task)) is None:
            return
        groups, source = partition.groups, lease_ref.task[:2]
        if partition.retries and source not in groups.prompt_sources:
            others = (each for each in groups.prompt_sources if each[0] in self._ledger.partitions)
            groups.prompt_sources = {source, *others}
            self.review_ends(partition.name)
        if deadline and (member := scheduler.members.get(lease_ref.stream)):
            member.has_deadlines = True

    def check(self, partition: Partition, lease_ref: wire.LeaseRef | None) -> None:
        """Raise if the partition retries its groups, and could not retry one of this prompt."""
        if not partition.retries:
            return
        if lease_ref is None:
            raise ConfigError(
                f"{partition} has on_stale='retry', but this group consumes nothing, so there "
                "is no prompt to deliver again: pass consumes=<the prompt's meta>"
            )
        scheduler = self._find(lease_ref.task)
        if scheduler and (obstacle := self._obstacle(scheduler, lease_ref.stream)):
            raise ConfigError(
                f"{partition} has on_stale='retry', which cannot give a prompt back to a stream "
                f"that {obstacle}, as that of {scheduler.task} does: change one or the other"
            )
        if scheduler and not partition.sealed and _has_ended_early(scheduler, lease_ref.stream):
            raise ConfigError(
                f"{partition} has on_stale='retry', but the stream of {scheduler.task} ended "
                "before its first group was entered, so no worker would get a prompt again: start "
                "each group within the loop, and pass max_unacked, with which a stream waits for "
                "its unacked rows"
            )

    def _obstacle(self, scheduler: TaskScheduler, stream: str) -> str | None:
        """What keeps a stream of prompts from getting one again, if anything does."""
        member = scheduler.members.get(stream)
        if member and member.params.has_ack_lag:  # its last prompt and its end await each other
            return "has ack_lag"
        if pass_of(self._ledger, scheduler.partition.name):  # which no checkpoint holds
            return "reads a shard in place of a tq.feed"
        if scheduler.task.config.replicas is None:
            return "has replicas=None"
        return "draws with replacement" if scheduler.task.replays else None

    def check_put(self, partition: Partition, header: wire.WriteHeader) -> None:
        """As `check`, for a put that adds rows to groups of a fixed size."""
        groups = header.grouping
        if partition.retries and isinstance(groups, wire.FixedGroups):
            self.check(partition, header.consumes)
            if groups.keys != groups.keys[:1] * groups.size:
                raise ConfigError(
                    f"{partition} has on_stale='retry', which needs to know each group's prompt: "
                    "put one whole group at a time, or use tq.group"
                )
            self.expect(partition, header.consumes, None)

    def hold_for_put(
        self, session: Session, partition: Partition, header: wire.WriteHeader
    ) -> None:
        """As `hold`, for the group that a put has just added whole."""
        if partition.retries and isinstance(header.grouping, wire.FixedGroups) and header.consumes:
            group = partition.groups.sized.get(header.grouping.keys[0])
            if group and not group.prompt:  # or else it was dropped, or the put is a repeat
                self.hold(session, partition, group, header.consumes)

    def hold(
        self, session: Session, partition: Partition, group: GroupRecord, lease_ref: wire.LeaseRef
    ) -> None:
        """Hold a finished group's prompt, if it may be retried. Call this before it is consumed."""
        declared = partition.schema.declared
        if declared.on_stale not in ("retry", "wait") or lease_ref.only_padding:
            return
        if group.oldest is None:
            return
        age = 0 if group.admitted is None else group.admitted - group.oldest
        if was_stale := age > (declared.max_staleness or 0):
            session.send(wire.Notice(_describe_stale_start(partition, group)))
        if not partition.retries and (age <= 0 or was_stale or fits(partition, group)):
            return
        source = self._find(lease_ref.task)
        if source is None or self._obstacle(source, lease_ref.stream):
            return  # which `check` has refused, if "retry" was declared in time
        key, positions = group.key if group.size else None, list(lease_ref.positions)
        self._ledger.apply(
            facts.PromptHeld(
                partition.name, group.id, key, lease_ref.task, lease_ref.step, positions
            )
        )

    # Settling

    def review(self, partition: Partition) -> bool:
        """Settle the prompts of the groups that have ended. Returns whether there were any."""
        groups, before = partition.groups, len(partition.groups.with_prompt)
        if partition.sealed:
            self._settle(partition, groups.with_prompt.values(), retry=partition.error is not None)
            self.review_ends(partition.name)
        changed, groups.to_review = groups.to_review.values(), {}
        self._settle(partition, (each for each in changed if each.concluded), retry=False)
        floor = partition.oldest_allowed
        if stale := [each for each in changed if each.prompt and (each.oldest or 0) < floor]:
            trainers = list(filter(partition.is_trainer, partition.tasks.values()))
            # A replay buffer keeps the rows that it has trained on, until they are stale. The ack
            # of such a draw settles no row, so nothing would look at its prompt again.
            retry = not any(task.replays for task in trainers)
            steps = (step for task in trainers if retry for step in task.steps.values())
            started = {
                group
                for step in steps
                if step.number is not None
                for group in step.groups_at(step.open.nonzero()[0].tolist())
            }
            self._settle(partition, (each for each in stale if each not in started), retry=retry)
        return len(groups.with_prompt) < before

    def retry_lost(self, partition: Partition, ids: Ids | None) -> None:
        """Deliver again the prompts of lost rows that are being cleared. None stands for all."""
        table, blobs = partition.table, self._ledger.blobs
        if not partition.groups.with_prompt or blobs.live_units is None:
            return
        slots = table.live() if ids is None else table.slots_of(ids)
        lost = []
        for group in sorted(partition.groups_at(slots), key=lambda group: group.id):
            cells = table.cells_at(table.slots_of(np.array(group.ids, np.int64)), table.fields)
            if group.prompt and any(map(blobs.is_lost, blobs.named_in(cells).values())):
                lost.append(group)
        self._settle(partition, lost, retry=True)

    def _settle(self, partition: Partition, groups: Iterable[GroupRecord], *, retry: bool) -> None:
        for group in list(groups):
            self._ledger.apply(facts.PromptSettled(partition.name, group.id, retry))

    # The end of the data

    def kept_open(self, scheduler: TaskScheduler) -> Container[Member]:
        """Those idle members of a task at its end that may get a prompt back."""
        task, has_rows = scheduler.task, _has_rows_in_steps(scheduler.task)
        for member in scheduler.idle:
            member.kept_open_by = None
        if task.held_prompts:
            if not has_rows:  # so their groups' partitions may drain
                holders = (prompt.partition for prompt in task.held_prompts.values())
                self._ledger.dirty.update(dict.fromkeys(holders))
            return scheduler.idle
        for partition in self._ledger.retrying.values() if has_rows else ():
            if not partition.sealed:
                for member in scheduler.idle:
                    if self._may_consume(partition, scheduler, member):
                        member.kept_open_by = partition.name
                        waiting = self._kept_open.setdefault(partition.name, set())
                        waiting.add(scheduler.partition.name)
        return {member for member in scheduler.idle if member.kept_open_by}

    def _may_consume(self, partition: Partition, scheduler: TaskScheduler, member: Member) -> bool:
        """Whether a partition's groups may consume unacked rows, which this member could retry."""
        task, sources = scheduler.task, partition.groups.prompt_sources
        if self._obstacle(scheduler, member.stream):
            return False
        if task.key[:2] in sources:
            return True
        is_unacked = member.params.manual and task.cohorts.get(member.cohort.name)
        if not is_unacked or scheduler.partition.retries:
            return False
        return not sources or any(name == task.key[1] for _, name in sources)

    def review_ends(self, partition: str) -> None:
        """Have the streams that a partition keeps open looked at again, since it has changed."""
        self._ledger.dirty.update(dict.fromkeys(sorted(self._kept_open.pop(partition, ()))))

    def drains(self, partition: Partition) -> bool:
        """Whether no group can come until the partition's tasks have finished those that it has."""
        groups = partition.groups
        if groups.running or not groups.with_prompt:
            return False
        prompts = (group.prompt for group in groups.with_prompt.values())
        sources = (self._find(prompt.task) for prompt in prompts if prompt and prompt.ids)
        checked: set[TaskScheduler | None] = set()
        for scheduler in sources:
            if scheduler not in checked and not (scheduler and _awaits_only_prompts(scheduler)):
                return False
            checked.add(scheduler)
        return bool(checked)

    def settle_if_acks_await_the_end(
        self, partition: Partition, schedulers: list[TaskScheduler]
    ) -> bool:
        """Settle a drained partition's prompts, if its consumers would ack only after a seal."""
        awaits_seal = False
        for scheduler in schedulers:
            for member in scheduler.members.values():
                is_stage = not partition.is_trainer(scheduler.task)
                is_at_work = is_stage and member.params.manual and member.leases
                if not member.ended and (is_at_work or not _is_waiting(scheduler, member)):
                    return False
                awaits_seal |= bool(member.leases)
            if scheduler.idle and scheduler.readiness and scheduler.task.count(READY):
                awaits_seal |= scheduler.readiness.sampler.is_replay_buffer
        if awaits_seal:
            self._settle(partition, partition.groups.with_prompt.values(), retry=False)
        return awaits_seal


def _has_rows_in_steps(task: Task) -> bool:
    """Whether a step leases some row. One that only awaits the ack of padding does not."""
    return task.count(LEASED) > len(task.held_prompts)


def _awaits_only_prompts(scheduler: TaskScheduler) -> bool:
    """Whether a member asks for a step, and only a held prompt could make another."""
    return scheduler.is_at_end and not _has_rows_in_steps(scheduler.task)


def _is_waiting(scheduler: TaskScheduler, member: Member) -> bool:
    """Whether a member waits for a step, or may be iterated in turn with a rank that does."""
    if member in scheduler.idle:
        return True
    if member.queue or not scheduler.task.config.lockstep or scheduler.is_stage:
        return False
    return any(peer.session.process == member.session.process for peer in scheduler.idle)


def _describe_stale_start(partition: Partition, group: GroupRecord) -> str:
    outcome = "delivered again and again" if partition.retries else "never trained on"
    return (
        f"group {group.key!r} of {partition} has rows of version {group.oldest}, which were stale "
        f"when it was admitted at version {group.admitted}: start such a rollout afresh, or its "
        f"prompt is {outcome}"
    )


def _has_ended_early(scheduler: TaskScheduler, stream: str) -> bool:
    """Whether a stream has ended short of its `max_steps`, and so has every other of its task."""
    member = scheduler.members.get(stream)
    if member is None or not member.ended or member.record.begun == member.params.max_steps:
        return False
    return all(each.ended for each in scheduler.members.values())

"""Forms a task's steps, offers them ahead of time, and tells each member when to begin or end.

The state machine of a step's life:

1. A step is formed for one cohort, when a member has room to prefetch or asks for one. The step
   leases its rows, and pins their cells as they are then.
2. An offer only lets a member fetch. To yield the step it needs `Begin` or `Consent`
   (`delivery.py`). Without those, the offer can be revoked even if the member is busy or stopped.
3. A step gets its number when its first member begins it.
4. A step is finished when every rank of its cohort has settled its share (`acks.py`).
5. A step that cannot finish is undone (`membership.py`). Its open rows return to the sampler, and
   a later step takes its number, unless it was stale.
6. A step that a restart left unfinished is judged again only when a member asks for it.

    State     Event                                Facts, and [messages]               Next state
    --------  -----------------------------------  ----------------------------------  ----------
    (none)    the sampler selects rows             StepFormed                          formed
    formed    a member has credit                  [Offer]                             formed
    either    a quick member begins one before it  ConsentChanged, [Consent]           the same
    formed    the first member asks, or reports    StepStarted, LeaseGranted, [Begin]  started
    formed    a row goes stale, a group breaks,    RowsReturned, StepRetired,          undone
              another cohort's member is idle, or  [Revoke]
              it is extra and outdated
    started   another member asks, or reports      LeaseGranted, [Begin]               started
    started   a share is settled, not the last     LeaseEnded, ShareAcked              started
    started   the last share is settled            LeaseEnded, RowsFinished,           finished
                                                   StepRetired
    either    a lockstep member is lost, and the   AcksReset, [Evict]                  the same
              cohort's steps are all whole
    either    a member is lost in any other case   AcksReset, RowsReturned,            undone
                                                   StepRetired, [Evict]
    either    lockstep ranks come back in another  AcksReset, StepRepacked             the same
              number, and the steps are all whole

`Task.steps` holds the formed and the started steps, and `Task.unstarted` the formed ones. Under
`replicas=None` rule 4 does not apply: a step stays until its rows are cleared.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial
from math import inf

from tqasync import _wire as wire
from tqasync._controller.feed_interface import step_fields
from tqasync._controller.scheduling.acks import AckHandler
from tqasync._controller.scheduling.delivery import Delivery
from tqasync._controller.scheduling.expiry import ExpiryPlanner
from tqasync._controller.scheduling.lease_timers import LeaseTimers
from tqasync._controller.scheduling.locality import TaskLocality
from tqasync._controller.scheduling.membership import Cohort, Member, Membership
from tqasync._controller.scheduling.planning import StepPlanner
from tqasync._controller.scheduling.readiness import ReadinessTracker
from tqasync._controller.scheduling.replay_buffer import ReplayBuffer
from tqasync._controller.scheduling.sampler_host import CheckedSampler, Choice, TaskFault
from tqasync._controller.scheduling.step_size import StepSizeLimit
from tqasync._controller.sessions import LikeWaits, ParkedRequest, Session
from tqasync._controller.state import Ledger, Partition, facts
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.task import LEASED, READY, WAITING, MemberRecord, Step, Task
from tqasync.errors import ConfigError, Error
from tqasync.protocols import Request


class TaskScheduler:
    """Forms one task's steps, and delivers them to its members."""

    def __init__(
        self,
        ledger: Ledger,
        partition: Partition,
        task: Task,
        kept_open: Callable[["TaskScheduler"], Container[Member]],
    ) -> None:
        """`kept_open` gives the idle members that may get a prompt back, and so must not end."""
        self._ledger = ledger
        self._kept_open = kept_open
        self.partition = partition
        self.task = task
        self.membership = Membership(ledger, partition, task)
        self.members = self.membership.members
        """The attached consumers, by stream."""

        self.acks = AckHandler(ledger, self.membership)
        self.lease_timers = LeaseTimers(self.membership, self.acks)
        self.delivery = Delivery(ledger, partition, self.membership)
        self._size_limit = StepSizeLimit(ledger.bookkeeping, partition, task)
        self._planner = StepPlanner(partition, task, self._size_limit)
        self.replay_buffer = ReplayBuffer(partition, self.membership)
        self._expiry = ExpiryPlanner(partition, task)
        self.readiness: ReadinessTracker | None = None

        # Members that want a new step, in the order in which they are served:
        self._overdue: dict[Member, None] = {}  # idle for longer than `max_wait`
        self.idle: dict[Member, None] = {}  # asking, with nothing to begin
        self._prefetching: dict[Member, None] = {}  # with room to prefetch
        members = self.members.values()
        self._waits = LikeWaits(lambda: (member.asking for member in members if member.asking))
        self._crowded = self._warned = False

    def use(self, sampler: CheckedSampler | None) -> None:
        """Replace the task's sampler, or discard it."""
        if self.readiness:
            self.readiness.close()
        self._ledger.note(facts.SamplerReplaced(self.task.key, anew=sampler is not None))
        self.readiness = None
        self.replay_buffer.lift_rate_limit()
        self.delivery.forget_extra_steps()
        if sampler is not None:
            self.readiness = ReadinessTracker(self._ledger, self.partition, self.task, sampler)

    def ask(self, member: Member, request: wire.Next, why: Callable[[], str]) -> None:
        """Park a member's request for its next step. `why` says what it is waiting for."""

        def withdraw() -> None:
            member.stop_asking()
            member.set_ahead(0)
            self.membership.mark_dirty(member)

        self.delivery.end_consent(member)
        self.acks.ack_padding(member)
        member.set_ahead(request.ahead)
        member.revoked = 0
        member.asking = ParkedRequest(
            member.session, request.id, request.timeout, why, withdraw, like=self._waits
        )
        if member.params.max_wait is not None:
            clock = member.session.clock
            when = clock.now + member.params.max_wait
            member.max_wait_timer = clock.at(when, partial(self.membership.mark_dirty, member))
        self.membership.mark_dirty(member)

    def catch_up(self, member: Member, step: int) -> None:
        """Begin a member's steps up to this one, which it has yielded by its consent."""
        queue, record, now = member.queue, member.record, member.session.clock.now
        count = 0
        while record.consented and queue[0].id <= step:
            self.acks.ack_padding(member)
            self.delivery.begin(member)
            count += 1
        if count:
            member.timer.note_reported(count, now)
            self._send_task_warning()
            self.membership.mark_dirty(member)

    def fail(self, error: Error) -> None:
        """Evict every member, and give their rows back."""
        if isinstance(error, TaskFault):
            error = ConfigError(f"{self.task} {error}", ids=error.ids)
        self.membership.evict(self.members.values(), error)
        self.membership.reset()
        self.use(None)
        self._schedule()

    def make_room(self) -> bool:
        """Form a step if the queue is full and the sampler is only holding out for more rows."""
        task, before = self.task, self._ledger.next_step
        if not self.is_starved or task.count(READY) < task.config.step_size:
            return False
        self._crowded = True
        self.advance()
        self._crowded = False
        if self._ledger.next_step == before:
            return False
        if not self._warned:
            self._warned = True
            text = (
                f"sampler {task.config.sampler!r} of {task} wants more rows than {self.partition} "
                "has room for, so its order depends on timing: lower `window`, or raise `capacity`"
            )
            self._warn(text)
        return True

    def form_short_step(self, *, is_tail: bool) -> bool:
        """Form a step of the ready rows for an idle member. Returns whether anything changed.

        With `is_tail` it waits for rows that lack fields, and follows `tail`, as after a seal.
        """
        if not (self.idle and self.task.count(READY)) or (is_tail and self.task.count(WAITING)):
            return False
        try:
            return self._form_steps(short=True, is_tail=is_tail)
        except TaskFault as fault:
            self.fail(fault)
            return True

    def advance(self) -> None:
        """Form, offer and begin all the steps that can be. A `TaskFault` fails the task."""
        try:
            self._schedule()
            if self.readiness and self.readiness.sampler.is_replay_buffer:
                self.replay_buffer.review(self.readiness.sampler)
        except TaskFault as fault:
            self.fail(fault)

    def _schedule(self) -> None:
        task, delivery, dirty = self.task, self.delivery, self.membership.dirty
        while True:
            if (changes := task.changes) and (
                changes.returned or changes.updated or changes.withdrawn
            ):
                self.membership.undo_draws()
                delivery.note_changes(changes)
            if self.idle:
                delivery.pass_on_returned()
            if self.readiness and self.readiness.refresh() and self.membership.undo_invalid():
                continue
            if self.membership.held and self.membership.stop_holding():
                continue
            if delivery.undo_outdated():
                continue
            if task.grouped and task.unstarted and self._undo_overtaken():
                continue
            if dirty:
                members = list(dirty)
                dirty.clear()
                for member in members:
                    self._serve(member)
            elif not (self._form_steps() or self._undo_prefetched() or self._end_streams()):
                break
        delivery.give_consent()
        if task.just_loaded:
            self._free_slots_if_stuck()

    # One member

    def _serve(self, member: Member) -> None:
        """Send a member its offers, answer its request if possible, and note what it wants."""
        for wanting in (self._overdue, self.idle, self._prefetching):
            wanting.pop(member, None)
        if not member.attached or member.may_be_frozen:
            return
        queue, params, membership = member.queue, member.params, self.membership
        is_resumed = member.asking and queue and queue[0].id in membership.resumed
        if is_resumed and not membership.is_current(queue[0]):
            if self.task.replays and self.task.votes:
                self._warn(
                    f"{self.task} draws its next steps again, so they differ from those of an "
                    "unbroken run: rows that it had prefetched have since changed or gone"
                )
            membership.undo(list(queue))
            return
        if member.ahead and self.readiness and self.readiness.sampler.awaits_full_steps:
            self.delivery.extend(member)
        if member.offered < len(queue):
            self.delivery.offer_steps(member)
        closed, cohort = self.task.closed, member.cohort.name
        if member.asking and member.credit and queue and queue[0].fault:
            self._refuse(member, queue[0], queue[0].fault)
        elif member.asking and member.offered:
            if member.may_take(len(member.record.positions(queue[0]))):
                self._begin(member)
        elif member.asking and (cohort in closed or member.record.begun == params.max_steps):
            self._end(member)
        if cohort in closed or len(queue) >= member.credit:
            return
        self._prefetching[member] = None
        if member.asking and not queue and member.may_take(self.task.config.batch_size):
            self.idle[member] = None
            if member.max_wait_timer and not member.max_wait_timer.action:
                self._overdue[member] = None

    def _begin(self, member: Member) -> None:
        step, parked = self.delivery.begin(member), member.stop_asking()
        assert parked is not None
        member.timer.note(parked.since, member.session.clock.now)
        if member.params.lease_timeout:
            self.lease_timers.renew(member, step.id)
        self._send_task_warning()
        parked.answer(self.delivery.begin_reply(member, parked.request, step))

    def _send_task_warning(self) -> None:
        if self.task.warning:
            self._warn(self.task.warning)
            self.task.warning = ""

    def _warn(self, text: str) -> None:
        for session in {member.session for member in self.members.values()}:
            session.send(wire.Notice(text))

    def _refuse(self, member: Member, step: Step, fault: wire.ErrorInfo) -> None:
        """Raise a faulty step's error in the member, unless the step can be formed anew."""
        if not self.membership.is_current(step):  # the rows have been updated or cleared
            self.membership.undo([queued for queued in member.queue if queued.number is None])
        elif parked := member.stop_asking():
            member.refused = fault.error()
            parked.fail(member.refused)

    def _end(self, member: Member) -> bool:
        """End a member's stream, unless it must ack first. Returns whether it ended."""
        params = member.params
        if member.leases and params.manual and (params.max_unacked or member.has_deadlines):
            return False
        self._send_task_warning()
        if parked := member.stop_asking():
            parked.answer(wire.End(parked.request, self.delivery.progress_of(member)))
        self._ledger.apply(facts.StreamEnded(self.task.key, member.stream))
        self.membership.mark_dirty(member)
        if not member.leases:
            self.membership.leave(member)
        elif not member.params.manual:
            self.lease_timers.renew(member, member.record.latest)
        return True

    # The whole task. Each of these says whether it changed anything.

    def _form_steps(self, *, short: bool = False, is_tail: bool = False) -> bool:
        """Ask the sampler for a step, or for several, for the member that needs one most."""
        member = next(iter(self._overdue or self.idle or self._prefetching), None)
        if member is None or self.readiness is None or self.readiness.fields is None:
            return False
        if self.task.goal or self.readiness.clears:
            return False
        if self.task.step_bytes > self._ledger.bookkeeping.bound and self._holds_back(member):
            return False
        task, config, sampler = self.task, self.task.config, self.readiness.sampler
        # A tail is dropped only for a member that asks: until then rows may still join it.
        # So is the rest of a rate-limited buffer, to which draws may still come back.
        last = self._complete and (
            member in self.idle or not (config.tail == "drop" or sampler.limits_rate)
        )
        flush = short or member in self._overdue or (member in self.idle and self._holds_up_groups)
        size, fields, ready = config.step_size, len(self.readiness.fields), task.count(READY)
        if sampler.awaits_full_steps and ready < (1 if last or flush else size):
            return False
        count = max(min(member.credit - len(member.queue), ready // size), 1) if member.extra else 1
        request = Request(
            size=count * self._size_limit.size_to_request(fields),
            sealed=last,
            flush=flush,
            epoch=task.key[2],
            crowded=self._crowded,
            reach=self.readiness.reach,
        )
        if sampler.locality:
            sampler.locality.serve(member, self.members.values())
        if task.grouped and self._expiry.applies():
            choice = self._expiry.select(sampler, request)
        else:
            while (choice := sampler.select(task, request)) is None and count > 1:
                count //= 2  # since a shuffle holds back a window that is not yet whole
                request = replace(request, size=count * size)
        if choice is None:
            if last and (left := task.count(READY)):
                raise sampler.fault(f"neither selects nor drops the last {left} rows")
            return False
        if choice.size == request.size < size:
            self._size_limit.check(size, fields, repeats=size)
        for reason, rows in choice.dropped.items():
            self._ledger.apply(facts.RowsDropped(task.key, rows, reason))
            choice = choice._replace(slots=task.table.slots_of(choice.ids))
        if (last or is_tail) and config.tail == "drop" and choice.size < config.step_size:
            leaving = choice.ids if choice.kept is None else choice.ids[~choice.kept]
            self._ledger.apply(facts.RowsDropped(task.key, leaving, "tail"))
        elif choice.size:
            cohort = member.cohort
            if self.partition.blobs.has_units and not config.lockstep:
                wanting = self._overdue or self.idle or self._prefetching
                cohort = TaskLocality(self.partition, config).nearest(choice.ids, wanting)
            self._add_steps(self.readiness, choice.split(count), cohort)
        return True

    def _holds_back(self, member: Member) -> bool:
        """Whether a member gets no new step while the task's steps pass the bookkeeping bound."""
        return member not in self.idle or self.has_too_many_draws

    def _add_steps(
        self, readiness: ReadinessTracker, choices: list[Choice], cohort: Cohort
    ) -> None:
        """Form a step of each choice, and queue them for a cohort's members."""
        ledger = self._ledger
        fields = step_fields(ledger, self.partition.name, readiness.fields or ())
        formed = [
            self._planner.plan(readiness, choice, id, cohort.name, fields)
            for id, choice in enumerate(choices, ledger.next_step)
        ]
        ledger.form_steps(formed)
        steps = [self.task.steps[fact.step] for fact in formed]
        for member in cohort.members:
            member.queue += steps
        self.membership.dirty.update(cohort.members)

    def _undo_prefetched(self) -> bool:
        """Undo a step that another cohort has only prefetched, for a member that is idle."""
        if not (self.idle and self.task.unstarted):
            return False
        for step in self.membership.without_consent(self.task.unstarted.values()):
            # How many rows make a step of groups is not known ahead, so an idle member may find
            # it too large for its `max_unacked` as well, and the two would pass it back and forth.
            readers = self.membership.readers_of(step)
            is_asked_for = any(member.asking and not member.may_be_frozen for member in readers)
            if not (self.task.grouped and is_asked_for):
                self.membership.undo([step])
                return True
        return False

    def _undo_overtaken(self) -> bool:
        """Undo the prefetched steps, if they would make an older group go stale."""
        if not (self._expiry.applies() and self._expiry.is_overtaken()):
            return False
        return self.membership.undo(list(self.task.unstarted.values()))

    def _end_streams(self) -> bool:
        """End the streams that no row can still reach."""
        task = self.task
        if not self.is_at_end:
            return False
        if self.membership.undo_held():  # their ranks may never come
            return True
        ended, kept_open = False, self._kept_open(self)
        for member in list(self.idle):
            cohort = member.cohort
            elsewhere = len(task.steps) - len(task.cohorts.get(cohort.name, ()))
            may_return = elsewhere and cohort.size is not None
            may_end = member.leases or not may_return
            if may_end and member not in kept_open and self._end(member):
                ended = True
                self.membership.close(cohort)
        return ended

    def _free_slots_if_stuck(self) -> None:
        """Free the admission slots of the steps that a loaded state counts, if all else waits.

        They await a `set_version` that came after the checkpoint, and that the job did not repeat.
        """
        partition, task, groups = self.partition, self.task, self.partition.groups
        if not task.grouped or self.is_stage or partition.admits_groups or not self.is_starved:
            return
        is_complete = all(len(each.cohort.members) == each.cohort.size for each in self.idle)
        if is_complete and len(groups.waiting) < task.config.step_size:
            self._ledger.apply(facts.VersionSet(partition.name, partition.version))
            self._warn(
                f"{task} resumes in {partition} at version {partition.version}, which has not "
                "risen since the last step of its state: call set_version after loading it"
            )

    @property
    def _holds_up_groups(self) -> bool:
        """Whether no more rows can come until this task has passed on the few that it has."""
        partition = self.partition
        may_be_short = self.is_stage if self.task.grouped else not self.task.config.ranked
        return may_be_short and not partition.admits_groups and not partition.groups.running

    @property
    def _complete(self) -> bool:
        """Whether every row that this task will ever see has become ready."""
        return self.partition.sealed and not self.task.count(WAITING)

    # What other parts of the controller tell it

    def evict_rank(self, rank_id: wire.RankId, error: Error) -> None:
        """Detach the members with this rank id, and send each the error. Their peers go on."""
        leaving = (member for member in self.members.values() if member.params.rank_id == rank_id)
        self.membership.evict(leaving, error)

    def release_cleared(self) -> None:
        """Retire or undo the steps that only keep cleared rows pinned."""
        self.membership.retire_cleared()
        self.membership.undo_cleared()

    def fail_idle(self, error: Error) -> None:
        """Fail the requests of the members that have nothing to begin."""
        for member in self.idle:
            if parked := member.stop_asking():
                parked.fail(error)
            self.membership.mark_dirty(member)
        self.advance()

    def restore(
        self,
        session_of: Callable[[MemberRecord], Session],
        replayed: CheckedSampler | None,
        fields: tuple[str, ...] | None,
        make_sampler: Callable[[Partition, wire.TaskConfig], CheckedSampler] | None,
    ) -> None:
        """Rebuild the members from a loaded ledger, and take up the sampler that was replayed.

        Without one, `make_sampler` makes a new one. It is None if the task had no sampler.
        """
        partition, task = self.partition, self.task
        self.membership.rebuild(session_of)
        try:
            if replayed:
                self.readiness = ReadinessTracker(self._ledger, partition, task, replayed, fields)
            else:
                task.reset_ready()
                if make_sampler:
                    self.use(make_sampler(partition, task.config))
            # The sampler must see the waiting rows, to tell them from those that now come back.
            if self.readiness and self.readiness.refresh():
                self.membership.undo_invalid()
        except ConfigError as error:
            self.fail(error)
        self.membership.reset_vacant_cohorts()
        sampler = self.readiness and self.readiness.sampler
        self.delivery.restore(may_extend=bool(sampler and sampler.awaits_full_steps))

    def restart_cohort(
        self, name: str, finished: Iterable[int], error: Error, *, others_too: bool
    ) -> list[int]:
        """Evict a cohort's members, and have its next ones start after the `finished` steps.

        Returns, for each undone one of those steps, how many of its rows could not be counted.
        """
        membership, task, missed = self.membership, self.task, []
        cohorts = [each for each in membership.cohorts.values() if others_too or each.name == name]
        membership.evict([member for cohort in cohorts for member in cohort.members], error)
        for id in finished:
            if step := task.steps.get(id):
                membership.resumed.discard(id)
                if step.number is None:
                    self._ledger.apply(facts.StepStarted(task.key, id))
                self._ledger.finish_steps(task.key, [id])
            else:
                missed.append(self._count_undone(name, id))
        for cohort in cohorts:
            membership.hold(cohort)
            membership.reset_cohort(cohort)
        membership.clear_votes(name)
        return missed

    def _count_undone(self, cohort: str, id: int) -> int:
        """Count an undone step as finished. Returns how many of its rows were cleared or taken."""
        task = self.task
        self.membership.undo(list(task.unstarted.values()))  # they may hold the rows that came back
        entry = task.progress[cohort].in_flight[id]
        assert entry.returned is not None
        slots = task.table.slots_of(entry.returned)
        ids = task.table.ids[slots[task.states[slots] < LEASED]]
        self._ledger.apply(facts.UndoneStepCounted(task.key, cohort, id, ids, entry.stale))
        return len(entry.returned) - len(ids) - sum(entry.dropped.values())

    def start_again(self, mark: wire.Watermark) -> None:
        """Start the task anew, to skip the rows that `mark` covers. No member may be attached."""
        self.membership.reset()
        self.use(None)
        self._ledger.apply(facts.TaskRepositioned(self.task.key, mark))

    # What other parts of the controller ask

    @property
    def latest(self) -> tuple[int, list[int] | None] | None:
        """The partition's version when the last step started, and those of that step's rows."""
        return self.delivery.latest

    @property
    def is_stage(self) -> bool:
        """Whether the task is any other than the one whose steps admission counts."""
        return not self.partition.is_trainer(self.task)

    @property
    def is_at_end(self) -> bool:
        """Whether a member asks for a step, and only a row that comes back could make another."""
        return bool(self.idle) and self._complete and not self.task.count(READY)

    def awaited_groups(self) -> list[GroupRecord]:
        """The groups that would go stale, and for which an idle member's next step waits."""
        return self._expiry.awaited() if self.idle and self._expiry.applies() else []

    def rows_needed(self) -> float:
        """How many rows must be appended before `advance` can do more than mark them as ready.

        Call this right after `advance`. It may be too low, but is never too high.
        """
        task, readiness = self.task, self.readiness
        if readiness is None:
            return inf
        if not readiness.only_queues_rows or self._overdue or self._holds_up_groups:
            return 1
        missing = task.config.step_size - task.count(READY) - task.count(WAITING)
        if missing > 0 and not task.count(READY) and self.idle:
            has_max_wait = (member.params.max_wait is not None for member in self.idle)
            return 1 if any(has_max_wait) else missing  # which decides whether the task is starved
        if missing > 0:
            return missing
        return 1 if self._prefetching or task.count(READY) < task.config.step_size else inf

    @property
    def has_too_many_draws(self) -> bool:
        """Whether a replay must wait for acks. One row may serve any number of its steps."""
        return self.task.replays and self.task.step_bytes > self._ledger.bookkeeping.ceiling

    @property
    def can_step(self) -> bool:
        """Whether some consumer could begin a step without any further row."""
        if any(member.queue for member in self.members.values()) or self._awaits_a_rank:
            return True
        return not self._prefetching and self.task.count(READY) >= self.task.config.step_size

    @property
    def is_starved(self) -> bool:
        """Whether all consumers wait, and nothing but a new row or field would let one go on."""
        members = [member for member in self.members.values() if not member.ended]
        if not members or len(self.idle) < len(members) or self._awaits_a_rank:
            return False
        if any(member.params.manual and member.leases for member in self.members.values()):
            return False
        will_flush = (member.params.max_wait is not None for member in members)
        return not (self.task.count(READY) and any(will_flush))

    @property
    def _awaits_a_rank(self) -> bool:
        cohorts = map(self.membership.cohort, self.task.cohorts)
        return any(len(cohort.members) < (cohort.size or 0) for cohort in cohorts)

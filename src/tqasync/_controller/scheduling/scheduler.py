"""Forms a task's steps, offers them ahead of time, and tells each member when to begin or end.

An offer only lets a member fetch. It needs `Begin` to yield the step, so the dealer can take an
offer back from a member that is busy or stopped, and knows exactly which rows were delivered.
"""

from bisect import bisect_left
from functools import partial

from tqasync import _wire as wire
from tqasync._controller.scheduling import explain as diagnosis
from tqasync._controller.scheduling import locality
from tqasync._controller.scheduling import progress as headway
from tqasync._controller.scheduling.acks import AckHandler
from tqasync._controller.scheduling.members import Cohort, Member
from tqasync._controller.scheduling.membership import Membership
from tqasync._controller.scheduling.readiness import ReadinessTracker
from tqasync._controller.scheduling.sampler_host import CheckedSampler, TaskFault
from tqasync._controller.scheduling.steps import form
from tqasync._controller.sessions import ParkedRequest
from tqasync._controller.state import facts
from tqasync._controller.state.feed_offsets import with_landmark
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.progress import mark_of
from tqasync._controller.state.task import READY, WAITING, Step, Task
from tqasync.errors import ConfigError, Error
from tqasync.protocols import Request


class TaskScheduler:
    def __init__(self, ledger: Ledger, partition: Partition, task: Task) -> None:
        self._ledger = ledger
        self.partition = partition
        self.task = task
        self.membership = Membership(ledger, partition, task)
        self.settling = AckHandler(ledger, self.membership)
        self.pool: ReadinessTracker | None = None
        self.latest: tuple[int, list[int] | None] | None = None
        """The partition's version when the last step started, and those of that step's rows."""

        # Members that want a new step, in the order in which they are served:
        self._overdue: dict[Member, None] = {}  # idle for longer than `max_wait`
        self.idle: dict[Member, None] = {}  # asking, with nothing to begin
        self._hungry: dict[Member, None] = {}  # with room to prefetch
        self._crowded = self._warned = False

    def use(self, sampler: CheckedSampler | None) -> None:
        if self.pool:
            self.pool.close()
        self._ledger.note(facts.SamplerReplaced(self.task.key, anew=sampler is not None))
        self.pool = (
            None
            if sampler is None
            else ReadinessTracker(self._ledger, self.partition, self.task, sampler)
        )

    def ask(self, member: Member, request: int, timeout: float | None) -> None:
        def withdraw() -> None:
            member.stop_asking()
            self.membership.stir(member)

        if member.params.manual and member.leases:
            # Padding needs no ack from a consumer that acks row by row.
            step = next(reversed(member.leases.values())).step
            if step.padding:
                self.settling.ack(member, step.id, step.padding)
        explain = partial(diagnosis.of_consumer, self.partition, self.membership, member)
        member.revoked = 0
        member.asking = ParkedRequest(member.session, request, timeout, explain, withdraw)
        if member.params.max_wait is not None:
            clock = member.session.clock
            when = clock.now + member.params.max_wait
            member.patience = clock.at(when, partial(self.membership.stir, member))
        self.membership.stir(member)

    def fail(self, error: Error) -> None:
        """Evict every member, and give their rows back."""
        self.membership.evict(self.membership.members.values(), error)
        self.membership.reset()
        self.use(None)
        self._deal()

    def make_room(self) -> bool:
        """The queue is full. Form a step if the sampler was only holding out for more rows."""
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
            for session in {member.session for member in self.membership.members.values()}:
                session.send(wire.Notice(text))
        return True

    def advance(self) -> None:
        """Do all that can be done now."""
        try:
            self._deal()
        except TaskFault as fault:
            self.fail(ConfigError(f"{self.task} {fault}", ids=fault.ids))

    def _deal(self) -> None:
        dirty = self.membership.dirty
        while True:
            self.membership.undo_draws()
            if self.pool and self.pool.refresh() and self.membership.undo_spoilt():
                continue
            if dirty:
                members = list(dirty)
                dirty.clear()
                for member in members:
                    self._serve(member)
            elif not (self._form() or self._recall() or self._conclude()):
                return

    # One member

    def _serve(self, member: Member) -> None:
        for wanting in (self._overdue, self.idle, self._hungry):
            wanting.pop(member, None)
        if not member.attached:
            return
        self._offer(member)
        queue, params = member.queue, member.params
        if member.asking and member.credit and queue and queue[0].fault:
            self._refuse(member, queue[0], queue[0].fault)
        elif member.asking and member.offered:
            if member.may_take(len(member.positions(queue[0]))):
                self._begin(member)
        elif member.asking and (member.cohort.closed or member.begun == params.max_steps):
            self._end(member)
        if member.cohort.closed or len(queue) >= member.credit:
            return
        self._hungry[member] = None
        if member.asking and not queue and member.may_take(self.task.config.batch_size):
            self.idle[member] = None
            if member.patience and not member.patience.action:
                self._overdue[member] = None

    def _offer(self, member: Member) -> None:
        while member.offered < min(member.credit, len(member.queue)):
            step = member.queue[member.offered]
            if step.fault:
                return
            member.offered += 1
            self.offer(member, step)

    def offer(self, member: Member, step: Step) -> None:
        positions = member.positions(step)
        rows = slice(positions.start, positions.stop)
        first, stop = bisect_left(step.padding, rows.start), bisect_left(step.padding, rows.stop)
        offer = wire.Offer(
            stream=member.stream,
            step=step.id,
            start=positions.start,
            row_metadata=step.row_metadata.between(rows.start, rows.stop),
            layout=self.partition.layout(step.fields, step.cells[rows]),
            padding=step.padding[first:stop],
            micro_batches=step.shares[member.record.share],
            totals=step.totals,
        )
        member.session.send(offer)

    def _begin(self, member: Member) -> None:
        step = member.queue.popleft()
        resumed = self.membership.resumed.pop(step.id, None)
        if step.number is None:
            self._ledger.apply(facts.StepStarted(self.task.key, step.id))
            self.latest = step.version, step.row_metadata.versions
        elif resumed:
            self._ledger.apply(facts.StepRepeated(self.task.key, step.id))
        member.step = step.number
        self._ledger.apply(facts.LeaseGranted(self.task.key, member.stream, step.id))
        member.offered -= 1
        member.refused = None
        wait = member.stop_asking()
        assert wait is not None
        assert step.number is not None
        member.pace.note(wait.since, member.session.clock.now)
        progress = headway.of(self.partition, self.task, member)
        wait.answer(wire.Begin(wait.request, step.id, step.number, step.position, progress))

    def _refuse(self, member: Member, step: Step, fault: wire.ErrorInfo) -> None:
        if not self.membership.is_current(step):  # the rows have been mended or cleared
            self.membership.undo([it for it in member.queue if it.number is None])
        elif wait := member.stop_asking():
            member.refused = fault.error()
            wait.fail(member.refused)

    def _end(self, member: Member) -> bool:
        if member.leases and member.params.manual and member.params.max_unacked:
            return False
        if wait := member.stop_asking():
            wait.answer(wire.End(wait.request, headway.of(self.partition, self.task, member)))
        self._ledger.apply(facts.StreamEnded(self.task.key, member.stream))
        self.membership.stir(member)
        if not member.leases:
            self.membership.leave(member)
        return True

    # The whole task. Each of these says whether it changed anything.

    def _form(self) -> bool:
        member = next(iter(self._overdue or self.idle or self._hungry), None)
        if member is None or self.pool is None or self.pool.fields is None:
            return False
        if self.task.goal or self.pool.clears:
            return False
        task, config = self.task, self.task.config
        # A tail is dropped only for a member that asks: until then rows may still join it.
        last = self._complete and (config.tail != "drop" or member in self.idle)
        flush = member in self._overdue or (member in self.idle and self._holds_up_groups)
        request = Request(
            size=config.step_size,
            sealed=last,
            flush=flush,
            epoch=task.key[2],
            crowded=self._crowded,
            reach=self.pool.reach,
        )
        if isinstance(by_host := self.pool.sampler.inner, locality.FifoByHost):
            by_host.serve(member, self.membership.members.values())
        choice = self.pool.sampler.select(task, request)
        if choice is None:
            if last and (left := task.count(READY)):
                raise self.pool.sampler.fault(f"neither selects nor drops the last {left} rows")
            return False
        for reason, rows in choice.dropped.items():
            self._ledger.apply(facts.RowsDropped(task.key, rows, reason))
        if last and config.tail == "drop" and choice.units < config.step_size:
            leaving = choice.ids if choice.kept is None else choice.ids[~choice.kept]
            self._ledger.apply(facts.RowsDropped(task.key, leaving, "tail"))
        elif choice.units:
            step, cohort = self._ledger.next_step, member.cohort
            if self.partition.blobs.has_units and not config.lockstep:
                wanting = self._overdue or self.idle or self._hungry
                cohort = locality.nearest(self.partition, config, choice.ids, wanting)
            slots, order = task.table.slots_of(choice.ids), self.pool.order
            mark = mark_of(task.table, slots, order)
            mark = with_landmark(self._ledger, self.partition, slots, order, mark)
            self._ledger.apply(form(task, step, cohort.name, self.pool.fields, choice, mark))
            self._hand_out(task.steps[step], cohort)
        return True

    def _hand_out(self, step: Step, cohort: Cohort) -> None:
        for member in cohort.members:
            member.queue.append(step)
            self.membership.dirty[member] = None

    def _recall(self) -> bool:
        """Take a step that another lane has only prefetched, for a member with nothing to do."""
        for step in self.task.unstarted.values() if self.idle else ():
            # How many rows make a step of groups is not known ahead, so an idle member may find
            # it too large for its `max_unacked` as well, and the two would pass it back and forth.
            if not (
                self.task.grouped and any(it.asking for it in self.membership.readers_of(step))
            ):
                self.membership.undo([step])
                return True
        return False

    def _conclude(self) -> bool:
        """End the streams that no row can still reach."""
        task = self.task
        if not self.idle or not self._complete or task.count(READY):
            return False
        ended = False
        for member in list(self.idle):
            cohort = member.cohort
            elsewhere = len(task.steps) - len(task.cohorts.get(cohort.name, ()))
            may_return = elsewhere and cohort.seats is not None
            if (member.leases or not may_return) and self._end(member):
                ended = True
                if not cohort.closed:
                    self.membership.close(cohort)
                    self.membership.dirty.update(cohort.members)
        return ended

    @property
    def _holds_up_groups(self) -> bool:
        """Whether no more rows can come until this task has passed on the few that it has."""
        partition = self.partition
        if self.task.config.ranked or self.task.grouped:
            return False
        return not partition.admits_groups and not partition.groups.running

    @property
    def _complete(self) -> bool:
        """Whether every row that this task will ever see has become ready."""
        return self.partition.sealed and not self.task.count(WAITING)

    # What other parts of the controller ask

    @property
    def can_step(self) -> bool:
        """Whether some consumer could begin a step without any further row."""
        if (
            any(member.queue for member in self.membership.members.values())
            or self._awaits_a_rank_id
        ):
            return True
        return not self._hungry and self.task.count(READY) >= self.task.config.step_size

    @property
    def is_starved(self) -> bool:
        """Whether all consumers wait, and nothing but a new row or field would let one go on."""
        members = [member for member in self.membership.members.values() if not member.ended]
        if not members or len(self.idle) < len(members) or self._awaits_a_rank_id:
            return False
        if any(it.params.manual and it.leases for it in self.membership.members.values()):
            return False
        return not (
            self.task.count(READY) and any(it.params.max_wait is not None for it in members)
        )

    @property
    def _awaits_a_rank_id(self) -> bool:
        cohorts = (self.membership.cohorts[name] for name in self.task.cohorts)
        return any(len(cohort.members) < (cohort.seats or 0) for cohort in cohorts)

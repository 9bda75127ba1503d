"""Delivers a task's formed steps to its members: offers them, and lets each member begin them.

1. An `Offer` only lets a member fetch. To yield a step it needs `Begin`, which answers its `Next`,
   or else `Consent`, which comes ahead of time. It reports a step that it begins by consent in an
   `Ack`, and the step starts when that report, or any mention of its lease, arrives.
2. Only a member whose steps are quick gets consent, and only where nothing is decided as a step
   starts: in lockstep or alone, and with no staleness bound, groups, draws or delivery count.
3. A step under consent may have been yielded, so it is never undone, and no other step takes its
   number. Consent ends only by the member's own word, `Next` or `Recalled`, or when it leaves.
4. A lone member's consent covers at most half of the steps that are left, since a competitor may
   come while it is frozen.
5. A quick member is also offered *extra* steps, beyond its `prefetch`, where the sampler's order
   does not depend on when it is asked. They are undone if their rows change, if rows come back,
   or if a competitor joins.
"""

import re
from collections.abc import Iterator
from itertools import islice
from math import prod

import numpy as np
from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.feed_interface import feed_recipe
from tqasync._controller.scheduling.membership import Member, Membership
from tqasync._controller.state import Ledger, Partition, Step, facts
from tqasync._controller.state.bookkeeping import read_bytes
from tqasync._controller.state.task import LEASED, READY, WAITING, MemberRecord, RowChanges
from tqasync._schema import Field
from tqasync.protocols import Ids

_EXTRA_BYTES = 4 << 20  # of the extra steps that one member is offered
_PADDING_FACTOR = 4  # they may take this many times as much, should the member pad their rows
_EXTRA_BOOKKEEPING = 16 << 20  # of a task's extra steps
_BITS = re.compile(r"\d{1,3}")


class Delivery:
    """Sends one task's members their offers and their permission to begin, by the rules above."""

    def __init__(self, ledger: Ledger, partition: Partition, membership: Membership) -> None:
        self._ledger = ledger
        self._partition = partition
        self._membership = membership
        self._task = membership.task
        self.latest: tuple[int, list[int] | None] | None = None
        """The partition's version when the last step started, and those of that step's rows."""

        self._active: dict[Member, None] = {}  # quick members that have just begun a step
        self._extended: MemberRecord | None = None  # the last one that was given extra steps
        self._outdated: list[Step] | None = None  # to undo once all consent has ended
        self._returned: list[Ids] = []  # rows that are to go before theirs
        self._most_extra = wire.MAX_AHEAD  # which grows again slowly after some were undone
        self._steps_that_fit = 1  # as extra ones, if they are like those last offered

    # Offers

    def offer_steps(self, member: Member) -> None:
        """Offer a member the queued steps for which it has credit."""
        steps = list(islice(member.queue, member.offered, member.credit))
        while steps and not steps[0].fault:
            count = _count_alike(steps, member.record.share) if member.ahead else 1
            del steps[: self.offer(member, steps[:count])]
            del steps[max(member.credit - member.offered, 0) :]

    def offer(self, member: Member, steps: list[Step]) -> int:
        """Offer a member its share of these steps, or of the first that fit. Returns how many."""
        first = steps[0]
        positions = member.record.positions(first)
        start, stop = positions.start, positions.stop
        cells = first.cells[start:stop]
        if len(steps) > 1:
            cells = np.concatenate([step.cells[start:stop] for step in steps])
        if member.ahead and member.offered + len(steps) >= member.params.prefetch + 1:
            self._bound_extra(member, steps, cells)
            steps = steps[: max(member.credit - member.offered, 1)]
            cells = cells[: len(steps) * len(positions)]
        offer = wire.Offer(
            member.stream,
            first.id,
            start,
            wire.RowMetadata.joined([step.row_metadata for step in steps], start, stop),
            self._partition.layout(first.fields, cells, first.generation),
            first.padding and first.padding_in(positions),
            first.shares[member.record.share],
            first.totals,
            [step.id for step in steps[1:]],
            first.mini_steps[member.record.share] if first.mini_steps else None,
        )
        member.session.send(offer)
        if first.id not in member.leases:
            member.offered += len(steps)
        return len(steps)

    # Extra steps

    def extend(self, member: Member) -> None:
        """Give a quick member credit for extra steps, once it has used half of what it had."""
        most = min(member.ahead, self._steps_that_fit, self._most_extra)
        if 2 * member.extra < most and self._outdated is None and self._allows_consent:
            self._extended = member.record
            member.extra = most

    def _bound_extra(self, member: Member, steps: list[Step], cells: wire.Cells) -> None:
        """Keep a member to as many extra steps as fit in memory, if all are like these."""
        first, schema = steps[0], self._partition.schema
        widths = [_width(schema.field_in(first.generation, name)) for name in first.fields]
        sizes = (cells[..., wire.SIZE] * np.array(widths, np.float64)).reshape(
            len(steps), len(cells) // len(steps), len(widths)
        )
        stored, padded = (
            sizes.sum(axis=(1, 2)),
            sizes.max(axis=1, initial=0).sum(axis=1) * sizes.shape[1],
        )
        largest = int(max(stored.max(), padded.max() / _PADDING_FACTOR))
        self._steps_that_fit = min(
            _EXTRA_BYTES // max(largest, 1),
            _EXTRA_BOOKKEEPING // read_bytes(len(first.ids), len(first.fields)),
        )
        member.extra = min(member.extra, self._steps_that_fit)

    def note_changes(self, changes: RowChanges) -> None:
        """Take the extra steps back, if forming them after these changes would give others."""
        if not (extra := self._extra_steps()):
            return
        if not any(map(len, changes.returned)):
            changed = np.concatenate([extra[0].ids[:0], *changes.updated, *changes.withdrawn])
            if not np.isin(np.concatenate([step.ids for step in extra]), changed).any():
                return
        self.take_back()
        if self._outdated:  # a sampler puts the rows that came back last first
            self._returned += changes.returned
            changes.returned.clear()

    def pass_on_returned(self) -> bool:
        """Let the sampler have the rows that waited for the extra steps. Returns if any did."""
        returned, self._returned = self._returned, []
        if returned and self._task.changes:
            self._task.changes.returned[:0] = returned
        return bool(returned)

    def _extra_steps(self) -> list[Step]:
        """The unstarted steps beyond `prefetch`, once a member was given extra ones."""
        if (record := self._extended) is None or self._membership.held:
            return []
        steps = [step for step in self._task.unstarted.values() if step.cohort == record.cohort]
        return steps[record.params.prefetch :]

    def take_back(self) -> None:
        """Recall all consent, and have `undo_outdated` undo the extra steps once it has ended."""
        if self._outdated is None and (self._extended or self._task.consenting):
            self._outdated, self._most_extra = self._extra_steps(), 0
            for member in self._membership.members.values():
                member.extra = 0
                _recall(member)

    def undo_outdated(self) -> bool:
        """Undo the steps that waited for the end of all consent. Returns whether any was."""
        task, membership = self._task, self._membership
        if task.consenting:
            if self._outdated is None and not self._allows_consent:
                self.take_back()
            return False
        if self._outdated is None:
            return False
        steps, self._outdated, self._extended = self._outdated, None, None
        if steps:  # with those that were formed since, to keep the order
            later = (step for step in task.steps_in(steps[0].cohort) if step.id >= steps[0].id)
            steps = [step for step in later if step.number is None]
        return self.pass_on_returned() | membership.undo(steps) | membership.undo_invalid()

    def forget_extra_steps(self) -> None:
        """Count the task's steps as ordinary ones, since the sampler that chose them has gone."""
        self._extended, self._outdated, self._returned = None, None, []

    def restore(self, *, may_extend: bool) -> None:
        """Take over from an earlier controller. Its members have dropped their offers."""
        if may_extend and self._allows_consent:  # lockstep steps outlast the ranks that leave
            self._extended = next(iter(self._task.all_member_records()), None)
        for member in self._membership.members.values():
            _recall(member)

    # Beginning

    def begin(self, member: Member) -> Step:
        """Start a member's next step, unless a peer has, and lease the member its share."""
        key, membership, step = self._task.key, self._membership, member.queue.popleft()
        if step.number is None:
            self._ledger.apply(facts.StepStarted(key, step.id))
            self.latest = step.version, step.row_metadata.versions
            self._most_extra += 1
        elif step.id in membership.resumed:
            self._ledger.apply(facts.StepRepeated(key, step.id))
        membership.resumed.discard(step.id)
        self._ledger.apply(facts.LeaseGranted(key, member.stream, step.id))
        member.step, member.refused = step.number, None
        if member.offered:  # which it is not if it had the offer from an earlier controller
            member.offered -= 1
        if member.extra:
            member.extra -= 1
        if member.ahead:
            self._active[member] = None
        return step

    def begin_reply(self, member: Member, request: int, step: Step) -> wire.Begin:
        """The answer to a member that has just begun this step."""
        assert step.number is not None
        mark = self.with_recipe(member, step.position)
        return wire.Begin(request, step.id, step.number, mark, self.progress_of(member))

    def with_recipe(self, member: Member, mark: wire.Watermark) -> wire.Watermark:
        """A watermark to send to a member, with its feed's recipe unless the member has that."""
        recipe = feed_recipe(self._ledger, self._partition, mark)
        if recipe is None or recipe == member.recipe:
            return mark
        member.recipe = recipe
        return replace(mark, feed=recipe)

    def progress_of(self, member: Member) -> wire.TaskProgress | None:
        """How far a member has come through its task, if it shows a progress bar.

        Rows that are only prefetched, or in steps by which it lags, are still ahead.
        """
        if not member.params.progress:
            return None
        task = self._task
        ahead = {*task.unstarted.values(), *member.queue}
        settled = task.done + task.dropped.total()
        if task.replays:  # rows are drawn again and again, so there is no total
            begun = (step for step in task.steps.values() if step not in ahead)
            return wire.TaskProgress(task.acked + sum(int(step.open.sum()) for step in begun))
        leased = task.count(LEASED) - sum(int(step.open.sum()) for step in ahead)
        total = settled + task.count(LEASED) + task.count(READY) + task.count(WAITING)
        is_known = self._partition.sealed
        return wire.TaskProgress(settled + max(leased, 0), total if is_known else None)

    # Consent

    @property
    def _allows_consent(self) -> bool:
        """Whether the task's steps may start without the controller, by rule 2."""
        task, membership, config = self._task, self._membership, self._task.config
        if task.grouped or task.replays or membership.held or config.max_deliveries is not None:
            return False
        if self._partition.schema.declared.max_staleness is not None:
            return False
        if config.ranked:
            return config.lockstep and config.replicas is not None
        return len(membership.members) == 1 and len(task.cohorts) <= 1

    def give_consent(self) -> None:
        """Let each quick member that has just begun a step begin those that it was offered."""
        active, self._active = self._active, {}
        for member in active:
            count, record = member.offered, member.record
            if count <= record.consented or member.asking or member.recalled_at is not None:
                continue
            if not (member.attached and self._outdated is None and self._allows_consent):
                continue
            if not self._task.config.ranked:
                left = len(member.queue) + self._task.count(READY) // self._task.config.step_size
                count = min(count, left // 2)
            if steps := list(islice(self._foresee(member), record.consented, count)):
                consented = record.consented + len(steps)
                self._ledger.apply(facts.ConsentChanged(self._task.key, member.stream, consented))
                member.session.send(wire.Consent(member.stream, steps))

    def _foresee(self, member: Member) -> Iterator[wire.Begin]:
        """What a member would be told as it begins its queued steps, up to one that needs more."""
        task, resumed, first = self._task, self._membership.resumed, member.queue[0]
        if feed_recipe(self._ledger, self._partition, first.mark) not in (None, member.recipe):
            return
        key, progress = task.counter_key(first), self.progress_of(member)
        numbers, mark = task.numbers[key].upcoming(), task.progress[key].begun
        for step in member.queue:
            if step.id in resumed:  # which is judged when a member asks for it
                return
            if progress:
                progress = replace(progress, rows=progress.rows + int(step.open.sum()))
            if step.number is None:
                mark += step.mark
                yield wire.Begin(0, step.id, next(numbers), mark, progress)
            else:
                yield wire.Begin(0, step.id, step.number, step.position, progress)

    def end_consent(self, member: Member) -> None:
        """Note that a member will begin no further step by the consent that it has."""
        if member.record.consented:
            self._ledger.apply(facts.ConsentChanged(self._task.key, member.stream, 0))


def _recall(member: Member) -> None:
    if member.record.consented:
        member.recall()


def _count_alike(steps: list[Step], share: int) -> int:
    """In how many of the first steps a share differs only by its rows, so that one offer serves."""
    first = steps[0]
    if first.padding or first.totals or first.mini_steps or first.row_metadata.probabilities:
        return 1
    start, sizes = first.bounds[share], first.shares[share]
    for count, step in enumerate(steps):
        if step.fault or step.padding or step.bounds[share] != start or step.shares[share] != sizes:
            return count
        if step.generation != first.generation or step.fields != first.fields:
            return count
    return len(steps)


def _width(field: Field) -> int:
    """The bytes of one item that a cell's size counts, by the bits that its dtype's name gives."""
    bits = _BITS.search(field.dtype)
    return abs(prod(field.shape)) * (max(int(bits[0]) // 8, 1) if bits else 1)

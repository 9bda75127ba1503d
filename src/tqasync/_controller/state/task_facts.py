"""Applies the facts of tasks to the ledger: those of steps, members, loads and epochs."""

from collections import Counter
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tqasync._controller.state import facts
from tqasync._controller.state.blobs import BlobRefCounts
from tqasync._controller.state.feeds import FeedRegistry
from tqasync._controller.state.fences import Fences
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.progress import ResumeVote, ResumeVotes
from tqasync._controller.state.restores import LastRestore
from tqasync._controller.state.table import Slots
from tqasync._controller.state.task import LEASED, READY, SETTLED, WAITING, MemberRecord, Step, Task
from tqasync._wire import BLOB, DropInfo
from tqasync.protocols import Ids

_OF_EPOCHS = facts.TaskConfigured, facts.EpochFact


class LedgerParts(Protocol):
    """The parts of the `Ledger` beyond a task's partition that its facts read or change."""

    blobs: BlobRefCounts
    feeds: FeedRegistry
    fences: Fences
    last_restore: LastRestore | None
    sessions: dict[str, str]
    next_step: int


def apply_to_task(ledger: LedgerParts, partition: Partition, fact: facts.TaskFact) -> None:
    """Change one of a partition's tasks by a fact, which must already have been checked."""
    table = partition.table
    if isinstance(fact, _OF_EPOCHS):
        _apply_to_epochs(partition, fact)
        return
    task = partition.tasks[fact.task]
    match fact:
        case facts.LeaseGranted():
            record = task.member_records[fact.stream]
            record.begin(task.steps[fact.step])
            if record.consented:
                task.set_consent(record, record.consented - 1)
            task.just_loaded = False
        case facts.LeaseEnded():
            task.member_records[fact.stream].end_lease(fact.step, fact.positions)
        case facts.ShareAcked():
            task.steps[fact.step].acked.add(fact.rank_id)
        case facts.StepStarted():
            step = task.steps[fact.step]
            task.start(step, partition.version)
            if task.grouped and partition.is_trainer(task):
                groups = partition.groups
                start = groups.start if partition.admission_slots else groups.free_slots
                start(step.groups_at(range(len(step.ids))))
        case facts.ConsentChanged():
            task.set_consent(task.member_records[fact.stream], fact.steps)
        case facts.StepFormed():
            form_steps(ledger, partition, task, [fact])
        case facts.StepRepacked():
            step = task.steps[fact.step]
            repacked = step.repacked(fact.order, fact.padding, fact.shares, fact.mini_steps)
            task.add(repacked)
            ledger.blobs.pin(repacked.cells)
            ledger.blobs.unpin(step.cells)
        case facts.StepRepeated():
            task.redelivered += int(task.steps[fact.step].open.sum())
        case facts.RowsFinished():
            step = task.steps[fact.step]
            positions = step.close(fact.positions)
            task.acked += len(positions) if fact.reason is None else 0
            settle_rows(partition, task, step.ids[step.leasing(positions)], fact.reason, fact.error)
        case facts.StepRetired():
            step = task.steps[fact.step]
            if step.number is not None and not fact.undone:
                task.progress[task.counter_key(step)].finish(step.id)
            elif fact.stale:
                task.progress[task.counter_key(step)].in_flight[step.id].stale = True
            task.retire(step, frees_number=fact.undone and not fact.stale)
            ledger.blobs.unpin(step.cells)
        case facts.RowsConsumed():
            task.steps[fact.step].consumed.update(fact.positions)
        case facts.AcksReset():
            for step in task.steps_in(fact.cohort):
                step.acked.clear()
            task.rank_holders.pop(fact.cohort, None)
            task.departed.pop(fact.cohort, None)
            task.closed.discard(fact.cohort)
        case facts.RankVacated():
            for step in task.steps_in(fact.cohort):
                step.acked.discard(fact.rank_id)
            del task.rank_holders[fact.cohort][fact.rank_id]
            task.departed.get(fact.cohort, set()).discard(fact.rank_id)
        case facts.DeliveryFailed():
            task.failures[table.slots_of(fact.ids)] += 1
        case facts.RowsReturned():
            _return_rows(partition, task, task.steps[fact.step], fact.positions)
        case facts.RowsDropped():
            for progress in task.progress.values():
                progress.note_dropped(fact.ids, fact.reason)
            settle_rows(partition, task, fact.ids, fact.reason)
        case facts.UndoneStepCounted():
            _count_undone_step(partition, task, fact)
        case facts.StateLoaded():
            _count_vote(ledger, task, fact)
        case facts.VotesCleared():
            del task.votes[fact.cohort]
        case facts.TaskRepositioned():
            task.start_again(fact.mark)
            partition.groups.recheck_filtered()
            partition.dropped.take_back(task.key)
            partition.keep_archived_rows(task.key[1])
        case facts.FeedRepositioned():
            ledger.feeds.reposition(partition.name, fact.feed, fact.place)
            table.placed = task.done = fact.place
            partition.sealed_by.discard(fact.feed)
        case facts.RowsSkipped():
            settle_rows(partition, task, fact.ids, None)
            task.goal = None if fact.last else task.goal
        case facts.MemberJoined():
            share = fact.params.rank_id[0] if task.config.lockstep else 0
            process = ledger.sessions[fact.session]
            record = MemberRecord(
                fact.stream, fact.session, process, fact.params, fact.cohort, share
            )
            record.loaded = fact.loaded
            task.add_member(record)
        case facts.StreamEnded():
            task.member_records[fact.stream].ended = True
        case facts.MemberLeft():
            if task.config.lockstep and task.member_records[fact.stream].has_taken_part:
                ledger.last_restore = None  # the job has stopped, so no further rank is late
            task.remove_member(fact.stream)
        case facts.LeaseFenced():
            ledger.fences.add(fact.step, fact.ids, fact.cause)
        case facts.AdmissionAwaited():
            lease = task.member_records[fact.stream].leases[fact.step]
            change = lease.waiting.union if fact.waiting else lease.waiting.difference
            lease.waiting = change(fact.positions)
        case facts.CohortClosed():
            (task.closed.add if fact.closed else task.closed.discard)(fact.cohort)


def _count_vote(ledger: LedgerParts, task: Task, fact: facts.StateLoaded) -> None:
    votes = task.votes.get(fact.cohort)
    if votes is None or not votes.mark.matches(fact.mark):
        votes = task.votes[fact.cohort] = ResumeVotes(fact.mark)
        task.just_loaded = True
    elif fact.peers is not None:
        votes.by_rank_id = {peer: votes.by_rank_id[peer] for peer in fact.peers}
    if fact.rank_id:
        process, departed = ledger.sessions[fact.session], task.departed.get(fact.cohort, ())
        votes.by_rank_id[fact.rank_id] = ResumeVote(fact.session, process, frozenset(departed))


def _apply_to_epochs(partition: Partition, fact: facts.TaskFact) -> None:
    """Apply a fact whose epoch need not be active."""
    _, name, epoch = fact.task
    match fact:
        case facts.TaskConfigured():
            old = partition.tasks.pop(fact.task, None)
            task = old or Task(fact.task, fact.config, partition.table)
            task.config, task.grouped, task.tags = fact.config, fact.grouped, fact.tags
            task.replays &= bool(task.steps)
            partition.tasks[fact.task] = task
            partition.groups.recheck_filtered()
        case facts.EpochArchived():
            partition.archive_epoch(fact.task, fact.warning)
        case facts.EpochReopened():
            partition.reopen_epoch(fact.task)
        case facts.ArchivedEpochsReset():
            partition.archives[name].reset(fact.epochs, forgotten_since=epoch)
            partition.keep_archived_rows(name)


def _count_undone_step(partition: Partition, task: Task, fact: facts.UndoneStepCounted) -> None:
    """Count an undone step as finished after all, with those of its rows that were dropped."""
    slots, progress = partition.table.slots_of(fact.ids), task.progress[fact.cohort]
    entry = progress.in_flight[fact.step]
    if task.changes:
        task.changes.removed.append(fact.ids[task.states[slots] == READY])
    if task.grouped and partition.is_trainer(task):
        groups = partition.groups
        awaits_version = partition.admission_slots and entry.version == partition.version
        (groups.start if awaits_version else groups.free_slots)(partition.groups_at(slots))
    progress.finish(fact.step)
    if not fact.stale:
        task.numbers[fact.cohort].take()
    task.done += sum(entry.dropped.values())
    task.dropped -= Counter(entry.dropped)
    task.dropped_earlier += Counter(entry.dropped)
    settle_rows(partition, task, fact.ids, None)


def form_steps(
    ledger: LedgerParts, partition: Partition, task: Task, formed: list[facts.StepFormed]
) -> None:
    """Apply the facts of steps that have the same fields, with one pass over the table."""
    table, generation, start = partition.table, partition.schema.generation, 0
    slots = table.slots_of(_joined([fact.ids for fact in formed]))
    cells, groups = table.cells_at(slots, formed[0].fields), table.values("group", slots)
    row_metadata, leased = partition.row_metadata(slots), []
    for fact in formed:
        stop = start + len(fact.ids)
        own = row_metadata.between(start, stop)
        step = Step(
            id=fact.step,
            cohort=fact.cohort,
            ids=fact.ids,
            padding=fact.padding,
            shares=fact.shares,
            fields=fact.fields,
            cells=cells[start:stop],
            row_metadata=replace(own, probabilities=fact.probabilities),
            groups=groups and groups[start:stop],
            kept=fact.kept,
            totals=fact.totals,
            fault=fact.fault,
            mark=fact.mark,
            generation=generation,
            mini_steps=fact.mini_steps,
        )
        if fact.padding or fact.kept is not None:
            leased.append(slots[start + step.leasing(step.open.nonzero()[0])])
            task.replays |= fact.kept is not None
        else:
            leased.append(slots[start:stop])
        task.add(step)
        start = stop
    ledger.blobs.pin(cells)
    ledger.next_step = formed[-1].step + 1
    task.set_state(_joined(leased), LEASED)


def finish_steps(ledger: LedgerParts, partition: Partition, task: Task, ids: list[int]) -> None:
    """Apply `RowsFinished` and `StepRetired` to whole steps, with one pass over the table."""
    steps, rows = [task.steps[id] for id in ids], []
    for step in steps:
        positions = step.close(None)
        task.acked += len(positions)
        is_plain = step.kept is None and len(positions) == len(step.ids)
        rows.append(step.ids if is_plain else step.ids[step.leasing(positions)])
        if step.number is not None:
            task.progress[task.counter_key(step)].finish(step.id)
        task.retire(step, frees_number=False)
    settle_rows(partition, task, _joined(rows), None)
    # A shard's later steps may have more fields.
    ledger.blobs.release(_joined([step.cells[..., BLOB].ravel() for step in steps]))


def _joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _return_rows(partition: Partition, task: Task, step: Step, chosen: list[int] | None) -> None:
    """Make rows of a step (None: all that are open) available to the sampler again."""
    positions = step.close(chosen)
    if step.number is not None:
        task.redelivered += len(positions)
    ids = step.ids[step.leasing(positions)]
    task.set_state(partition.table.slots_of(ids), WAITING)
    if chosen is None and step.number is not None:
        task.progress[task.counter_key(step)].undo(step.id, ids)
    if task.changes:
        task.changes.returned.append(step.ids[positions])
    if step.groups:
        groups = [step.groups[position] for position in step.leasing(positions)]
        task.spared -= sum(group.discarded for group in groups if group)
        if task.grouped and partition.is_trainer(task):
            partition.groups.wait_again(step.groups_at(positions))


def settle_rows(
    partition: Partition, task: Task, ids: Ids, reason: str | None, error: str | None = None
) -> None:
    """Mark rows as done, or as dropped for `reason`, and free those that no task needs."""
    slots = partition.table.slots_of(ids)
    if reason is None:
        task.done += len(ids)
    elif len(ids):
        task.dropped[reason] += len(ids)
        partition.note_dropped(slots, DropInfo(task.key[1], reason, error), task.key[2])
        _note_dropped_groups(partition, task, slots, reason)
    may_hold_prompts = partition.groups.with_prompt or partition.schema.declared.on_stale == "retry"
    if may_hold_prompts and partition.is_trainer(task):
        groups = sorted(partition.groups_at(slots), key=lambda group: group.id)
        (partition.groups.review if reason == "stale" else partition.groups.conclude)(groups)
    task.set_state(slots, SETTLED)
    partition.free_settled(slots)


def _note_dropped_groups(partition: Partition, task: Task, slots: Slots, reason: str) -> None:
    """Tell admission, and the tasks that wait for this one's fields, of rows that it dropped."""
    is_given_up = reason in ("failed", "tail")
    if not task.grouped:
        if is_given_up:
            partition.abandon(slots)
        return
    groups = partition.groups_at(slots)
    if partition.is_trainer(task):
        partition.groups.free_slots(groups)
    if reason != "stale":  # which every task finds out for itself
        partition.groups.filter_out(groups, "incomplete" if is_given_up else reason)

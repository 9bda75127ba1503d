"""Describes what a parked request is waiting for, for its warnings and its timeout."""

from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from itertools import islice, product
from typing import NamedTuple

from tqasync._controller.scheduling.membership import Cohort, Member, Membership, show_rank_id
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state import Partition, Slots
from tqasync._controller.state.task import LEASED, READY, SETTLED, WAITING, Task
from tqasync._formatting import abbreviate, show_count, show_rows
from tqasync._schema import show_field
from tqasync._wire import RankId, TaskConfig
from tqasync.errors import NotFound

_FAR_BEHIND = 4  # steps
_MOST_NAMED = 12  # missing fields, each of which takes a scan of the rows
_TYPO_LETTERS = 2  # letters that a typo may add or lose


class Unacked(NamedTuple):
    """Counts a member's unacked rows, by what is to consume them."""

    running: int
    """The prompts of running groups."""

    waiting: int
    """The other rows of steps for which a group or a put waits."""

    unclaimed: int
    """The rest, which only the consumer can settle."""


def count_unacked(scheduler: TaskScheduler, member: Member) -> Unacked:
    running = waiting = 0
    for step, lease in member.leases.items():
        prompts = len(lease.prompts & lease.pending)
        running += prompts
        if scheduler.lease_timers.is_paused(member, step):
            waiting += len(lease.pending) - prompts
    return Unacked(running, waiting, member.record.unacked - running - waiting)


def _describe_unacked(unacked: Unacked) -> str:
    clauses = [
        unacked.running and f"{unacked.running} in running groups",
        unacked.waiting and f"{unacked.waiting} in groups or puts that wait for admission or room",
        unacked.unclaimed and "ack or release some",
    ]
    return ", ".join(clause for clause in clauses if clause)


def describe_member(scheduler: TaskScheduler, member: Member) -> str:
    """Why a member has no step to begin."""
    partition, task, limit = scheduler.partition, scheduler.task, member.params.max_unacked
    only_own = partition.sealed and not task.count(WAITING)
    no_room = member.queue or not member.may_take(task.config.batch_size)
    if limit and (unacked := member.record.unacked) and (no_room or only_own):
        return (
            f"{task} in {partition} has {unacked} unacked rows and max_unacked={limit}: "
            f"{_describe_unacked(count_unacked(scheduler, member))}"
        )
    supply = None if partition.sealed else member.session.describe_feeds(partition.name)
    reason = describe_task(scheduler, supply)
    slow = member.session.slow_stage(partition.name)
    if not slow or slow.summary.removesuffix(f" in {partition}") in reason:
        return reason
    new = [clause for clause in slow.reason.split("; ") if clause not in reason]
    return f"{reason}; {slow.summary}: {'; '.join(new)}" if new else reason


def describe_task(scheduler: TaskScheduler, supply: str | None = None) -> str:
    """Why a task cannot form a step.

    `supply` comes from the caller, since a feed that waits for room describes the tasks itself.
    """
    partition, task, membership = scheduler.partition, scheduler.task, scheduler.membership
    counts = [f"{task.count(READY)} ready"]
    missing = islice(lacking(partition, task), _MOST_NAMED)
    counts += [f"{len(slots)} lack {what}" for what, slots in missing]
    if task.grouped and (filling := partition.groups.filling):
        keys = abbreviate(sorted(repr(group.key) for group in filling), len(filling), limit=4)
        counts.append(f"{sum(group.live for group in filling)} in incomplete groups ({keys})")
    if leased := task.count(LEASED) - len(task.held_prompts):
        counts.append(f"{leased} leased and not yet acked")
    step = show_count(task.config.step_size, "group" if task.grouped else "row")
    counted = ", and of its rows" if task.grouped else ""
    reasons = [f"{task} needs {step}{counted}: {', '.join(counts)}"]
    if scheduler.has_too_many_draws:
        reasons.append(
            f"its {len(task.steps):,} unacked steps fill the controller's bookkeeping: "
            "ack some, or raise the queue's `capacity`"
        )
    if task.goal:
        reasons.append(f"{task.done} of the {task.goal.rows} rows of its loaded state have passed")
    reasons += filter(None, [describe_held_prompts(task), _describe_kept_open(scheduler)])
    reasons += filter(None, [describe_awaited_groups(scheduler)])
    if reason := describe_sampler(scheduler):
        reasons.append(reason)
    if not partition.admits_groups:
        reasons.append(describe_admission(partition))
    members = membership.members.values()
    if holders := [member for member in members if member.leases or member.record.consented]:
        reasons.append(
            f"rows are held by {abbreviate(dict.fromkeys(map(str, holders)), len(holders))}"
        )
    reasons += filter(None, [*describe_absent(membership), describe_lag(membership)])
    if partition.table.rows and (unknown := partition.unknown(task.config.fields)):
        hints = (suggest_field(partition, task, name) for name in unknown)
        reasons += filter(None, [describe_fields(partition), *hints])
    reasons += filter(None, [describe_balance_tag(partition, task)])
    reasons.append(supply or _describe_seal(partition))
    return "; ".join(reasons)


def describe_held_prompts(task: Task) -> str | None:
    """Say for what a task's held prompts wait, if it has any."""
    if not task.held_prompts:
        return None
    name = next(iter(task.held_prompts.values())).partition
    return (
        f"on_stale='retry' holds {show_count(len(task.held_prompts), 'prompt')} until partition "
        f"{name!r} has trained on their groups, or is sealed"
    )


def _describe_kept_open(scheduler: TaskScheduler) -> str | None:
    """Say why a stream at the end of its rows waits for unacked ones, if one does."""
    names = (member.kept_open_by for member in scheduler.idle if scheduler.is_at_end)
    if (name := next(filter(None, names), None)) is None:
        return None
    return (
        f"it does not end while its unacked rows may be prompts for partition {name!r}, which has "
        "on_stale='retry': start their groups, or ack them, before the loop is over"
    )


def describe_awaited_groups(scheduler: TaskScheduler) -> str | None:
    """Name the groups for which a step waits under `on_stale="wait"`, if it does."""
    if not (groups := scheduler.awaited_groups()):
        return None
    first = groups[0]
    if first.complete:
        state = "lacks a field or a tag"
    elif first.size:
        state = f"has {first.live} of its {first.size} rows: put the rest, or call drop_group"
    else:
        state = "is still open: give groups a deadline, or call drop_group if it hangs"
    keys = abbreviate((repr(group.key) for group in groups), len(groups), limit=4)
    return (
        f"on_stale='wait' has the step wait for groups that would go stale ({keys}), of which "
        f"group {first.key!r}, of version {first.version}, {state}"
    )


def describe_sampler(scheduler: TaskScheduler) -> str | None:
    """The sampler's own reason for forming no step, if it gives one."""
    task, sampler = scheduler.task, scheduler.readiness.sampler if scheduler.readiness else None
    return sampler.explain_wait(task.count(READY), task.config.step_size) if sampler else None


def describe_holders(declared: Iterable[tuple[str, TaskScheduler | None]]) -> Iterator[str]:
    """For each of these declared tasks that keeps rows in memory, why it does."""
    for name, scheduler in declared:
        if scheduler is None:
            yield describe_unread(name)
            continue
        yield from scheduler.replay_buffer.describe()
        if scheduler.task.count(SETTLED) == scheduler.task.table.rows:
            continue
        if not scheduler.members:
            yield describe_unread(name)
        elif scheduler.idle or not scheduler.replay_buffer.keeps_rows:
            yield describe_task(scheduler)


def describe_unread(task: str) -> str:
    return f"task {task!r} is declared and has no consumer"


def describe_kept_rows(partition: Partition) -> str | None:
    """Why a partition keeps its rows, or None unless it has rows that no ack will free."""
    if partition.schema.declared.tasks or not partition.table.rows:
        return None
    return (
        f"{partition} keeps its {partition.table.rows} rows until they are cleared; call "
        f"declare({partition.name!r}, tasks=[...]) to free them once they are acked"
    )


def describe_fields(partition: Partition) -> str:
    fields = partition.schema.fields
    return f"its fields so far are {abbreviate(map(show_field, fields), len(fields)) or 'none'}"


def suggest_field(
    partition: Partition, task: Task, name: str, *, strict: bool = False
) -> str | None:
    """Suggest the field that `name` may have meant."""
    unread = [field for field in partition.schema.fields if field not in task.config.fields]
    close = closest(name, unread, strict=strict)
    return f"did you mean {show_field(close)}?" if close else None


def describe_balance_tag(partition: Partition, task: Task) -> str | None:
    """Say that `balance` was taken for a tag, if no row has that: a field may have been meant."""
    tag, table = task.config.balance_tag, partition.table
    if tag is None or not 0 < task.count(WAITING) == table.rows:
        return None
    if partition.tagged(table.live(), [tag]).any():
        return None
    close = closest(tag, list(task.config.fields), strict=False)
    hint = (
        f"did you mean {show_field(close)}?" if close else "name a ragged field, or write the tag"
    )
    return f"balance={tag!r} is not among `fields`, so it names a tag, which no row has: {hint}"


def closest(name: str, names: list[str], *, strict: bool) -> str | None:
    """The one of `names` that `name` may have meant.

    With `strict`, a name such as 'ref_log_probs' is not taken for 'log_probs'.
    """
    if strict:
        names = [other for other in names if abs(len(other) - len(name)) <= _TYPO_LETTERS]
    return next(iter(get_close_matches(name, names, n=1, cutoff=0.8)), None)


def absent_ranks(membership: Membership, cohort: Cohort) -> list[RankId]:
    """The ranks that a cohort lacks, once any has come."""
    config, holders = membership.task.config, membership.task.rank_holders.get(cohort.name)
    if cohort.size is None or len(cohort.members) == cohort.size or not holders:
        return []
    ranks = range(config.shares) if config.lockstep else [next(iter(holders))[0]]
    present = {member.params.rank_id for member in cohort.members}
    return [rank for rank in product(ranks, range(config.replicas or 1)) if rank not in present]


def describe_absent(
    membership: Membership, matters: Callable[[Cohort, RankId], bool] = lambda *_: True
) -> Iterator[str]:
    """Name the ranks that have not connected, or have left."""
    config = membership.task.config
    for cohort in membership.cohorts.values():
        holders = membership.task.rank_holders.get(cohort.name, {})
        absent = [rank for rank in absent_ranks(membership, cohort) if matters(cohort, rank)]
        for what, has_come in ("not connected", False), ("left", True):
            names = [show_rank_id(rank, config) for rank in absent if (rank in holders) == has_come]
            if names:
                yield f"{abbreviate(names, len(names))} {'have' if names[1:] else 'has'} {what}"


def describe_lag(
    membership: Membership, matters: Callable[[Member], bool] = lambda _: True
) -> str | None:
    """Names the rank that is furthest behind those with which it shares its steps, if it is far."""
    config = membership.task.config
    if not config.ranked or config.replicas is None or not membership.members:
        return None
    last = max(membership.members.values(), key=lambda member: member.lag)
    if last.lag < _FAR_BEHIND or not matters(last):
        return None
    return f"{show_rank_id(last.params.rank_id, config)} is {last.lag} steps behind"


def lacking(partition: Partition, task: Task) -> Iterator[tuple[str, Slots]]:
    """For each field and tag that a task needs and some rows wait for, those rows."""
    table = partition.table
    waiting = table.live()
    waiting = waiting[task.states[waiting] == WAITING]
    for name in task.config.fields:
        fields = partition.resolve([name])
        if fields and not any(map(partition.coverage.lacking.get, fields)):
            continue
        if len(slots := waiting[~table.having(waiting, fields)] if fields else waiting):
            yield show_field(name), slots
    for name in task.tags:
        if len(slots := waiting[~partition.tagged(waiting, [name])]):
            yield f"tag {name!r}", slots


def describe_admission(partition: Partition) -> str:
    """Why a partition admits no group."""
    groups = partition.groups
    running = len(groups.waiting.intersection(groups.running.values()))
    counts = (
        f"{partition} admits no group, since all {partition.admission_slots} places are taken at "
        f"version {partition.version}: {running} running, {len(groups.waiting) - running} waiting "
        f"for a step, and {len(groups.started)} in started steps, which set_version frees"
    ) + _describe_versions_due(partition)
    oldest = next((group for group in groups.running.values() if group in groups.waiting), None)
    if oldest is None or oldest.owner is None:
        return counts
    if deadline := oldest.owner.deadline:
        return f"{counts}; the oldest that runs, {oldest.key!r}, has a deadline of {deadline:g} s"
    return f"{counts}; the oldest that runs, {oldest.key!r}, has no deadline: drop_group ends it"


def _describe_versions_due(partition: Partition) -> str:
    """Name the version that frees all started groups' slots under `on_stale="wait"`."""
    declared, started = partition.schema.declared, len(partition.groups.started)
    per_version = declared.groups_per_version
    if declared.on_stale != "wait" or not per_version or started <= per_version:
        return ""
    due = partition.version + -(-started // per_version)
    return (
        f", but under on_stale='wait' only {per_version} for each version: call "
        f"set_version({partition.name!r}, {due}), and raise the version for a skipped update too"
    )


def stranded(partition: Partition, task: Task) -> NotFound | None:
    """The error for rows whose missing fields nobody is left to write, if any are missing."""
    if not (missing := next(lacking(partition, task), None)):
        return None
    what, slots = missing
    ids, keys = partition.table.names(slots)
    for name in partition.unknown(task.config.fields):
        hint = suggest_field(partition, task, name) or "name only those in `fields`"
        return NotFound(
            f"{partition} is sealed and no other task is at work, but all {len(ids)} rows lack "
            f"{show_field(name)}, which {task} reads; {describe_fields(partition)}: {hint}",
            ids=ids,
            keys=keys,
        )
    remedy = "update them, or have the stage that skips rows call clear(meta) on them"
    return NotFound(
        f"{partition} is sealed and no other task is at work, but {len(ids)} rows lack "
        f"{what}, which {task} reads: {show_rows(ids, keys)}; "
        f"{describe_balance_tag(partition, task) or remedy}",
        ids=ids,
        keys=keys,
    )


def disagreement(task: Task, config: TaskConfig, of_shards: bool = False) -> str:
    """How a newcomer's configuration differs from its task's."""
    differences = [
        f"{name}={getattr(config, name)!r} where they have {getattr(task.config, name)!r}"
        for name in config.__struct_fields__
        if getattr(config, name) != getattr(task.config, name)
    ]
    if of_shards:
        return (
            f"this shard disagrees with the ranks that began partition {task.key[0]!r}: "
            f"{', '.join(differences)}; give every rank the same arguments"
        )
    return (
        f"this stream disagrees with the consumers attached to {task} in partition "
        f"{task.key[0]!r}: {', '.join(differences)}; use the same arguments, or another task name"
    )


def _describe_seal(partition: Partition) -> str:
    if partition.sealed:
        return f"{partition} is sealed"
    if producers := partition.schema.declared.producers:
        return f"{len(partition.sealed_by)} of {producers} producers have sealed {partition}"
    return f"{partition} is not sealed"

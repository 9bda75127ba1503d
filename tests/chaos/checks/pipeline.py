"""The checks of the RL pipeline, with those of its units, its versions and its hosts."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

from tests.chaos.checks import common
from tests.chaos.checks.common import Checker, Violation, deliveries, numbers, seen

_READS = ("prompts", "unscored", "samples")


def wrong_rewards(history):
    updates = history.named("update")
    scored = {(n, call.given["reward"]) for call in updates for n in call.given["numbers"]}
    for call in deliveries(history, "samples"):
        for n, reward in zip(numbers(call), call.got["rewards"], strict=True):
            if (n, reward) not in scored:
                yield Violation("wrong bytes", f"{call} gave row {n} a reward that nobody put")


def _duplicates(history):
    """A row has one id, an id has one row, and a prompt has one rollout."""
    ids, rows = defaultdict(set), defaultdict(set)
    for call in history.named("put", *_READS):
        for n, id in zip(numbers(call), call.got.get("ids", ()), strict=False):
            ids[n].add(id)
            rows[id].add(n)
    for n, found in ids.items():
        if len(found) > 1:
            yield Violation("duplicate", f"row {n} was added twice, with the ids {sorted(found)}")
    for id, found in rows.items():
        if len(found) > 1:
            yield Violation("reused id", f"id {id} was given to the rows {sorted(found)}")
    trained, rollouts = seen(history, "samples"), defaultdict(list)
    for call in history.named("roll"):
        if call.succeeded or not trained.isdisjoint(numbers(call)):
            rollouts[call.given["prompt"]].append(str(call))
    for prompt, calls in rollouts.items():
        if len(calls) > 1:
            yield Violation("duplicate", f"prompt {prompt} was consumed by {' and '.join(calls)}")


def _repeats(history):
    """No call that begins after a row is known to be acked may deliver it."""
    acked = {}

    def mark_acked(name, rows, when):
        for n in rows:
            acked[name, n] = min(when, acked.get((name, n), when))

    for call in history.named("roll"):
        if call.succeeded:
            mark_acked("prompts", [call.given["prompt"]], call.ended)
    for stream in common.streams(history, "unscored"):
        for call, when in common.acks(stream).values():
            mark_acked("unscored", numbers(call), when)
    for _, rows, when in common.acked_steps(history):
        mark_acked("samples", rows, when)
    for call in deliveries(history, *_READS):
        if again := [
            n for n in numbers(call) if acked.get((call.name, n), call.began) < call.began
        ]:
            yield Violation("repeat", f"{call} gave the rows {again}, which had been acked")


def _shares(history):
    """Ranks share no row, and a group stays in one batch."""
    for pair in common.peers(history):
        ours, theirs = ({n for call in stream for n in numbers(call)} for stream in pair)
        if shared := ours & theirs:
            yield Violation("ranks", f"two ranks were given the rows {sorted(shared)}")
    groups = {n: set(numbers(call)) for call in history.named("roll") for n in numbers(call)}
    for call in deliveries(history, "samples"):
        batch = set(numbers(call))
        if torn := [n for n in batch if not groups.get(n, set()) <= batch]:
            yield Violation("torn", f"{call} gave the rows {torn} without their whole group")


def _phantom_writes(history):
    """A put that raised `Timeout` must have written nothing."""
    prompts = seen(history, "prompts")
    for call in history.named("put"):
        if call.error == "Timeout" and not prompts.isdisjoint(numbers(call)):
            yield Violation("ghost", f"{call} timed out, and its rows were delivered")


def _losses(history):
    """Every acknowledged row reaches a rank, unless it was reported as lost or may be stale."""
    excused = _cleared_as_lost(history) | _too_old(history)
    prompts, trained = seen(history, "prompts"), seen(history, "samples")
    due = prompts - excused
    for call in history.named("put"):
        missing = set(numbers(call)) - prompts - excused
        if missing and call.succeeded:
            yield Violation("lost", f"{call} was acknowledged, and {sorted(missing)} never came")
        elif missing and not prompts.isdisjoint(numbers(call)):
            yield Violation("torn", f"{call} was applied without the rows {sorted(missing)}")
    for call in history.named("roll"):
        if trained.issuperset(numbers(call)) or not excused.isdisjoint(numbers(call)):
            due.discard(call.given["prompt"])
        elif call.succeeded:
            yield Violation("lost", f"{call} was acknowledged, and no rank was given its rows")
    if due:
        yield Violation("lost", f"the prompts {sorted(due)} never reached a rank")


def _counts(history):
    """The controller has counted what the clients did, give or take the groups with lost rows."""
    lost, rolls = _cleared_as_lost(history), history.named("roll")
    slack = len(lost.union(*(numbers(call) for call in rolls if lost & set(numbers(call)))))
    had = {"roll": seen(history, "prompts"), "train": seen(history, "samples")}
    acknowledged = {n for call in rolls if call.succeeded for n in numbers(call)}
    due = {"roll": had["roll"], "train": had["train"] | acknowledged}
    for note in history.noted("status"):
        for task in had.keys() & note["done"].keys():
            done, stale = note["done"][task], note["stale"].get(task, 0)
            if not len(due[task]) - stale - slack <= done <= len(had[task]) + slack:
                text = f"task {task!r} got {len(had[task])} of {len(due[task])} rows"
                yield Violation("count", f"{text}, and counts {done} as done and {stale} as stale")


# Units


def _cleared_as_lost(history):
    return {n for call in history.named("clear lost") for n in call.given["numbers"]}


def _needless_data_loss(history):
    """Bytes are lost only with a unit, which may be noticed a burst earlier or later."""
    killed = [note for note in history.noted("killed") if note["who"].startswith("unit")]
    losses = {history.burst_of(note["index"]) for note in (*killed, *history.noted("unit lost"))}
    began = {n: call.began for call in history.named("put", "roll") for n in numbers(call)}

    def has_cause(first, last):
        return not losses.isdisjoint(range(history.burst_of(first) - 1, history.burst_of(last) + 2))

    for call in history.named("clear lost"):
        if rows := [n for n in call.given["numbers"] if not has_cause(began[n], call.began)]:
            yield Violation("data lost", f"{call} found the rows {rows} lost, and no unit was")
    for call in history.calls:
        if call.error == "DataLost" and not has_cause(call.began, call.ended):
            yield Violation(
                "data lost", f"{call} raised {call.got['text']!r}, and no unit was lost"
            )


def _silent_hosts(history):
    """At its deadline, a silent host has no consumer and no unit left."""
    for note in history.noted("deadline"):
        if note["units"] > note["other_units"] or max(note["consumers"].values()) > 1:
            held = f"{note['units']} units and the consumers {note['consumers']}"
            yield Violation("not lost", f"{note['seconds']} s into a silence there were {held}")


# Versions


def _bound(history, name):
    return next((note.get(name) for note in history.noted("declared")), None)


def _admitted(history):
    """The version at which each row's group was admitted."""
    return {n: note["version"] for note in history.noted("admitted") for n in note["numbers"]}


def _too_old(history):
    """The rows that the last version makes stale."""
    if (staleness := _bound(history, "max_staleness")) is None:
        return set()
    oldest = max(note["version"] for note in history.noted("status")) - staleness
    return {n for n, version in _admitted(history).items() if version < oldest}


def _stale_rows(history):
    """Ranks set the version to a step's number before it starts, which thus bounds its rows'."""
    admitted, staleness = _admitted(history), _bound(history, "max_staleness")
    for call in deliveries(history, "samples"):
        step, versions = call.got["step"], call.got["versions"]
        if versions != [admitted.get(n) for n in numbers(call)]:
            yield Violation("wrong version", f"{call} gave its rows the versions {versions}")
        if min(versions, default=step) < step - staleness:
            yield Violation("stale", f"{call} gave rows of the versions {versions} in step {step}")


def _rising_steps(history):
    """A stream may skip the number of a step that has gone stale."""
    for stream in common.streams(history, "samples"):
        for earlier, later in pairwise(call for call in stream if call.got):
            if later.got["step"] <= earlier.got["step"]:
                yield Violation("ranks", f"{later} gave no step after {earlier.got['step']}")


def _admissions(history):
    """A complete group keeps its slot at least until the version rises."""
    slots = _bound(history, "groups_per_version") * (_bound(history, "max_staleness") + 1)
    admitted = _admitted(history)
    groups = Counter(admitted[numbers(call)[0]] for call in history.named("roll") if call.succeeded)
    for version, count in groups.items():
        if count > slots:
            yield Violation("admission", f"{count} groups had {slots} slots at version {version}")


_ALWAYS = (common.wrong_bytes, wrong_rewards, _duplicates, _repeats, _shares, _phantom_writes)

PIPELINE = Checker((*_ALWAYS, common.consecutive_steps), (_losses, _counts))
UNITS = replace(
    PIPELINE,
    always=(*PIPELINE.always, _needless_data_loss, _silent_hosts),
    errors=PIPELINE.errors | {"DataLost"},
)
VERSIONED = replace(PIPELINE, always=(*_ALWAYS, _rising_steps, _stale_rows, _admissions))

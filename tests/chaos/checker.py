"""Finds violations in a run's history. It imports nothing of the product."""

from collections import defaultdict
from itertools import combinations, pairwise
from typing import NamedTuple

_READS = ("prompts", "unscored", "samples")
_EXPECTED = {"Disconnected", "LeaseLost", "CancelledError"}


class Violation(NamedTuple):
    kind: str
    text: str

    def __str__(self):
        return f"{self.kind}: {self.text}"


def check(history):
    checks = [_failures, _wrong_bytes, _duplicates, _repeats, _ranks, _phantom_writes]
    if history.noted("finished"):  # until then, any row may be on its way
        checks += [_losses, _leftovers]
    return [violation for find in checks for violation in find(history)]


def _failures(history):
    for note in history.noted("crash"):
        yield Violation("crash", f"{note['who']}: {note['text']}")
    for note in history.noted("hang"):
        yield Violation("hang", f"{note['text']}; under way were {', '.join(note['calls'])}")
    for note in history.noted("left"):
        yield Violation("left behind", f"{note['kind']}: {note['things']}")
    for call in history.calls:
        if call.error not in {None, *_EXPECTED} and (call.name, call.error) != ("put", "Timeout"):
            yield Violation("error", f"{call} raised {call.error}: {call.got['text']}")
    if not any(map(history.noted, ("finished", "crash", "hang"))):
        yield Violation("hang", "the history stops short")


def _wrong_bytes(history):
    written = dict(row for call in history.named("put", "roll") for row in call.given["rows"])
    updates = history.named("update")
    scored = {(n, call.given["reward"]) for call in updates for n in call.given["numbers"]}
    for call in _deliveries(history, *_READS):
        for (n, digest), reward in zip(call.got["rows"], call.got["rewards"], strict=True):
            if written.get(n) != digest:
                yield Violation("wrong bytes", f"{call} gave a row {n} that nobody put")
            if call.name == "samples" and (n, reward) not in scored:
                yield Violation("wrong bytes", f"{call} gave row {n} a reward that nobody put")


def _duplicates(history):
    """A row has one id, an id has one row, and a prompt has one rollout."""
    ids, numbers = defaultdict(set), defaultdict(set)
    for call in history.named("put", *_READS):
        for n, id in zip(_numbers(call), call.got.get("ids", ()), strict=False):
            ids[n].add(id)
            numbers[id].add(n)
    for n, found in ids.items():
        if len(found) > 1:
            yield Violation("duplicate", f"row {n} was added twice, with the ids {sorted(found)}")
    for id, found in numbers.items():
        if len(found) > 1:
            yield Violation("reused id", f"id {id} was given to the rows {sorted(found)}")
    trained, rollouts = _seen(history, "samples"), defaultdict(list)
    for call in history.named("roll"):
        if call.succeeded or not trained.isdisjoint(_numbers(call)):
            rollouts[call.given["prompt"]].append(str(call))
    for prompt, calls in rollouts.items():
        if len(calls) > 1:
            yield Violation("duplicate", f"prompt {prompt} was consumed by {' and '.join(calls)}")


def _repeats(history):
    """No call that begins after a row is known to be acked may deliver it."""
    acked = {}

    def mark_acked(name, numbers, when):
        for n in numbers:
            acked[name, n] = min(when, acked.get((name, n), when))

    for call in history.named("roll"):
        if call.succeeded:
            mark_acked("prompts", [call.given["prompt"]], call.ended)
    for stream in _streams(history, "unscored"):
        for call, when in _acks(stream).values():
            mark_acked("unscored", _numbers(call), when)
    for pair in _peers(history):
        ours, theirs = map(_acks, pair)
        for step in ours.keys() & theirs.keys():
            (one, first), (other, second) = ours[step], theirs[step]
            mark_acked("samples", _numbers(one) + _numbers(other), max(first, second))
    for call in _deliveries(history, *_READS):
        if again := [
            n for n in _numbers(call) if acked.get((call.name, n), call.began) < call.began
        ]:
            yield Violation("repeat", f"{call} gave the rows {again}, which had been acked")


def _ranks(history):
    """Ranks go through the same steps, and share no row. A group stays in one batch."""
    for stream in _streams(history, "samples"):
        for earlier, later in pairwise(call for call in stream if call.got):
            if later.got["step"] != earlier.got["step"] + 1:
                yield Violation(
                    "ranks", f"{later} did not give the step after {earlier.got['step']}"
                )
    for pair in _peers(history):
        ours, theirs = ({n for call in stream for n in _numbers(call)} for stream in pair)
        if shared := ours & theirs:
            yield Violation("ranks", f"two ranks were given the rows {sorted(shared)}")
    groups = {n: set(_numbers(call)) for call in history.named("roll") for n in _numbers(call)}
    for call in _deliveries(history, "samples"):
        numbers = set(_numbers(call))
        if torn := [n for n in numbers if not groups.get(n, set()) <= numbers]:
            yield Violation("torn", f"{call} gave the rows {torn} without their whole group")


def _phantom_writes(history):
    """A put that raised `Timeout` must have written nothing."""
    seen = _seen(history, "prompts")
    for call in history.named("put"):
        if call.error == "Timeout" and not seen.isdisjoint(_numbers(call)):
            yield Violation("ghost", f"{call} timed out, and its rows were delivered")


def _losses(history):
    seen, trained = _seen(history, "prompts"), _seen(history, "samples")
    due = set(seen)
    for call in history.named("put"):
        missing = set(_numbers(call)) - seen
        if missing and call.succeeded:
            yield Violation("lost", f"{call} was acknowledged, and {sorted(missing)} never came")
        elif missing and not seen.isdisjoint(_numbers(call)):
            yield Violation("torn", f"{call} was applied without the rows {sorted(missing)}")
    for call in history.named("roll"):
        if trained.issuperset(_numbers(call)):
            due.discard(call.given["prompt"])
        elif call.succeeded:
            yield Violation("lost", f"{call} was acknowledged, and no rank was given its rows")
    if due:
        yield Violation("lost", f"the prompts {sorted(due)} never reached a rank")


def _leftovers(history):
    """The controller holds nothing, and has counted what the clients did."""
    seen = {"roll": _seen(history, "prompts"), "train": _seen(history, "samples")}
    for note in history.noted("status"):
        if note["rows"] or note["bytes"]:
            text = f"{note['partition']!r} holds {note['rows']} rows and {note['bytes']} bytes"
            yield Violation("left behind", text)
        for task in seen.keys() & note["done"].keys():
            if (done := note["done"][task]) != len(seen[task]):
                yield Violation("count", f"task {task!r} got {len(seen[task])} rows, not {done}")


def _numbers(call):
    return [n for n, _ in call.given.get("rows") or call.got.get("rows", ())]


def _deliveries(history, *names):
    return [call for call in history.named(*names) if call.succeeded and call.got]


def _seen(history, name):
    return {n for call in _deliveries(history, name) for n in _numbers(call)}


def _streams(history, name):
    """The calls that succeeded on each stream. One that met the end has no results."""
    streams = defaultdict(list)
    for call in history.named(name):
        if call.succeeded:
            streams[call.given["stream"]].append(call)
    return list(streams.values())


def _acks(stream):
    """By step: its delivery, and when the answer to the next request confirmed its ack."""
    return {call.got["step"]: (call, later.ended) for call, later in pairwise(stream)}


def _peers(history):
    """Pairs of ranks' streams that were attached at one instant, so that no loss lay between."""
    for one, other in combinations(_streams(history, "samples"), 2):
        if max(one[0].ended, other[0].ended) < min(one[-1].began, other[-1].began):
            yield one, other

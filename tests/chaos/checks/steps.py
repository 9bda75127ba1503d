"""The checks of the jobs whose ranks read one partition: replay, feeds, loads and checkpoints."""

from collections import Counter, defaultdict

from tests.chaos.checks import common
from tests.chaos.checks.common import Checker, Violation, deliveries, numbers
from tests.chaos.rows import BATCH_SIZE, RANKS, digest, fed_payload


def _shares(history):
    """The deliveries of each rank's share of each step."""
    shares = defaultdict(list)
    for call in deliveries(history, "samples"):
        shares[call.got["step"], call.given["rank"]].append(call)
    return shares


def _skipped_steps(history):
    shares = _shares(history)
    for rank in range(RANKS):
        steps = {step for step, owner in shares if owner == rank}
        if missing := set(range(max(steps, default=0))) - steps:
            yield Violation("lost", f"rank {rank} never got the steps {sorted(missing)}")


# Replay


def _changed_steps(history):
    """A lockstep step that comes again has the same draws."""
    for (step, _), (first, *later) in _shares(history).items():
        for call in later:
            if numbers(call) != numbers(first):
                yield Violation("changed step", f"{call} gave step {step} other rows than {first}")


def _draws(history):
    """Every row of a put is drawn as often as allowed; or none is, if the put failed."""
    [allowed] = (note["draws"] for note in history.noted("declared"))
    draws = Counter(n for calls in _shares(history).values() for n in numbers(calls[-1]))
    for call in history.named("put"):
        counts = [draws[n] for n in numbers(call)]
        outcomes = {allowed} if call.succeeded else {0} if call.error == "Timeout" else {0, allowed}
        if len(set(counts)) > 1 or counts[0] not in outcomes:
            yield Violation("draws", f"the rows of {call} were drawn {counts} times")


# Feeds


def _fed_rows(history):
    """Each step has the rows of the source that its number implies, however it was reached."""
    for (step, rank), calls in _shares(history).items():
        first = (step * RANKS + rank) * BATCH_SIZE
        rows = [[n, digest(fed_payload(n), {})] for n in range(first, first + BATCH_SIZE)]
        for call in calls:
            if call.got["rows"] != rows:
                yield Violation(
                    "wrong rows", f"{call} gave step {step} the rows {call.got['rows']}"
                )


# Loads and checkpoints


def _first_steps(history):
    """An attempt begins at the step of its save."""
    saved = {note["id"]: note["step"] for note in history.noted("attempt")}
    for first, *_ in common.streams(history, "samples"):
        if first.got and first.got["step"] != (step := saved[first.given["attempt"]]):
            yield Violation("resume", f"{first} gave step {first.got['step']}, and not {step}")


def _by_attempt(calls):
    grouped = defaultdict(list)
    for call in calls:
        grouped[call.given["attempt"]].append(call)
    return grouped


def _timeline(history):
    """Follow the attempts, each from the save that it restored. What came after that is undone.

    `trained` has the rows of the steps before that save. `due` has the other rows that the queue
    had acknowledged by then.
    """
    puts = _by_attempt(call for call in history.named("put") if call.succeeded)
    steps = _by_attempt(deliveries(history, "samples"))
    restores = _by_attempt(call for call in history.named("restore") if call.succeeded)
    saves = {call.given["save"]: call for call in history.named("save")}
    trained, due, latest = set(), set(), 0
    for attempt in history.noted("attempt"):
        if attempt["save"] != latest:
            save = saves[latest := attempt["save"]]
            earlier = save.given["attempt"]
            due.update(restores[earlier][0].got["numbers"], _numbers_in(puts[earlier], save.began))
            trained.update(_numbers_in(steps[earlier], save.began))
            due -= trained
        for restore in restores[attempt["id"]]:
            if missing := due.difference(restore.got["numbers"]):
                yield Violation("lost", f"{restore} brought back none of {sorted(missing)}")
        counts = Counter(_numbers_in(steps[attempt["id"]], history.length))
        if again := [n for n, count in counts.items() if count > 1 or n in trained]:
            yield Violation("repeat", f"attempt {attempt['id']} trained again on the rows {again}")
    if history.noted("finished"):
        due.update(_numbers_in(puts[attempt["id"]], history.length))
        if missing := due.difference(counts):
            yield Violation("lost", f"the rows {sorted(missing)} never reached a rank")


def _numbers_in(calls, before):
    return [n for call in calls if call.ended < before for n in numbers(call)]


_IN_ORDER = (common.consecutive_steps, _skipped_steps)

REPLAY = Checker((common.wrong_bytes, common.repeated_steps, *_IN_ORDER, _changed_steps), (_draws,))
FEED = Checker(
    (_fed_rows, common.repeated_steps, *_IN_ORDER),
    errors=frozenset({"Disconnected", "LeaseLost", "ProducerFailed"}),
)
LOADS = Checker(
    (_fed_rows, _first_steps, *_IN_ORDER), errors=frozenset({"Disconnected", "ProducerFailed"})
)
CHECKPOINTS = Checker(
    (common.wrong_bytes, _first_steps, *_IN_ORDER, _timeline), errors=frozenset({"Disconnected"})
)

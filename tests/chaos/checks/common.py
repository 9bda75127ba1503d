"""The checks that hold for every job, and the queries that the others share."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple


class Violation(NamedTuple):
    kind: str
    text: str

    def __str__(self):
        return f"{self.kind}: {self.text}"


@dataclass(frozen=True)
class Checker:
    """A scenario's checks. Each takes a history, and yields its violations."""

    always: tuple[Callable, ...]
    at_end: tuple[Callable, ...] = ()
    """Those that need a finished run: until then, any row may be on its way."""

    errors: frozenset[str] = frozenset({"Disconnected", "LeaseLost"})
    """What the faults may make a call raise."""

    def check(self, history):
        checks = [_failures, self._errors, _needless_errors, *self.always]
        if history.noted("finished"):
            checks += [_held_rows, *self.at_end]
        return [violation for find in checks for violation in find(history)]

    def _errors(self, history):
        for call in _failed(history):
            if call.error not in self.errors:
                yield Violation("error", f"{call} raised {call.error}: {call.got['text']}")


def _failed(history):
    """The calls that failed, other than by their caller's wish."""
    for call in history.calls:
        has_timed_out = (call.name, call.error) == ("put", "Timeout")
        if call.error not in (None, "CancelledError") and not has_timed_out:
            yield call


def _failures(history):
    for note in history.noted("crash"):
        yield Violation("crash", f"{note['who']}: {note['text']}")
    for note in history.noted("hang"):
        yield Violation("hang", f"{note['text']}; under way were {', '.join(note['calls'])}")
    for note in history.noted("left"):
        yield Violation("left behind", f"{note['kind']}: {note['things']}")
    if not any(map(history.noted, ("finished", "crash", "hang"))):
        yield Violation("hang", "the history stops short")


def _needless_errors(history):
    """No call fails for faults that the queue is to ride out, nor is any unit lost to them.

    A call that was given a timeout may, as may a checkpoint or a first connection, which need a
    running controller. What a harmful fault causes may show only in the next burst.
    """
    faults = history.noted("fault")
    harmful = {history.burst_of(note["index"]) for note in faults if not note["harmless"]}
    if all(not note["harmless"] for note in faults):
        return

    def is_needless(index):
        return harmful.isdisjoint({history.burst_of(index), history.burst_of(index) - 1})

    for call in _failed(history):
        may_give_up = call.name in ("save", "connect") or call.given.get("timeout")
        if is_needless(call.ended) and not (may_give_up and call.error == "Disconnected"):
            yield Violation("needless error", f"{call} raised {call.error}: {call.got['text']}")
    for note in history.noted("unit lost"):
        if is_needless(note["index"]):
            yield Violation("needless error", f"{note['who']} was lost at record {note['index']}")


def _held_rows(history):
    for note in history.noted("status"):
        if note["rows"] or note["bytes"]:
            text = f"{note['partition']!r} holds {note['rows']} rows and {note['bytes']} bytes"
            yield Violation("left behind", text)


def wrong_bytes(history):
    """Every delivered row is as it was put."""
    written = dict(row for call in history.named("put", "roll") for row in call.given["rows"])
    for call in deliveries(history, "prompts", "unscored", "samples"):
        for n, digest in call.got["rows"]:
            if written.get(n) != digest:
                yield Violation("wrong bytes", f"{call} gave a row {n} that nobody put")


def consecutive_steps(history):
    for stream in streams(history, "samples"):
        for earlier, later in pairwise(call for call in stream if call.got):
            if later.got["step"] != earlier.got["step"] + 1:
                text = f"{later} did not give the step after {earlier.got['step']}"
                yield Violation("ranks", text)


def repeated_steps(history):
    """No call that begins after both ranks are known to have acked a step may deliver it."""
    acked = {}
    for step, _, when in acked_steps(history):
        acked[step] = min(when, acked.get(step, when))
    for call in deliveries(history, "samples"):
        if acked.get(call.got["step"], call.began) < call.began:
            yield Violation("repeat", f"{call} gave step {call.got['step']}, which had been acked")


def numbers(call):
    return [n for n, _ in call.given.get("rows") or call.got.get("rows", ())]


def deliveries(history, *names):
    return [call for call in history.named(*names) if call.succeeded and call.got]


def seen(history, name):
    return {n for call in deliveries(history, name) for n in numbers(call)}


def streams(history, name):
    """The calls that succeeded on each stream. One that met the end has no results."""
    by_stream = defaultdict(list)
    for call in history.named(name):
        if call.succeeded:
            by_stream[str(call.given["stream"])].append(call)
    return list(by_stream.values())


def acks(stream):
    """By step: its delivery, and when an answer of the controller confirmed its ack.

    That is by the next call, unless that one began its step by consent.
    """
    confirmed, count = {}, 0
    for index, later in enumerate(stream):
        stop = index - later.got.get("unconfirmed", 0)
        confirmed |= {
            call.got["step"]: (call, later.ended) for call in stream[count : max(stop, 0)]
        }
        count = max(count, stop)
    return confirmed


def peers(history):
    """Pairs of ranks' streams that were attached at one instant, so that no loss lay between."""
    for one, other in combinations(streams(history, "samples"), 2):
        if max(one[0].ended, other[0].ended) < min(one[-1].began, other[-1].began):
            yield one, other


def acked_steps(history):
    """Each step that both ranks have acked: its number, its rows, and when that was known."""
    for pair in peers(history):
        ours, theirs = map(acks, pair)
        for step in ours.keys() & theirs.keys():
            (one, first), (other, second) = ours[step], theirs[step]
            yield step, numbers(one) + numbers(other), max(first, second)

"""The checks of the agentic job. Only what came before a save that is restored counts."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

from tests.chaos.checks import common, pipeline
from tests.chaos.checks.common import Checker, Violation, deliveries, numbers
from tests.chaos.rows import MAX_STALENESS, PASSES, RANKS

_FINAL_REASONS = ("failed", "uniform")  # after any other, the prompt is to be rolled out again


class _Span(NamedTuple):
    """An attempt, from its restore to the save from which the job went on, or to its end."""

    attempt: int
    restored: int
    saving: int
    saved: int


def _timelines(history):
    """For each attempt, the spans that led to it, and then its own."""
    saves = {call.given["save"]: call for call in history.named("save")}
    restores = Counter(call.given["attempt"] for call in history.named("restore") if call.succeeded)
    timelines, end, restored = {}, history.length + 1, None
    for attempt in history.noted("attempt"):
        restored, earlier = restored or attempt["index"], []
        if save := saves.get(attempt["save"]):
            *earlier, last = timelines[save.given["attempt"]]
            earlier.append(last._replace(saving=save.began, saved=save.ended or attempt["index"]))
        timelines[attempt["id"]] = [*earlier, _Span(attempt["id"], restored, end, end)]
        if restores[attempt["id"]] == RANKS:  # or else the next may pass for its late rank
            restored = None
    return timelines


def _beats(history):
    """The deliveries of each attempt, by step and rank."""
    beats = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for call in deliveries(history, "samples"):
        beats[call.given["attempt"]][call.got["step"]][call.given["rank"]].append(call)
    return beats


def _wrong_images(history):
    """Each row has the payload of its own prompt as its image."""
    prompts = dict(row for call in history.named("put") for row in call.given["rows"])
    made_of = {n: call.given["prompt"] for call in history.named("roll") for n in numbers(call)}
    for call in deliveries(history, "samples"):
        rows = zip(numbers(call), call.got["prompts"], call.got["images"], strict=True)
        for n, prompt, image in rows:
            if (made_of.get(n), prompts.get(prompt)) != (prompt, image):
                yield Violation("wrong bytes", f"{call} gave row {n} another's prompt or image")


def _steps(history):
    """An attempt's steps follow its save. Ranks have equal beats, and whole groups of their own."""
    groups = {n: numbers(call) for call in history.named("roll") for n in numbers(call)}
    beats = _beats(history)
    for attempt in history.noted("attempt"):
        steps = beats[attempt["id"]]
        if any(later != step + 1 for step, later in pairwise([attempt["step"] - 1, *steps])):
            text = f"attempt {attempt['id']} from step {attempt['step']} had the steps {[*steps]}"
            yield Violation("resume", text)
        for step, ranks in steps.items():
            what = f"step {step} of attempt {attempt['id']}"
            for one, other in zip(ranks[0], ranks[1], strict=False):
                if any(one.got[key] != other.got[key] for key in ("beat", "totals")):
                    yield Violation("beats", f"{one} and {other} differ in {what}")
            whole = [calls for calls in ranks.values() if calls and calls[-1].got["beat"][-1]]
            counts = [Counter(n for call in calls for n in numbers(call)) for calls in whole]
            for share in counts:
                if share != {n: PASSES for row in share for n in groups.get(row, ())}:
                    yield Violation("torn group", f"a share of {what} had {dict(share)}")
            if len(counts) == RANKS and (both := counts[0].keys() & counts[1].keys()):
                yield Violation("ranks", f"both ranks had the rows {sorted(both)} in {what}")


def _versions(history):
    """A step's version is its number. No row is stale, or of a version that was abandoned."""
    for call in deliveries(history, "samples"):
        step, versions = call.got["step"], call.got["versions"]
        if not all(step - MAX_STALENESS <= version <= step for version in versions):
            yield Violation("stale", f"{call} gave step {step} rows of the versions {versions}")
    if any(note["on_stale"] == "wait" for note in history.noted("declared")):
        for note in history.noted("dropped"):
            for prompt in (prompt for prompt, reason in note["reasons"] if reason == "stale"):
                yield Violation("stale", f"no step waited for the group of prompt {prompt}")


def _abandoned_rows(history):
    """No attempt has a group that was admitted after a save and before the next restore."""
    admitted = {n: note["index"] for note in history.noted("admitted") for n in note["numbers"]}
    timelines = _timelines(history)
    for call in deliveries(history, "samples"):
        spans = timelines[call.given["attempt"]][::-1]
        for n in filter(admitted.__contains__, numbers(call)):
            if not any(span.restored < admitted[n] < span.saved for span in spans):
                yield Violation("abandoned", f"{call} gave row {n}, which a restore had undone")


def _outcomes(history):
    """Every prompt is trained on at most once. In the end each is, or else has a reason."""
    timelines = _timelines(history)
    if not timelines:
        return
    spans = {span.attempt: span for span in timelines[history.noted("attempt")[-1]["id"]]}

    def counts(attempt, index):
        return attempt in spans and index < spans[attempt].saving

    steps = defaultdict(set)
    for call in deliveries(history, "samples"):
        if counts(call.given["attempt"], call.ended):
            for prompt in call.got["prompts"]:
                steps[prompt].add(call.got["step"])
    reasons = {
        prompt: reason
        for note in history.noted("dropped")
        for prompt, reason in note["reasons"]
        if counts(note["attempt"], note["index"]) and reason in _FINAL_REASONS
    }
    for prompt, trained in steps.items():
        if len(trained) > 1 or prompt in reasons:
            text = f"prompt {prompt} was in the steps {sorted(trained)}"
            yield Violation("repeat", f"{text}, and dropped as {reasons.get(prompt)}")
    for call in history.named("put") if history.noted("finished") else ():
        if call.succeeded and counts(call.given["attempt"], call.ended):
            for prompt in set(numbers(call)).difference(steps, reasons):
                yield Violation("lost", f"prompt {prompt} has neither a step nor a reason")


def _records(history):
    """The replay of a whole attempt is what its ranks were given."""
    yielded, replayed = defaultdict(list), defaultdict(list)
    for call in deliveries(history, "samples"):
        yielded[call.given["attempt"], call.given["rank"]].append(call.got)
    for note in history.noted("replayed"):
        replayed[note["attempt"], note["rank"]].append(note["got"])
    for call in history.named("whole attempt"):
        for key in ((call.given["attempt"], rank) for rank in range(RANKS)):
            if yielded[key] != replayed[key]:
                yield Violation("record", f"rank {key[1]} of attempt {key[0]} replays otherwise")


AGENTIC = Checker(
    (
        common.wrong_bytes, pipeline.wrong_rewards, _wrong_images, _steps, _versions,
        _abandoned_rows, _outcomes, _records,
    ),
    errors=frozenset({"Disconnected", "LeaseLost", "Abandoned", "Timeout", "ToolFailed"}),
)  # fmt: skip

"""The checker passes a sound history, and names each thing that can be wrong with one."""

import itertools

import pytest

from tests.chaos.checker import check
from tests.chaos.history import History

ROLLOUTS = {1: [11, 12], 2: [21]}


def rows(numbers):
    return [[n, f"the digest of {n}"] for n in numbers]


def batch(numbers, step=0, **changes):
    got = {"step": step, "rows": rows(numbers), "ids": numbers, "rewards": [7] * len(numbers)}
    return got | changes


class Script:
    """A sound history of two prompts, in which a test changes or adds records."""

    def __init__(self):
        self.steps = {}
        self._numbers = itertools.count()
        self.call("put", "put", {"rows": rows([1, 2])}, {"ids": [1, 2]})
        self.call("prompts", "prompts", {"stream": "r"}, batch([1, 2]))
        for prompt, samples in ROLLOUTS.items():
            self.call(f"roll {prompt}", "roll", {"prompt": prompt, "rows": rows(samples)})
        self.call("unscored", "unscored", {"stream": "s"}, batch([11, 12, 21]))
        self.call("update", "update", {"numbers": [11, 12, 21], "reward": 7})
        self.call("scorer's end", "unscored", {"stream": "s"})
        for rank, samples in enumerate(ROLLOUTS.values()):
            self.call(f"rank {rank}", "samples", {"stream": rank}, batch(samples))
        for rank in range(2):
            self.call(f"rank {rank}'s end", "samples", {"stream": rank})
        self.note("status", partition="train", rows=0, bytes=0, done={"train": 3})
        self.note("finished")

    def call(self, label, name, given, got=None, error=None):
        common = {"who": label, "number": next(self._numbers)}
        self.steps[label] = [
            common | {"what": "begin", "name": name, "given": given},
            common | {"what": "end", "error": error, "got": {"text": ""} if error else got or {}},
        ]

    def note(self, what, **details):
        self.steps[what] = [{"who": "the run", "what": what, **details}]

    def violations(self):
        return check(History(itertools.chain(*self.steps.values())))

    def kinds(self):
        return {violation.kind for violation in self.violations()}


@pytest.fixture
def script():
    return Script()


def test_a_sound_history_passes(script):
    assert script.violations() == []


@pytest.mark.parametrize(
    ("label", "name", "given", "got", "error", "kinds"),
    [
        ("more", "put", {"rows": rows([3])}, {"ids": [3]}, None, {"lost"}),
        ("more", "put", {"rows": rows([3])}, None, "Disconnected", set()),
        ("more", "put", {"rows": rows([3])}, None, "Full", {"error"}),
        ("put", "put", {"rows": rows([1, 2])}, None, "CancelledError", set()),
        ("put", "put", {"rows": rows([1, 2])}, None, "Timeout", {"ghost"}),
        ("put", "put", {"rows": rows([1, 2, 3])}, None, "Disconnected", {"torn"}),
        ("put", "put", {"rows": rows([1, 2])}, {"ids": [1, 5]}, None, {"duplicate"}),
        ("put", "put", {"rows": [[1, "other"], *rows([2])]}, {}, None, {"wrong bytes"}),
        ("more", "put", {"rows": rows([3])}, {"ids": [1]}, None, {"reused id", "lost"}),
        ("more", "roll", {"prompt": 1, "rows": rows([13])}, None, "LeaseLost", set()),
        ("more", "roll", {"prompt": 1, "rows": rows([13])}, None, None, {"duplicate", "lost"}),
        ("roll 2", "roll", {"prompt": 2, "rows": rows([21])}, None, "Disconnected", set()),
        ("roll 2", "roll", {"prompt": 1, "rows": rows([21])}, None, "LeaseLost",
         {"duplicate", "lost"}),
        ("roll 2", "roll", {"prompt": 2, "rows": rows([21, 22])}, None, None, {"torn", "lost"}),
        ("update", "update", {"numbers": [11, 12, 21], "reward": 8}, None, None, {"wrong bytes"}),
        ("more", "prompts", {"stream": "new"}, batch([2]), None, {"repeat"}),
        ("more", "unscored", {"stream": "new"}, batch([21]), None, {"repeat"}),
        ("more", "samples", {"stream": "new"}, batch([21]), None, {"repeat"}),
        ("more", "samples", {"stream": "new"}, None, "DataLost", {"error"}),
        ("rank 1", "samples", {"stream": 1}, batch([11, 12, 21]), None, {"ranks"}),
        ("rank 1's end", "samples", {"stream": 1}, batch([], step=2), None, {"ranks"}),
        ("rank 1", "samples", {"stream": 1}, batch([]), None, {"lost", "count"}),
    ],
)  # fmt: skip
def test_a_call_is_judged_by_the_others(script, label, name, given, got, error, kinds):
    script.call(label, name, given, got, error)
    assert script.kinds() == kinds


def test_a_step_may_come_again_if_one_rank_never_acked_it(script):
    script.call("rank 1's end", "samples", {"stream": 1}, error="LeaseLost")
    script.call("again", "samples", {"stream": "new"}, batch([11, 12]))
    assert script.violations() == []


@pytest.mark.parametrize(
    ("what", "details", "kind"),
    [
        ("crash", {"text": "KeyError"}, "crash"),
        ("hang", {"text": "waited", "calls": ["a put"]}, "hang"),
        ("left", {"kind": "processes", "things": [1]}, "left behind"),
        ("status", {"partition": "train", "rows": 0, "bytes": 9, "done": {}}, "left behind"),
        ("status", {"partition": "prompts", "rows": 0, "bytes": 0, "done": {"roll": 3}}, "count"),
    ],
)
def test_a_note_of_a_crash_a_hang_or_leftovers_is_a_violation(script, what, details, kind):
    script.note(what, **details)
    assert script.kinds() == {kind}


def test_a_history_that_stops_short_does_not_pass(script):
    del script.steps["finished"]
    assert script.kinds() == {"hang"}

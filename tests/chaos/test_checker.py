"""The checker passes a sound history, and names each thing that can be wrong with one."""

import itertools

import pytest

from tests.chaos.checks import pipeline, steps
from tests.chaos.history import History
from tests.chaos.rows import digest, fed_payload

ROLLOUTS = {1: [11, 12], 2: [21]}


def rows(numbers):
    return [[n, f"the digest of {n}"] for n in numbers]


def batch(numbers, step=0, **changes):
    got = {"step": step, "rows": rows(numbers), "ids": numbers, "rewards": [7] * len(numbers)}
    return got | changes


def status(**changes):
    empty = {"partition": "train", "rows": 0, "bytes": 0, "version": 0, "done": {}, "stale": {}}
    return empty | changes


class Script:
    """A history by labelled steps, which a test changes or adds to."""

    def __init__(self, checker):
        self.checker = checker
        self.steps = {}
        self._numbers = itertools.count()

    def add_pipeline(self):
        """Add a sound history of two prompts."""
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
        self.note("status", **status(done={"train": 3}))
        self.note("finished")

    def call(self, label, name, given, got=None, error=None):
        common = {"who": label, "number": next(self._numbers)}
        self.steps[label] = [
            common | {"what": "begin", "name": name, "given": given},
            common | {"what": "end", "error": error, "got": {"text": ""} if error else got or {}},
        ]

    def note(self, what, label=None, **details):
        self.steps[label or what] = [{"who": "the run", "what": what, **details}]

    def violations(self):
        return self.checker.check(History(itertools.chain(*self.steps.values())))

    def kinds(self):
        return {violation.kind for violation in self.violations()}


@pytest.fixture
def script():
    script = Script(pipeline.PIPELINE)
    script.add_pipeline()
    return script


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
        ("more", "roll", {"prompt": 1, "rows": rows([13])}, None, None,
         {"duplicate", "lost", "count"}),
        ("roll 2", "roll", {"prompt": 2, "rows": rows([21])}, None, "Disconnected", set()),
        ("roll 2", "roll", {"prompt": 1, "rows": rows([21])}, None, "LeaseLost",
         {"duplicate", "lost"}),
        ("roll 2", "roll", {"prompt": 2, "rows": rows([21, 22])}, None, None,
         {"torn", "lost", "count"}),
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


@pytest.mark.parametrize(("unconfirmed", "kinds"), [(0, {"repeat"}), (1, set())])
def test_a_step_may_come_again_until_its_ack_is_confirmed(script, unconfirmed, kinds):
    script.call("scorer's end", "unscored", {"stream": "s"}, batch([], 1, unconfirmed=unconfirmed))
    script.call("again", "unscored", {"stream": "new"}, batch([21]))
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
        ("status", status(bytes=9), "left behind"),
        ("status", status(done={"roll": 3}), "count"),
    ],
)
def test_a_note_of_a_crash_a_hang_or_leftovers_is_a_violation(script, what, details, kind):
    script.note(what, **details)
    assert script.kinds() == {kind}


def test_a_history_that_stops_short_does_not_pass(script):
    del script.steps["finished"]
    assert script.kinds() == {"hang"}


@pytest.mark.parametrize(
    ("harmless", "bursts_later", "kinds"),
    [(True, 0, {"needless error"}), (False, 1, set()), (False, 2, {"needless error"})],
)
def test_an_error_needs_a_recent_fault_that_default_timeouts_do_not_ride_out(
    script, harmless, bursts_later, kinds
):
    script.note("fault", harmless=harmless)
    for burst in range(bursts_later):
        script.note("recovered", f"burst {burst}")
    script.note("fault", "a pause", harmless=True)
    script.call("more", "samples", {"stream": "new"}, error="LeaseLost")
    assert script.kinds() == kinds


@pytest.mark.parametrize(("who", "kinds"), [("unit 1 #4", set()), ("roller 0 #5", {"data lost"})])
def test_a_row_may_go_only_with_a_unit_and_once_reported(script, who, kinds):
    script.checker = pipeline.UNITS
    script.call("more", "put", {"rows": rows([3])}, {"ids": [3]})
    script.note("killed", who=who)
    assert script.kinds() == {"lost"}
    script.call("clear", "clear lost", {"numbers": [3]})
    assert script.kinds() == kinds


@pytest.mark.parametrize(
    ("units", "rollers", "kinds"), [(2, 1, set()), (3, 1, {"not lost"}), (2, 2, {"not lost"})]
)
def test_a_silent_host_must_be_gone_at_its_deadline(script, units, rollers, kinds):
    script.checker = pipeline.UNITS
    script.note("deadline", seconds=40, units=units, other_units=2, consumers={"roll": rollers})
    assert script.kinds() == kinds


@pytest.mark.parametrize(
    ("version", "counted", "kinds"), [(2, 1, set()), (2, 0, {"count"}), (1, 1, {"lost"})]
)
def test_a_group_may_go_only_if_it_is_stale_and_counted(script, version, counted, kinds):
    script.note("declared", max_staleness=1, groups_per_version=2)
    script.note("admitted", numbers=[21], version=0)
    script.call("rank 1", "samples", {"stream": 1}, batch([]))
    script.note("status", **status(version=version, done={"train": 2}, stale={"train": counted}))
    assert script.kinds() == kinds


def fed_share(step, rank):
    first = 4 * step + 2 * rank
    return {"step": step, "rows": [[n, digest(fed_payload(n), {})] for n in (first, first + 1)]}


@pytest.mark.parametrize(
    ("saved", "got", "kinds"),
    [
        (0, fed_share(0, 0), set()),
        (1, fed_share(1, 0), set()),
        (1, fed_share(0, 0), {"resume"}),
        (1, fed_share(1, 1), {"wrong rows"}),
        (2, fed_share(2, 0), {"lost"}),
    ],
)
def test_a_load_goes_on_with_the_rows_of_its_saved_step(saved, got, kinds):
    script = Script(steps.LOADS)
    for id, (step, share) in enumerate([(0, fed_share(0, 0)), (saved, got)]):
        script.note("attempt", f"attempt {id}", id=id, step=step)
        script.call(f"step {id}", "samples", {"stream": id, "attempt": id, "rank": 0}, share)
    script.note("finished")
    assert script.kinds() == kinds


@pytest.mark.parametrize(
    ("restored", "trained", "kinds"),
    [
        ([1, 2], [2], set()),
        ([1, 2, 3], [2, 3], set()),
        ([1], [2], {"lost"}),
        ([1, 2], [], {"lost"}),
        ([1, 2], [1, 2], {"repeat"}),
    ],
)
def test_a_restore_undoes_only_what_came_after_its_save(restored, trained, kinds):
    script = Script(steps.CHECKPOINTS)

    def train(attempt, step, numbers):
        given = {"stream": attempt, "attempt": attempt, "rank": 0}
        script.call(f"step {step} of {attempt}", "samples", given, batch(numbers, step))

    script.note("attempt", id=1, save=0, step=0)
    script.call("start", "restore", {"attempt": 1}, {"numbers": []})
    script.call("put", "put", {"attempt": 1, "rows": rows([1, 2])})
    train(1, 0, [1])
    script.call("save", "save", {"attempt": 1, "save": 7})
    script.call("later put", "put", {"attempt": 1, "rows": rows([3])})
    train(1, 1, [2])
    script.note("attempt", "second attempt", id=2, save=7, step=1)
    script.call("restore", "restore", {"attempt": 2}, {"numbers": restored})
    train(2, 1, trained)
    script.note("finished")
    assert script.kinds() == kinds


@pytest.mark.parametrize(
    ("draws", "kinds"),
    [
        ([(0, [1, 1]), (0, [1, 1]), (1, [1])], set()),
        ([(0, [1, 1])], {"draws"}),
        ([(0, [1, 1]), (1, [1, 1])], {"draws"}),
        ([(0, [1]), (0, [1, 1]), (1, [1])], {"changed step"}),
    ],
)
def test_a_row_is_drawn_as_often_as_allowed_however_often_its_steps_come(draws, kinds):
    script = Script(steps.REPLAY)
    script.note("declared", draws=3)
    script.call("put", "put", {"rows": rows([1])})
    for stream, (step, numbers) in enumerate(draws):
        script.call(stream, "samples", {"stream": stream, "rank": 0}, batch(numbers, step))
    script.note("finished")
    assert script.kinds() == kinds

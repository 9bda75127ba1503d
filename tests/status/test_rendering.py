"""A snapshot in a terminal, a notebook and an experiment tracker."""

import io
import pickle
from html.parser import HTMLParser

import pytest
from rich.console import Console

from tests.status import scenes
from tests.status.staged import AWKWARD, Pipeline
from tqasync import _wire as wire

SHOWN = """\
▲ task 'score' is the slow stage in partition 'train'
  'update' waited 80% of the last minute for 'reward'

  memory  ━───────────────────  1.812 KB of 1 GB

train  228 rows · 1.812 KB · oldest 57 s

  stage      rows/s  pending  ready  leased  done  waiting
  producers     4.0                           276    0%
▲ score        0.80        0    220       4    52    0%
  update       0.80      224      4       0    48   80% for 'reward'

  field      rows/s  rows              written by  holds
  ids           4.0   228  ━━━━━━━━━━  -           dense int64
  reward       0.80     4  ━─────────  score       dense int64

  task       step  lag  dp_rank  host
  update        5    0  0-1      host0, host1"""


@pytest.fixture(scope="module")
def status():
    pipeline = Pipeline("score", "update")
    pipeline.producer(1)
    pipeline.consumer("score", ["ids"], 5, writes="reward")
    for rank in range(2):
        pipeline.consumer("update", ["ids", "reward"], 2, rank=(rank, 2))
    return pipeline.run(70)


def test_a_status_prints_as_a_diagnosis_and_tables(status):
    assert str(status) == SHOWN


def test_each_cause_of_a_wait_prints_with_its_own_share():
    lines = [line.strip() for line in str(scenes.two_causes().run(0)).splitlines()]
    [row] = [index for index, line in enumerate(lines) if line.startswith("update ")]
    assert lines[row].endswith("70% for new rows")
    assert lines[row + 1] == "20% for 'reward'"


def test_an_absent_rank_prints_above_the_others():
    assert str(scenes.ragged_ranks().run(0)).splitlines()[-3:] == [
        "  update        -    -  3            absent",
        "                9   10  6            host6",
        "               19    0  0-2, 4-5, 7  host0, host1 and 4 more",
    ]


def test_scalars_are_flat_and_numbers(status):
    scalars = status.scalars()
    assert {type(value) for value in scalars.values()} == {int, float}
    names = ["capacity", "train/put", "train/update/done", "train/update/waited_share"]
    assert [scalars[name] for name in names] == [1 << 30, 276, 48, 0.8]
    assert (scalars["train/score/dropped"], scalars["train/fields/ids/rows"]) == (0, 228)


def test_names_with_slashes_do_not_share_a_scalar():
    pipeline = Pipeline("a")
    pipeline.client.put("train/a", [{"x": 0}])
    scalars = pipeline.run(0).scalars()
    assert (scalars["train%2Fa/put"], scalars["train/a/rate"]) == (1, 0)


def test_of_many_partitions_the_busiest_are_printed():
    pipeline = Pipeline()
    for number in range(30):
        pipeline.client.put(f"p{number}", [{"x": 0}] * (1 + number))
    shown = str(pipeline.run(0))
    assert ("\np5 " in shown, "\np6 " in shown) == (False, True)
    assert shown.endswith("and 7 quieter partitions")


def test_findings_beyond_the_first_few_print_with_their_partitions():
    pipeline = Pipeline()
    for number in range(12):
        pipeline.client.put(f"p{number}", [{"x": 0}])
        pipeline.client.call(wire.Seal, f"p{number}", None, f"no file {number}.")
    shown = str(pipeline.run(0))
    assert [shown.count(f"no file {number}.") for number in range(12)] == [1] * 12


def test_a_status_is_frozen_and_crosses_processes(status):
    copy = pickle.loads(pickle.dumps(status))
    assert (copy, str(copy)) == (status, str(status))
    with pytest.raises(AttributeError):
        status.partitions["train"].rows = 0


@pytest.fixture(scope="module")
def awkward():
    pipeline = Pipeline()
    pipeline.client.put(AWKWARD, [{AWKWARD: 0}])
    pipeline.consumer(AWKWARD, [AWKWARD], 1, of=AWKWARD)
    return pipeline.run(5)


def test_a_name_is_no_markup_and_no_control_code_in_a_terminal(awkward):
    console = Console(file=io.StringIO(), force_terminal=True, width=200)
    console.print(awkward)
    shown = console.file.getvalue()
    assert r'<img src=x onerror=alert(1)>[red]"\x1b[2J\n\u202e' in shown
    assert [code for code in ("\x1b[2J", "\u202e", "\x1b[31m") if code in shown] == []


def test_a_name_is_no_markup_in_a_notebook(awkward):
    parser, tags, text = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(awkward._repr_html_())
    assert tags == {"pre", "span"}
    assert "<img src=x onerror=alert(1)>[red]" in "".join(text)


def test_names_print_whole_or_else_keep_their_ends():
    whole = ["reference_logprobs_old", "reference_logprobs_new", "参考模型的对数概率和奖励分数"]
    pipeline = Pipeline()
    pipeline.client.put("wide", [{whole[2]: 0}])
    pipeline.client.put("train", [dict.fromkeys([*whole[:2], "x" * 50 + "_old"], 0)])
    shown = str(pipeline.run(0))
    assert [name for name in [*whole, "x…xxxxxxxx_old"] if name not in shown] == []

"""A few seeded cases of every target. `nox -s fuzz` runs them for minutes."""

import random
from typing import get_args

import pytest

from tests.fuzz import answers, blob, checkpoint, files, machine, sockets, states
from tqasync import _wire as wire

CASES = {machine: 25, sockets: 3, answers: 2, blob: 500, states: 4, files: 4}


@pytest.mark.parametrize("target", CASES, ids=lambda target: target.__name__.rpartition(".")[2])
def test_mutated_input_gives_only_errors_of_our_own(target):
    for seed in range(CASES[target]):
        target.run(random.Random(seed))


def test_a_restored_row_that_lacks_a_totalled_tag_stops_no_controller():
    checkpoint.run(random.Random(411611735556))


def test_the_fuzzer_sends_every_kind_of_message():
    bench = machine.Bench(random.Random(0))
    say, sent = bench.talker.say, []
    bench.talker.say = lambda: sent.append(say()) or sent[-1]
    bench.talk(2000, wildness=0)
    assert set(map(type, sent)) == set(get_args(wire.ToController))

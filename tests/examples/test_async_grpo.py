import re
import sys

import pytest

pytestmark = pytest.mark.example


def test_the_tiny_policy_learns_to_count(output_of, examples):
    *_, steps, rewards = output_of(examples / "async_grpo.py", "--seed", "0")
    assert steps.startswith("30 steps on 1,920 rollouts")
    first, last = map(float, re.fullmatch(r"mean reward: from (.*) to (.*)", rewards).groups())
    assert first < 0.3
    assert last > 0.7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "any"], "--model and --prompts go together"),
        (["--group-size", "1"], "--group-size must be at least 2"),
    ],
)
def test_bad_arguments_are_named(load, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["async_grpo.py", *arguments])
    with pytest.raises(SystemExit, match="2"):
        load("async_grpo.py")["main"]()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("completion", "reward"),
    [("so she makes $1,200.", 1), ("3 times 400 is 700", 1 / 3), ("I cannot say", 0)],
)
def test_a_word_problem_gives_part_marks(load, completion, reward):
    answer = "3 * 400 = 1200\n#### 1200"
    assert load("policies.py")["LanguageModel"].reward(completion, answer) == reward

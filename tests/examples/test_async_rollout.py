import re

import pytest

pytestmark = pytest.mark.example


async def test_every_prompt_is_learned_from_or_counted_as_dropped(load, capsys):
    await load("async_rollout.py")["main"]()

    *steps, summary = capsys.readouterr().out.splitlines()
    prompts, learned, dropped, _ = map(int, re.findall(r"\d+", summary))
    assert prompts == learned + dropped == 100
    assert learned == sum(int(step.split()[2]) for step in steps) > 90

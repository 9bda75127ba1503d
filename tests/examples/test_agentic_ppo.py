import re
import sys
from collections import Counter

import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.example


@pytest.mark.timeout(240)
def test_the_agent_learns_through_hangs_and_a_kill_and_its_replay_ends_alike(
    output_of, examples, tmp_path
):
    output = "\n".join(output_of(examples / "agentic_ppo.py", "--record", "record"))
    assert "killed worker 0" in output
    first, last = map(float, re.search(r"mean reward: from (.*) to (.*)", output).groups())
    assert first < 0.35
    assert last > 0.6
    trained, replayed = re.findall(r"weights after (?:train|replay): (\w+)", output)
    assert trained == replayed
    assert int(re.search(r"(\d+) of them resumed", output)[1]) > 20

    table = pq.read_table(tmp_path / "record", filters=[("padding", "=", False)])
    episodes = Counter(map(int, table["group"].to_pylist()))
    failed = [int(prompt) for prompt in re.findall(r"prompt (\d+) failed: .+", output)]
    assert set(episodes.values()) == {8}
    assert sorted([*episodes, *failed]) == list(range(320))


def test_a_folder_that_exists_is_refused(load, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["agentic_ppo.py", "--record", str(tmp_path)])
    with pytest.raises(SystemExit, match="2"):
        load("agentic_ppo.py")["main"]()
    assert "exists: give a new folder" in capsys.readouterr().err

import gzip
import json
import math
import re

import pytest

pytestmark = pytest.mark.example


def epochs(lines):
    pattern = r"epoch \d: (\d+) \+ (\d+) rows, validation loss (.+)"
    return [tuple(map(float, re.fullmatch(pattern, line).groups())) for line in lines[-2:]]


def test_two_ranks_learn_from_pythons_own_prose_and_code(torchrun):
    (prose, code, first), (*again, second) = epochs(torchrun("blend_train.py"))
    assert again == [prose, code]
    assert prose / (prose + code) == pytest.approx(0.7, abs=0.005)
    assert second < first < math.log(257) - 1


def test_each_epoch_has_every_training_row_of_the_users_files(rerun, tmp_path):
    line = json.dumps({"question": "What is 1 + 1?", "answer": 2}) + "\r\n"
    (tmp_path / "a.jsonl").write_text(line * 150, "utf-8-sig")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(line.encode() * 50))
    *lines, end = rerun("blend_train.py", "2 3 a.jsonl 1 b.jsonl.gz --text-key question")
    assert ([rows[:2] for rows in epochs(lines)], end) == ([(142, 48)] * 2, "exit 0 0")

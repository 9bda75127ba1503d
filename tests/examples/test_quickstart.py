import json
import os
import re
import shutil
import signal

import psutil
import pytest

pytestmark = pytest.mark.example

ALL_HOLD = [
    "each prompt trained once: yes",
    "replicas agree: yes",
    "ranks are disjoint: yes",
    "step counts are equal: yes",
]


def test_the_quickstart_trains_on_its_built_in_prompts(output_of, examples):
    lines = output_of(examples / "quickstart.py")
    assert lines[-9:] == [
        "rank 0 replica 0: 251 rows in 32 steps",
        "rank 0 replica 1: 251 rows in 32 steps",
        "rank 1 replica 0: 250 rows in 32 steps",
        "rank 1 replica 1: 250 rows in 32 steps",
        *ALL_HOLD,
        "trained on 501 of 501 prompts",
    ]
    losses = [float(line.split()[-1]) for line in lines if ": loss " in line]
    assert losses[-1] < losses[0] / 2


def test_a_copy_trains_on_a_file_of_prompts_through_a_folder(output_of, examples, tmp_path):
    copy = shutil.copytree(examples, tmp_path / "a copy")
    texts = ["", "naïve 数学", "twice", "twice", *(f"{n} squared?" for n in range(13))]
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))

    flags = ["--prompts", "p.jsonl", "--text-key", "text", "--storage", "blobs"]
    lines = output_of(copy / "quickstart.py", *flags)

    assert lines[-5:] == [*ALL_HOLD, "trained on 17 of 17 prompts"]
    assert list((tmp_path / "blobs").iterdir()) == []


ON_EACH_STORE = """
import json, os, sys, quickstart

for url, options in json.loads(sys.argv.pop()):
    sys.argv[1:] = ["--storage", url]
    os.environ["TQASYNC_STORAGE_OPTIONS"] = json.dumps(options)
    try:
        quickstart.main()
    except SystemExit as end:
        print("exit", end.code)
"""


@pytest.mark.timeout(360)
def test_the_quickstart_trains_through_each_server(
    output_of, examples, redis_url, redis_cluster_url, s3_url, s3_options, monkeypatch
):
    """The runs share one interpreter, since its imports take longer than they do."""
    monkeypatch.setenv("PYTHONPATH", str(examples), prepend=os.pathsep)
    stores = [(redis_url, {}), (redis_cluster_url, {}), (s3_url, s3_options)]
    lines = output_of("-c", ON_EACH_STORE, json.dumps(stores))
    verdicts = [line for line in lines if not re.match(r"(step |rank )?\d", line)]
    assert verdicts == [*ALL_HOLD, "trained on 501 of 501 prompts", "exit 0"] * 3


@pytest.fixture
def training(python, examples, tmp_path):
    """A long run that has taken its first step."""
    (tmp_path / "p.jsonl").write_text('{"question": "What is 1 + 1?"}\n' * 50_000)
    process = python(examples / "quickstart.py", "--prompts", "p.jsonl")
    assert any(line.startswith("step 1/") for line in process.stdout), process.stderr.read()
    return process


def test_a_killed_child_fails_the_run_and_leaves_no_process(training):
    (server,) = [child for child in psutil.Process(training.pid).children() if child.children()]
    max(server.children(), key=lambda child: (child.create_time(), child.pid)).kill()

    output, errors = training.communicate()

    assert training.returncode == 1
    assert "stopped with exit code" in errors
    assert "trained on" not in output


def test_ctrl_c_ends_the_run_quietly_and_leaves_no_process(training):
    os.killpg(training.pid, signal.SIGINT)

    _, errors = training.communicate()

    assert training.returncode == 130
    assert "Traceback" not in errors


def test_sigterm_ends_the_run_quietly_and_leaves_no_process(training):
    training.terminate()

    _, errors = training.communicate()

    assert training.returncode == 143
    assert "Traceback" not in errors


def test_a_broken_file_is_named_before_anything_starts(load, tmp_path, monkeypatch):
    path = tmp_path / "p.jsonl"
    path.write_text('{"question": "a"}\n{"text": "b"}\n')
    monkeypatch.setattr("sys.argv", ["quickstart.py", "--prompts", str(path)])
    with pytest.raises(SystemExit, match=r"p\.jsonl:2: 'question' holds None"):
        load("quickstart.py")["main"]()


@pytest.mark.parametrize(
    ("received", "broken"),
    [
        (["a", "a", "bc", "bc"], set()),
        (["a", "a", "b", "b"], {"each prompt trained once"}),
        (["aa", "aa", "bc", "bc"], {"each prompt trained once"}),
        (["A", "A", "bc", "bc"], {"each prompt trained once"}),
        (["a", "a", "bc", "cb"], {"replicas agree"}),
        (["ab", "ab", "bc", "bc"], {"each prompt trained once", "ranks are disjoint"}),
        (["a", "a", "b c", "b c"], {"step counts are equal"}),
    ],
)
def test_the_verdict_follows_what_the_ranks_recorded(load, received, broken):
    """A letter is a row, a capital is that row with other tokens, and a space ends a step."""
    quickstart = load("quickstart.py")

    def row(text):
        return ["abc".index(text.lower()), quickstart["fingerprint"](quickstart["tokenize"](text))]

    records = {
        rank: [{"step": n, "rows": [*map(row, step)]} for n, step in enumerate(steps.split())]
        for rank, steps in zip(quickstart["RANKS"], received, strict=True)
    }
    checks = quickstart["verify"](["a", "b", "c"], records)
    assert {check for check, holds in checks.items() if not holds} == broken

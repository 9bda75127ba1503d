import asyncio
import gzip
import itertools
import os
import pickle
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pyarrow.feather
import pytest
import torch

import tqasync
from tests.client.forked import child
from tests.sources.reading import numbered, plain, write_jsonl, write_megatron
from tqasync.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command in this process, which has imported torch already. Gives its exit."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["tqasync", "feed", "--partition", "p", *arguments])
        monkeypatch.setattr("sys.excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code

    return run


@pytest.fixture
def queue(monkeypatch):
    with tqasync.sync.open(capacity="16MB") as queue:
        monkeypatch.setenv("TQASYNC_ADDRESS", queue.address)
        yield queue


def streamed(queue, field):
    with queue.stream("p", task="t", fields=[field], batch_size=64) as stream:
        return [row for batch, _ in stream for row in plain(batch[field])]


def test_files_are_fed_in_turn_and_the_partition_is_sealed(command, queue, tmp_path, capsys):
    write_jsonl(tmp_path / "b.jsonl", numbered(100))
    write_jsonl(tmp_path / "a.jsonl", numbered(50, 100))
    assert command("b.jsonl", "a*", "--task", "t", "--epochs", "2") == 0
    assert streamed(queue, "n") == list(range(150)) * 2
    output, bar = capsys.readouterr()
    assert output == "fed 300 rows to partition 'p', and sealed it\n"
    assert "300/300" in bar


def test_flags_name_the_format_and_the_fields(command, queue, tmp_path):
    write_jsonl(tmp_path / "rows.txt", [*numbered(19), {"n": 19, "more": 1}])
    assert command("rows.txt", "--format", "jsonl", "--field", "n", "--shuffle") == 0
    assert sorted(rows := streamed(queue, "n")) == list(range(20)) != rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", b'[{"text": "a"}]'),
        ("a.csv.gz", gzip.compress(b"n;text\n1;a", mtime=0)),
        ("a.tsv", b"n\ttext\n1\ta"),
        ("a.txt", b"a"),
    ],
)
def test_a_folder_of_any_text_format_is_fed(command, queue, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert command(".") == 0
    assert streamed(queue, "text") == ["a"]


def flags_in(message):
    """The first advice of a message, as arguments."""
    python = r"`\w+=|sources\.|the transform|ExecutionOptions|connect with|Traceback|SchemaError"
    assert not re.search(python, message)
    return shlex.split(re.search("`(--[^`]*)`", message)[1])


@pytest.mark.parametrize(
    ("name", "content", "more", "value"),
    [
        ("a.dat", b'{"q": "a"}', [], "a"),
        ("a.jsonl", b'[{"q": "a"}]', [], "a"),
        ("a.jsonl", b'{"q": "\xe9"}', [], "é"),
        ("a.csv", b"q;n\tm\na;1\t2", [], "a"),
        ("a.csv", b"q\tn|m\na\t1|2", [], "a"),
        ("a.csv", b"Title\nq,n\na,1", [], "a"),
        ("a.csv", b"q,q\na,1", ["q", "--column", "n", "--skip-rows", "1"], "a"),
        ("a.tsv", b'q\tn\n"a\t1', [], '"a'),
    ],
)
def test_a_refusal_advises_flags_that_work(command, queue, tmp_path, name, content, more, value):
    (tmp_path / name).write_bytes(content)
    assert command(name, *flags_in(command(name)), *more) == 0
    assert streamed(queue, "q") == [value]


def test_a_warning_advises_flags_that_work(command, queue, tmp_path, caplog):
    (tmp_path / "a.json").write_text('{"my rows": [{"n": 0}, {"n": 1}]}')
    assert command("a.json", "--partition", "whole") == 0
    assert command("a.json", *flags_in(caplog.messages[0])) == 0
    assert streamed(queue, "n") == [0, 1]


def test_flags_declare_dtypes_and_ragged_fields(command, queue, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"n": 1, "o": 2, "grid": [[1, 2]]}])
    assert (
        command("a.jsonl", "--dtype", "n=int16", "--dtype", "o=object", "--ragged", "grid=-1") == 0
    )
    batch = queue.get(queue.find("p"))
    assert (batch["n"].dtype, list(batch["o"])) == (torch.int16, [2])
    assert batch["grid"].values().shape == (1, 2)
    assert batch["grid"].offsets().tolist() == [0, 2]


@pytest.mark.parametrize("name", ["n", "batch_size", "key"])
def test_a_dtype_that_does_not_fit_is_refused_with_one_that_does(command, queue, tmp_path, name):
    write_jsonl(tmp_path / "a.jsonl", [{name: 0.5}])
    refusal = command("a.jsonl", "--dtype", f"{name}=int8", "--partition", "refused")
    assert refusal.startswith(f"tqasync: field {name!r}")
    assert refusal.endswith("another --partition")
    assert command("a.jsonl", *flags_in(refusal)) == 0
    assert streamed(queue, name) == [0.5]


def test_the_files_of_a_glob_that_the_shell_expanded_keep_their_columns(command, queue, tmp_path):
    for name in ("k=a", "k=b"):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "a.jsonl", numbered(1))
    assert command("k=a/a.jsonl", "k=b/a.jsonl") == 0
    assert streamed(queue, "k") == ["a", "b"]


def test_rays_objects_are_fed_only_with_the_flag_that_the_refusal_names(command, queue, tmp_path):
    metadata = {"ARROW:extension:name": "ray.data.arrow_pickled_object"}
    schema = pyarrow.schema([pyarrow.field("v", pyarrow.large_binary(), metadata=metadata)])
    table = pyarrow.table([[pickle.dumps({"n": 1})]], schema=schema)
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow")
    advised = flags_in(command("a.arrow", "--partition", "refused"))
    assert advised == ["--allow-pickle"]
    assert command("a.arrow", *advised) == 0
    assert streamed(queue, "v") == [{"n": 1}]


def test_an_arrow_file_is_fed(command, queue, tmp_path):
    pyarrow.feather.write_feather(pyarrow.table({"n": [1, 2]}), tmp_path / "a.feather")
    assert command("a.feather") == 0
    assert streamed(queue, "n") == [1, 2]


def test_megatrons_documents_are_cut_into_samples(command, queue, tmp_path):
    write_megatron(tmp_path / "web", [[[1, 2, 3]], [[4, 5]]])
    assert command("web", "--seq-length", "2") == 0
    assert streamed(queue, "tokens") == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["*.parquet"], "*.parquet: No file matches"),
        (["broken.jsonl"], "broken.jsonl:2: not JSON"),
        (["cache_dir"], "tqasync: cache_dir: No such file"),
        (["empty.jsonl"], "has no rows"),
        (["empty.jsonl", "--seq-length", "2"], "--seq-length is for megatron files"),
        (["empty.jsonl", "--dtype", "n"], "--dtype takes FIELD=DTYPE"),
        (["empty.jsonl", "--cache-dir", "a://b"], "`--cache-dir` or TQASYNC_CACHE_DIR must be"),
    ],
)
def test_bad_input_is_named_and_touches_no_partition(command, queue, tmp_path, arguments, message):
    (tmp_path / "broken.jsonl").write_text('{"n": 1}\n{"n"')
    (tmp_path / "empty.jsonl").touch()
    assert message in command(*arguments)
    assert not queue.status().partitions


async def test_a_feed_that_is_stopped_tells_its_consumers(tq, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(1000))
    await tq.declare("p", tasks=["t"], capacity="2KB")
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tqasync", "feed", path, "--partition=p", "--batch-size=8"),
        f"--address={tq.address}",
        stderr=subprocess.PIPE,
    )
    async with tq.stream("p", task="t", fields=["n"], batch_size=8) as stream:
        await anext(stream)
        process.send_signal(signal.SIGTERM)
        _, errors = await process.communicate()
        with pytest.raises(tqasync.ProducerFailed):
            _ = [pair async for pair in stream]
    assert process.returncode == 128 + signal.SIGTERM
    assert errors.decode().endswith("tqasync: stopped before partition 'p' was full\n")


def run_feed(pipe, arguments):
    sys.argv = ["tqasync", "feed", "--partition", "p", *arguments]
    main()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_feed_goes_on_when_it_is_run_again(command, queue, tmp_path, capsys, number):
    write_jsonl(tmp_path / "a.jsonl", numbered(500))
    write_jsonl(tmp_path / "b.jsonl", numbered(500, 1000))
    flags = ["--batch-size=8", "--epochs=2", "--task=t"]
    queue.declare("p", tasks=["t"], capacity="2KB")
    with (
        child(run_feed, ["a.jsonl", *flags]) as first,
        queue.stream("p", task="t", fields=["n"], batch_size=8, max_steps=70) as stream,
    ):
        seen = [n for batch, _ in stream for n in batch["n"].tolist()]
        assert command("a.jsonl", *flags).endswith(
            "wait for it to stop, or give another --partition"
        )
        os.kill(first.process.pid, number)
        first.process.join()

    def read_on():
        """Read until the rows run out, and return whether that was their end."""
        stream = queue.stream("p", task="t", fields=["n"], batch_size=8)
        with closing(stream), suppress(tqasync.ProducerFailed):
            seen.extend(n for batch, _ in stream for n in batch["n"].tolist())
            return True
        return False

    if number == signal.SIGTERM:
        assert not read_on()
    assert "give the same files and flags to go on" in command("b.jsonl", *flags)
    assert "shuffle=False, not True" in command("a.jsonl", "--shuffle", *flags)
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(lambda: any(read_on() for _ in itertools.count()))
        assert command("a.jsonl", *flags) == 0
    assert reading.result()
    assert seen == list(range(500)) * 2
    output, bar = capsys.readouterr()
    assert re.fullmatch(r"fed the last \d+ of 1,000 rows to partition 'p', and sealed it\n", output)
    assert "1000/1000" in bar
    assert "sealed and cannot be fed: run `tqasync delete`" in command("a.jsonl", *flags)


def test_each_of_two_producers_goes_on_with_its_own_rows(command, queue, tmp_path):
    queue.declare("p", producers=2)
    paths = [write_jsonl(tmp_path / f"{start}.jsonl", numbered(9, start)) for start in (0, 100)]

    async def stall_at_row_4(columns):
        if columns["n"][0] % 100 >= 4:
            await asyncio.Event().wait()
        return columns

    for count, path in enumerate(paths, 1):
        with queue.feed("p", tqasync.sources.jsonl(path), batch_size=2, transform=stall_at_row_4):
            while len(queue.find("p")) < 4 * count:
                pass
    assert [command(str(path), "--batch-size=2") for path in reversed(paths)] == [0, 0]
    assert sorted(streamed(queue, "n")) == [*range(9), *range(100, 109)]


@pytest.mark.parametrize("key", ["#", "#mine"])
def test_a_feed_with_a_key_is_its_callers_own(command, queue, tmp_path, key):
    async def stall(columns):
        await asyncio.Event().wait()

    source = tqasync.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", numbered(9)))
    with queue.feed("p", source, key=key, transform=stall), queue.feed("p", source, key=key):
        pass
    assert "already has a feed" in command("a.jsonl")

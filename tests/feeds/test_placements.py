"""One suite for the three placements of workers."""

import asyncio
import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest
import torch

import tqasync
from tests.client.forked import is_running
from tests.feeds import pieces
from tests.feeds.pieces import drain, numbers, read
from tqasync import Collocated, Processes, Remote

ON_RAY = pytest.param(Remote, marks=[pytest.mark.server, pytest.mark.xdist_group("ray")])


def place(request):
    if request.param is Remote:
        request.getfixturevalue("ray")
    if request.param is Collocated:
        return lambda count, **others: Collocated(concurrency=count)
    return request.param


placement = pytest.fixture(place, params=[Collocated, Processes, ON_RAY], name="placement")
apart = pytest.fixture(place, params=[Processes, ON_RAY], name="apart")


async def test_every_placement_refuses_a_state_of_another_dataset(tq, placement):
    def feed(start):
        dataset = torch.utils.data.Subset(numbers(9), range(start, start + 8))
        return tq.feed("p", dataset, workers=placement(1))

    async with feed(0), read(tq) as stream:
        await anext(stream)
        state = stream.state_dict()
    await tq.delete("p")
    async with feed(1):
        with pytest.raises(tqasync.ConfigError, match="other sampled rows in column 'n'"):
            await read(tq).load_state_dict(state)


async def test_every_placement_checks_the_transform_at_an_epochs_end(tq, placement, caplog):
    state = None
    for start, warns in [(0, False), (1, True)]:
        transform = partial(pieces.look_up, numbers(9)[start:])
        options = tqasync.ExecutionOptions(transform=transform, workers=placement(1))
        config = tqasync.DataConfig("all", options)
        async with tqasync.DatasetManager(tq, {"d": numbers(8)}, config) as datasets:
            shard = await datasets.get_dataset_shard("d", 0, batch_size=8)
            if state:
                shard.load_state_dict(state)
            assert [pieces.real(*item) async for item in shard] == [[*range(start, start + 8)]]
            state = shard.state_dict()
        assert ("before the state was saved" in caplog.text) == warns


async def test_every_placement_follows_a_reweight(tq, placement):
    blend = tqasync.Blend([numbers(4), numbers(24)], [1, 0], size=24)
    options = {"tasks": ["t"], "batch_size": 4, "ahead": 8, "workers": placement(2)}
    async with tq.feed("p", blend, **options) as feed:
        await feed.reweight([0, 1])
        assert await drain(read(tq)) == [0, 1, 2, 3] * 2 + list(range(16))


async def test_every_placement_gives_the_same_rows_in_the_same_order(tq, placement):
    arguments = {"batch_size": 5, "shuffle": True, "seed": 3, "epochs": 2, "tasks": ["t"]}
    async with tq.feed("plain", numbers(203), **arguments):
        order = await drain(read(tq, "plain"))
    assert sorted(order[:203]) == sorted(order[203:]) == list(range(203))

    workers = placement(2, devices=["cpu", "meta"])
    async with tq.feed("p", numbers(203), transform=pieces.Stamp, workers=workers, **arguments):
        batches = [batch async for batch, _ in read(tq, fields=["n", "who"])]
    assert [n for batch in batches for n in batch["n"].tolist()] == [
        n for n in order if n % 2 == 0 and not 40 <= n < 60 for _ in range(2)
    ]
    who = {tuple(stamp.values()) for batch in batches for stamp in batch["who"]}
    expected = [(0, "cpu")] if isinstance(workers, Collocated) else [(0, "cpu"), (1, "meta")]
    assert sorted(stamp[:2] for stamp in who) == expected  # each built its transform once


@pytest.mark.parametrize("kind", ["iterable", "dataset", "transform"])
async def test_types_and_keys_may_change_from_batch_to_batch_in_any_worker(tq, placement, kind):
    rows, workers = pieces.CHANGING, placement(2)
    source = {"iterable": iter(rows), "dataset": pieces.Dataset(rows)}.get(kind, numbers(len(rows)))
    transform = partial(pieces.look_up, rows) if kind == "transform" else None
    arguments = {"batch_size": 2, "workers": workers, "dtypes": {"n": torch.int16}}
    batch = await pieces.fed(tq, source, transform=transform, **arguments)
    assert pieces.rows_of(batch) == pieces.CHANGING_AS_FED
    dtypes = [batch[name].dtype for name in ("n", "reward", "ids")]
    assert dtypes == [torch.int16, torch.float32, torch.int64]


async def test_a_raising_transform_reaches_every_consumer_with_its_traceback(tq, placement):
    feed = tq.feed(
        "p", numbers(100), tasks=["t", "u"], batch_size=8, transform=pieces.raise_at_10,
        workers=placement(1),
    )  # fmt: skip
    async with feed:
        streams = [tq.stream("p", task=task, fields=["n"], batch_size=4) for task in "tu"]
        errors = await asyncio.gather(*map(drain, streams), feed.wait(), return_exceptions=True)
    for error in errors:
        assert isinstance(error, tqasync.ProducerFailed)
        assert "batch 1 of partition 'p'" in str(error)
        assert "ZeroDivisionError: row 10 is bad" in str(error)
        assert "in raise_at_10" in str(error)


async def test_leaving_early_leaves_nothing_running(tq, placement, left_running):
    rows = ({"n": n, "ballast": torch.zeros(100_000)} for n in range(10**9))
    workers = placement(1, buffer_size="2MB")
    feed = tq.feed("p", rows, tasks=["t"], batch_size=2, transform=pieces.with_pid, workers=workers)
    async with feed, read(tq, fields=["n", "pid"], batch_size=2) as stream:
        batch, _ = await anext(stream)
    assert left_running() == []
    if (pid := int(batch["pid"][0])) != os.getpid() and is_running(pid):
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).wait(60)  # Ray reports a death as it happens
    with pytest.raises(tqasync.ProducerFailed, match=r"owner, process .*, left it before batch"):
        await drain(read(tq))
    await tq.delete("p")
    assert (await tq.status()).bytes == 0


async def test_leaving_while_a_finished_feed_stops_its_worker_waits_for_that(tq, monkeypatch):
    closing = multiprocessing.get_context("fork").Event()

    def hang(worker):
        closing.set()
        signal.pause()

    monkeypatch.setattr("tqasync._feeds.worker.WorkerMain.aclose", hang)
    async with tq.feed("p", numbers(1), transform=pieces.with_pid, workers=Processes(1)):
        (pid,) = await drain(read(tq, fields=["pid"]), "pid")
        assert await asyncio.to_thread(closing.wait, 60)
        async with tq.feed("other", numbers(1)) as other:  # the first now hears that it has ended
            await other.wait()
    assert not psutil.pid_exists(pid)


async def test_a_killed_worker_is_replaced_and_its_work_redone(tq, apart, tmp_path, caplog):
    transform = partial(pieces.die_once_at_10, tmp_path / "died")
    rows, workers = numbers(60, width=100_000), apart(1, concurrency=2)
    async with tq.feed("p", rows, batch_size=3, transform=transform, workers=workers):
        assert await drain(read(tq)) == list(range(60))
    assert "restart 1 of 3" in caplog.text


async def test_a_worker_that_loses_its_session_is_replaced(apart, tmp_path, caplog):
    async with tqasync.open(tmp_path / "blobs", grace=0) as tq:
        transform = partial(pieces.disconnect_once, tmp_path / "cut", urlsplit(tq.address).port)
        options = {"tasks": ["t"], "batch_size": 2, "transform": transform, "workers": apart(1)}
        async with tq.feed("p", numbers(8), **options):
            assert await drain(read(tq)) == list(range(8))
    assert "worker 0 was disconnected" in caplog.text


async def test_a_worker_that_is_killed_too_often_fails_every_consumer(tq, apart):
    restarts = 0 if apart is Remote else 2
    feed = tq.feed(
        "p", numbers(100), batch_size=8, transform=pieces.die_at_10, workers=apart(1),
        max_restarts=restarts,
    )  # fmt: skip
    async with feed:
        cause = "a Ray actor, died" if apart is Remote else "killed by signal 9"
        with pytest.raises(tqasync.ProducerFailed, match=f"(?s){cause}.*max_restarts={restarts}"):
            await drain(read(tq))


async def test_a_call_that_passes_its_timeout_fails(tq, placement):
    workers = placement(2 if placement is not Remote else 1)
    release = threading.Event() if isinstance(workers, Collocated) else None
    transform = partial(pieces.hang_at_10, release)
    async with tq.feed("p", numbers(11), transform=transform, workers=workers, timeout=0.2):
        with pytest.raises(tqasync.ProducerFailed, match=r"batch 0 .* within timeout=0\.2 s"):
            await drain(read(tq))
        if release:
            release.set()


@pytest.mark.parametrize("width", [10, 200_000], ids=["small", "reserving"])
async def test_workers_killed_at_any_moment_neither_lose_nor_repeat_a_row(tq, width):
    workers, seen = Processes(2, buffer_size=width * 8), []
    feed = tq.feed(
        "p", numbers(120, width), tasks=["t"], batch_size=2, transform=pieces.with_pid,
        workers=workers, max_restarts=10,
    )  # fmt: skip
    async with feed:
        async for batch, meta in read(tq, fields=["n", "pid"], batch_size=2):
            seen += batch["n"].tolist()
            if meta.step % 12 == 5 and (pid := int(batch["pid"][0])) in pieces.running():
                os.kill(pid, signal.SIGKILL)
    assert seen == list(range(120))


async def test_forked_workers_draw_different_random_numbers(tq):
    def draw(columns):
        return {"n": torch.randint(2**60, (1,))}

    async with tq.feed("p", numbers(20), batch_size=1, transform=draw, workers=Processes(2)):
        assert len(set(await drain(read(tq)))) == 20


class Where:
    def __init__(self, worker_id, device):
        import ray

        self.node = ray.get_runtime_context().get_node_id()

    def __call__(self, columns):
        return columns | {"node": [self.node] * len(columns["n"])}


async def test_remote_workers_run_near_the_ranks_and_on_no_unknown_node(tq, ray):
    (second,) = [node["NodeID"] for node in ray.nodes() if "second" in node["Resources"]]
    config = tqasync.DataConfig(execution_options=tqasync.ExecutionOptions(Remote(1), Where, 4))
    manager = tqasync.DatasetManager(tq, {"d": numbers(9)}, config, worker_node_ids=[second])
    async with manager:
        batches = [batch async for batch, _ in await manager.get_dataset_shard("d", 0)]
    assert {node for batch in batches for node in batch["node"]} == {second}
    assert [n for batch in batches for n in batch["n"].tolist()] == list(range(9))
    with pytest.raises(tqasync.ConfigError, match="'elsewhere', which is no live node"):
        await tq.feed("p", [], workers=Remote(1, nodes=["elsewhere"])).__aenter__()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Collocated(0), "concurrency must be"),
        (lambda: Processes(0), "num_workers must be"),
        (lambda: Processes(1, buffer_size="lots"), "'lots' is not a size"),
        (lambda: Processes(1, devices=["gpu"]), "names no torch devices"),
        (lambda: Processes(1, devices=[]), "devices is empty"),
        (lambda: Processes(1, start_method="thread"), "start_method must be"),
        (lambda: Remote(1, nodes="abc"), "nodes must be a list"),
    ],
)
def test_a_bad_placement_is_refused_by_name(build, message):
    with pytest.raises(tqasync.ConfigError, match=message):
        build()

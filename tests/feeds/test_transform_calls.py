"""How many calls of a transform run at once, and how their processes start."""

import asyncio
import itertools
import threading
import time

import pytest
import torch

import tqasync
from tests.feeds.pieces import drain, fed, numbers, read
from tqasync import Collocated, Processes


class OverlapCounter:
    """Reports how many calls were under way. Each waits briefly for another to begin."""

    def __init__(self, worker_id=None, device=None, patience=0.02):
        self.active, self.joined, self.patience = [], threading.Event(), patience

    def count(self, columns):
        self.active.append(None)
        if len(self.active) > 1:
            self.joined.set()
        overlapped = self.joined.wait(self.patience)
        self.active.pop()
        return {"n": [overlapped] * len(columns["n"])}

    __call__ = count


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("transform", [OverlapCounter, OverlapCounter().count])
async def test_calls_of_a_sync_transform_do_not_overlap(tq, transform, timeout):
    arguments = {"transform": transform, "workers": Processes(2), "timeout": timeout}
    batch = await fed(tq, numbers(10), batch_size=1, **arguments)
    assert batch["n"].tolist() == [False] * 10


async def test_datasets_that_share_a_function_do_not_overlap_its_calls(tq):
    counter = OverlapCounter()
    options = {
        name: tqasync.ExecutionOptions(transform=counter.count, batch_size=1) for name in "ab"
    }
    config = tqasync.DataConfig(execution_options=options)
    async with tqasync.DatasetManager(tq, dict.fromkeys("ab", numbers(8)), config) as manager:
        shards = [await manager.get_dataset_shard(name, 0) for name in "ab"]
        assert await asyncio.gather(*map(drain, shards)) == [[False] * 8] * 2


@pytest.fixture
def released(monkeypatch):
    """An event that is set after the test. Until then, a closing feed waits for no call."""
    monkeypatch.setattr("tqasync._async.threads.GRACE", 0)
    yield (event := threading.Event())
    event.set()
    for thread in threading.enumerate():
        if thread.name == "tqasync-feed-0":
            thread.join()


@pytest.mark.parametrize("timeout", [None, 0.05], ids=["closed", "timed out"])
async def test_an_abandoned_call_does_not_block_later_feeds(timeout, caplog, released):
    calls, stuck = itertools.count(), threading.Event()

    def stick_once(columns):
        if not next(calls):
            stuck.set()
            released.wait()
        return columns

    async with tqasync.open(warn_after=0.1) as tq:
        first = tq.feed("first", numbers(1), transform=stick_once, timeout=timeout)
        async with first:
            if timeout:
                with pytest.raises(tqasync.ProducerFailed, match="timed out"):
                    await first.wait()
            else:
                await asyncio.to_thread(stuck.wait)
                await first.aclose()
            was_stuck = stuck.is_set()  # on a busy machine, the batch may time out before its call
            next(calls)
            assert (await fed(tq, numbers(3), transform=stick_once))["n"].tolist() == [0, 1, 2]
    assert "another feed's calls now overlap it" in caplog.text or not was_stuck


async def test_a_slow_call_of_a_closed_feed_is_waited_for(released, tq):
    counter = OverlapCounter(patience=0.3)
    began = threading.Event()

    def count(columns):
        began.set()
        return counter.count(columns)

    async with tq.feed("first", numbers(1), transform=count):
        await asyncio.to_thread(began.wait)
    assert (await fed(tq, numbers(1), transform=count))["n"].tolist() == [False]


@pytest.mark.parametrize("workers", [Collocated(2), Processes(1, concurrency=2)])
async def test_calls_overlap_when_concurrency_is_given(tq, workers):
    transform = OverlapCounter(patience=60)
    batch = await fed(tq, numbers(4), batch_size=1, transform=transform, workers=workers)
    assert batch["n"].tolist() == [True] * 4


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("wrapped", [False, True], ids=["async", "lambda"])
async def test_four_calls_of_an_async_transform_run_at_once(tq, wrapped, timeout):
    barrier = asyncio.Barrier(4)

    async def meet(columns):
        await barrier.wait()
        return columns

    transform = (lambda columns: meet(columns)) if wrapped else meet
    arguments = {"transform": transform, "workers": Processes(1), "timeout": timeout}
    assert (await fed(tq, numbers(4), batch_size=1, **arguments))["n"].tolist() == [0, 1, 2, 3]


async def test_a_batchs_timeout_leaves_out_its_wait_for_earlier_calls():
    def take_40_seconds(columns):
        """Moves the clock of the worker's process, once its loop has had time to queue calls."""
        threading.Event().wait(0.02)
        clock = time.monotonic
        time.monotonic = lambda: clock() + 40
        return columns

    arguments = {"transform": take_40_seconds, "workers": Processes(1), "timeout": 60}
    async with tqasync.open(connect_timeout=3600, warn_after=3600) as tq:
        batch = await fed(tq, numbers(4), batch_size=1, **arguments)
    assert batch["n"].tolist() == [0, 1, 2, 3]


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs that this process has used, as its forks see them. A spawned child sees none."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda index: torch.cuda.init())


def use_any_gpu(columns):
    if torch.cuda.device_count():
        torch.cuda.init()
    return columns


async def test_a_closure_works_on_a_host_with_gpus(tq, gpus):
    lock = threading.Lock()  # which no pickler takes

    def double(columns):
        with lock:
            return {"n": [2 * n for n in columns["n"]]}

    batch = await fed(tq, numbers(6), batch_size=1, transform=double, workers=Processes(2))
    assert batch["n"].tolist() == [0, 2, 4, 6, 8, 10]


async def test_a_function_that_needs_cuda_is_spawned_at_no_cost_in_restarts(tq, gpus, caplog):
    arguments = {"transform": use_any_gpu, "workers": Processes(1), "max_restarts": 0}
    assert (await fed(tq, numbers(9), batch_size=1, **arguments))["n"].tolist() == list(range(9))
    assert "takes over" not in caplog.text


@pytest.mark.parametrize(
    ("workers", "transform", "message"),
    [
        (Processes(1, start_method="fork"), use_any_gpu, '`Processes` start_method="spawn"'),
        (Processes(1, start_method="fork"), OverlapCounter, '`Processes` start_method="spawn"'),
        (Processes(1, devices="cpu"), use_any_gpu, '`Processes` start_method="spawn"'),
        (Processes(1), lambda rows: use_any_gpu(rows), "uses a GPU gets its transform .* pickle"),
        (Processes(1, devices=1), lambda rows: rows, "uses a GPU gets its transform .* pickle"),
        (Processes(1, start_method="spawn"), lambda rows: rows, "is not forked gets its transform"),
    ],
)
async def test_a_worker_that_cannot_start_as_it_must_says_why(
    tq, gpus, workers, transform, message
):
    with pytest.raises(tqasync.ProducerFailed, match=message):
        await fed(tq, numbers(4), transform=transform, workers=workers)


async def test_each_worker_seeds_its_gpus_differently(tq, monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    arguments = {"transform": lambda _: {"n": list(seeds)}, "workers": Processes(2)}
    async with tq.feed("p", numbers(8), batch_size=1, **arguments):
        seen = await drain(read(tq))
    assert (len(seen), len(set(seen))) == (8, 2)


async def test_a_class_that_takes_no_worker_id_and_device_is_told_so(tq):
    class Tokenizer:
        def __call__(self, columns):
            return columns

    with pytest.raises(tqasync.ProducerFailed, match=r"Tokenizer\(worker_id, device\).*instance"):
        await fed(tq, numbers(1), transform=Tokenizer)

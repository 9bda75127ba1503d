"""`tqasync.sync`: the same queue from any thread, inside a running loop, and around a fork."""

import inspect
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import tqasync
from tqasync import sync
from tqasync.backends.memory._storage import MemoryStorage

FORK = multiprocessing.get_context("fork")
HOW = {"task": "t", "fields": ["x"], "batch_size": 2}


@pytest.fixture
def tq():
    with sync.open(capacity="16MB", grace=0.05) as queue:
        yield queue


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("tqasync")}


@pytest.mark.parametrize("twins", [(tqasync.Queue, sync.Queue), (tqasync.Stream, sync.Stream)])
def test_the_twin_has_every_method_with_the_same_signature(twins):
    def signatures(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {
            name.replace("aclose", "close"): list(inspect.signature(method).parameters.values())
            for name, method in methods
            if not name.startswith("_")
        }

    assert signatures(twins[0]) == signatures(twins[1])


def run_a_stage(tq):
    tq.declare("p", tasks=["t"])
    tq.put("p", {"x": [1, 2, 3]})
    tq.seal("p")
    for batch, meta in tq.stream("p", **HOW):
        tq.put("out", {"x": batch["x"] * 10}, consumes=meta)
    assert tq.get(tq.find("out"))["x"].tolist() == [10, 20, 30]
    assert tq.status().partitions["p"].rows == 0


def test_a_stage_runs_without_await(tq):
    run_a_stage(tq)


async def test_a_blocking_queue_works_inside_a_running_loop():
    with sync.open(capacity="1MB") as tq:
        run_a_stage(tq)


async def test_a_blocking_call_may_block_the_loop_that_opened_the_controller():
    async with tqasync.open(capacity="1MB") as owner:
        with sync.connect(owner.address) as tq:
            run_a_stage(tq)


def test_many_threads_share_one_queue_that_makes_them_wait(tq):
    tq.declare("p", tasks=["t"], producers=4, capacity=80)

    def produce(start):
        for n in range(start, start + 25):
            tq.put("p", {"x": [n]})
        tq.seal("p", producer=str(start))

    def consume():
        return [n for batch, _ in tq.stream("p", **HOW) for n in batch["x"].tolist()]

    with ThreadPoolExecutor(6) as pool:
        consumers = [pool.submit(consume) for _ in range(2)]
        list(pool.map(produce, range(0, 100, 25)))
        assert sorted(n for consumer in consumers for n in consumer.result()) == [*range(100)]


def test_errors_arrive_as_themselves(tq):
    with pytest.raises(tqasync.NotFound, match="no row with key 'k'"):
        tq.find("p", keys=["k"])
    with pytest.raises(tqasync.Timeout, match="task 't' needs 2 rows"):
        next(tq.stream("p", timeout=0, **HOW))


@pytest.mark.parametrize(("sampler", "step"), [("fifo", "1 row:"), ("group", "1 group,")])
def test_a_wait_for_a_step_of_one_says_so_in_the_singular(tq, sampler, step):
    stream = tq.stream("p", task="t", fields=["x"], batch_size=1, sampler=sampler, timeout=0)
    with pytest.raises(tqasync.Timeout, match=f"task 't' needs {step}"):
        next(stream)


def test_closing_wakes_a_thread_that_waits(tq):
    with ThreadPoolExecutor(1) as pool, tq.stream("p", **HOW) as stream:
        waiting = pool.submit(next, stream)
        tq.status()
        tq.close()
        with pytest.raises(tqasync.Disconnected, match="closed"):
            waiting.result()
    with pytest.raises(tqasync.Disconnected, match="closed"):
        tq.status()


def test_a_queue_that_is_dropped_or_never_opens_leaves_no_thread():
    before = own_threads()
    address = sync.open(capacity="1MB").address
    with pytest.raises(tqasync.Disconnected, match="no controller answers"):
        sync.connect(address)
    with pytest.raises(tqasync.ConfigError, match="unknown storage scheme"):
        sync.open("tape://drive")
    assert own_threads() <= before


def test_a_forked_child_connects_for_itself_and_leaves_its_parent_alone(tq):
    meta = tq.put("p", {"x": [1, 2]})

    def child():
        with pytest.raises(tqasync.ConfigError, match=r"pass `tq\.address` instead"):
            tq.status()
        tq.close()
        with sync.connect(tq.address) as own:
            own.update(meta, {"y": [n * 10 for n in own.get(meta)["x"].tolist()]})

    with tq.stream("p", ack="manual", **HOW) as stream:
        _, leased = next(stream)
        process = FORK.Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        tq.put("out", tq.get(meta), consumes=leased)
    assert tq.get(tq.find("out"))["y"].tolist() == [10, 20]


@contextmanager
def killed_once_it_pauses(work):
    """Run `work(pause)` in a child, and kill that. `pause` blocks until the block is left."""
    here, there = FORK.Pipe()

    def pause():
        there.send_bytes(b"paused")
        there.poll(None)
        os._exit(0)

    process = FORK.Process(target=lambda: (here.close(), work(pause)))
    process.start()
    there.close()
    with here:
        here.recv_bytes()
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        yield
    process.join()


def test_a_killed_parent_loses_its_leases_though_its_child_lives_on(tq):
    tq.put("p", {"x": [1, 2]})

    def consume(pause):
        with sync.connect(tq.address) as own, own.stream("p", **HOW) as stream:
            next(stream)
            if os.fork() == 0:
                pause()
            threading.Event().wait()

    with killed_once_it_pauses(consume):
        assert next(tq.stream("p", **HOW))[0]["x"].tolist() == [1, 2]


def test_a_producer_killed_in_a_put_leaves_no_row_and_no_blob(tq, shared_memory):
    tq.declare("p", capacity="1MB")
    data = {"x": [bytes(1_000_000)]}

    def produce(pause):
        store = MemoryStorage.put

        async def store_and_stop(self, buffers):
            await store(self, buffers)
            pause()

        MemoryStorage.put = store_and_stop
        sync.connect(tq.address, shared_memory=shared_memory).put("p", data)

    with killed_once_it_pauses(produce):
        assert len(tq.find("p")) == 0
        tq.clear(tq.put("p", data))
    while tq._thread.call(tq._async._client._storage.list()):
        tq.status()

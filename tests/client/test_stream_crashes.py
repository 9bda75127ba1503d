"""Consumers in real processes, which fork, stall and get `kill -9`."""

import asyncio
import os
import signal
from contextlib import ExitStack

import psutil
import pytest

import tqasync
from tests.client.forked import FORK, child, is_running, say_and_hang
from tests.client.streaming import READ, flat, numbered, ranks, reader, xs
from tqasync import ConfigError, LeaseLost, Rank, Timeout

GRACE = 0.1


@pytest.fixture
def tq():
    with tqasync.sync.open(capacity="64MB", grace=GRACE) as queue:
        queue.declare("p", tasks=["t"])
        yield queue


def fill(tq, count):
    tq.put("p", numbered(count))
    tq.seal("p")


def take_and_hang(pipe, address, count, options):
    """Hang in the loop body of the last of `count` batches."""
    stream = reader(tqasync.sync.connect(address), 1, **options)
    say_and_hang(pipe, [xs(next(stream)) for _ in range(count)])


def read_all(pipe, address, options):
    with tqasync.sync.connect(address) as tq:
        pipe.send([(item[1].step, *xs(item)) for item in reader(tq, 1, **options)])


@pytest.mark.parametrize("rank", [None, Rank(0, 1), Rank(0, None)])
def test_prefetched_is_not_consumed(tq, rank):
    fill(tq, 4)
    with child(take_and_hang, tq.address, 2, {"prefetch": 3, "rank": rank}) as victim:
        assert victim.hear() == [[0], [1]]
        status = tq.status().partitions["p"].tasks["t"]
        assert (status.done, status.leased) == (1, 3)
    assert sorted(flat(map(xs, reader(tq, 1, rank=rank)))) == [1, 2, 3]
    assert tq.status().bytes == 0


@pytest.mark.parametrize("within_grace", [True, False])
def test_both_ranks_resume_at_step_7_when_one_dies_before_acking_it(within_grace):
    with tqasync.sync.open(grace=600 if within_grace else GRACE) as tq, ExitStack() as job:
        fill(tq, 20)
        for rank, count in [(0, 9), (1, 8)]:
            trainer = child(take_and_hang, tq.address, count, {"rank": Rank(rank, 2)})
            assert len(job.enter_context(trainer).hear()) == count
        job.close()
        if not within_grace:
            outlast_grace(tq)
        for rank in range(2):
            restarted = job.enter_context(child(read_all, tq.address, {"rank": Rank(rank, 2)}))
            assert restarted.hear() == [(step, 2 * step + rank) for step in (7, 8, 9)]
        assert tq.status().partitions["p"].tasks["t"].done == 20


def outlast_grace(tq):
    with pytest.raises(Timeout):
        next(tq.stream("nothing", batch_size=1, timeout=3 * GRACE, **READ))


def test_a_rank_that_waits_hears_that_another_was_killed(tq):
    tq.put("p", numbered(2))
    survivor = reader(tq, 1, rank=Rank(0, 2))
    next(survivor)
    with child(take_and_hang, tq.address, 1, {"rank": Rank(1, 2)}) as victim:
        victim.hear()
    with pytest.raises(LeaseLost, match=r"dp_rank 1 of task 't' .* died"):
        next(survivor)
    assert [xs(next(stream)) for stream in ranks(tq, 2, 1)] == [[0], [1]]


def break_and_hang(pipe, address):
    tq = tqasync.sync.connect(address)
    for _ in reader(tq, 1, rank=Rank(1, 2)):
        break
    say_and_hang(pipe, tq.status())


def test_a_rank_that_left_its_loop_in_mid_step_is_lost_once_its_process_dies(tq):
    tq.put("p", numbered(4))
    survivor = reader(tq, 1, rank=Rank(0, 2))
    next(survivor)
    with child(break_and_hang, tq.address) as victim:
        victim.hear()
        assert xs(next(survivor)) == [2]
    with pytest.raises(LeaseLost, match="dp_rank 1"):
        next(survivor)


def train_until_a_crash(pipe, address, rank, last_step):
    dataset = tqasync.StreamingDataset(address, "p", batch_size=1, rank=Rank(rank, 2), **READ)
    try:
        for _, meta in tqasync.StreamingDataLoader(dataset):
            _ = 1 / (last_step - meta.step)
    except ZeroDivisionError:
        pipe.send("crashed")


def test_ranks_whose_loaders_crash_at_different_steps_resume_at_the_same_one(tq):
    fill(tq, 6)
    for rank, last_step in [(0, 2), (1, 1)]:
        with child(train_until_a_crash, tq.address, rank, last_step) as trainer:
            trainer.hear()
    assert [list(map(xs, stream)) for stream in ranks(tq, 2, 1)] == [[[2], [4]], [[3], [5]]]


def test_a_row_that_kills_its_consumers_is_dropped_after_max_deliveries(tq):
    fill(tq, 1)
    for _ in range(2):
        with child(take_and_hang, tq.address, 1, {"max_deliveries": 2}) as victim:
            assert victim.hear() == [[0]]
    assert list(reader(tq, 1, max_deliveries=2)) == []
    assert tq.status().partitions["p"].tasks["t"].dropped == {"failed": 1}


def lease_and_fork(pipe, address):
    tq = tqasync.sync.connect(address)
    stream = reader(tq, 1)
    next(stream)
    if os.fork() == 0:
        with pytest.raises(ConfigError, match="connect again"):
            next(stream)
        with tqasync.sync.connect(address) as own:
            pipe.send((os.getpid(), own.get(own.find("p"))["x"].tolist()))
            signal.pause()
    signal.pause()


def test_a_killed_parent_frees_its_leases_though_a_forked_child_lives_on(tq):
    fill(tq, 2)
    with child(lease_and_fork, tq.address) as parent:
        orphan, read = parent.hear()
    try:
        assert read == [0, 1]
        assert sorted(map(xs, reader(tq, 1))) == [[0], [1]]
        assert is_running(orphan)
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_a_forked_child_that_drops_its_copy_of_a_stream_leaves_the_parents_alone(tq):
    fill(tq, 2)
    streams = [reader(tq, 1)]
    assert xs(next(streams[0])) == [0]
    with child(lambda pipe: pipe.send((streams.clear(), tq.close()))) as forked:
        forked.hear()
    assert list(map(xs, streams[0])) == [[1]]


def block_the_loop(pipe, address):
    async def train():
        seen = []
        async for item in tqasync.stream(address, "p", batch_size=1, prefetch=0, **READ):
            if not seen:
                pipe.send("training")
                pipe.recv()
            seen += xs(item)
        return seen

    pipe.send(asyncio.run(train()))


def test_a_consumer_whose_event_loop_is_blocked_for_longer_than_the_grace_loses_nothing(tq):
    fill(tq, 3)
    with child(block_the_loop, tq.address) as trainer:
        trainer.hear()
        outlast_grace(tq)
        assert tq.status().partitions["p"].tasks["t"].leased == 1
        trainer.pipe.send("go on")
        assert trainer.hear() == [0, 1, 2]


def test_steps_that_a_stopped_competitor_has_prefetched_go_to_another(tq):
    fill(tq, 3)
    with child(take_and_hang, tq.address, 1, {}) as stopped:
        stopped.hear()
        os.kill(stopped.process.pid, signal.SIGSTOP)
        assert sorted(map(xs, reader(tq, 1, max_steps=2))) == [[1], [2]]


def own_everything(pipe):
    tq = tqasync.sync.open()
    fill(tq, 8)
    dataset = tqasync.StreamingDataset(tq.address, "p", batch_size=1, **READ)
    loader = tqasync.StreamingDataLoader(dataset, num_workers=2, multiprocessing_context=FORK)
    for item in loader:
        say_and_hang(pipe, xs(item))


def test_after_everything_is_killed_nothing_is_left_and_it_starts_again():
    def maps(pid):
        return {mapping.path for mapping in psutil.Process(pid).memory_maps()}

    inherited = set(filter(os.path.exists, maps(os.getpid())))
    for _ in range(2):
        with child(own_everything) as owner:
            assert owner.hear() == [0]
            mapped = maps(owner.process.pid) - inherited
            owner.process.kill()
            # The workers have inherited the pipe, so it closes when the last of them is gone.
            with pytest.raises(EOFError):
                owner.hear()
        shared = [path for path in mapped if path.startswith(("/dev/shm/", "/memfd:"))]
        assert shared
        assert not any(map(os.path.exists, shared))


def serve(pipe):
    tq = tqasync.sync.open()
    say_and_hang(pipe, tq.address)


def test_a_wait_fails_by_name_when_the_controller_is_killed():
    with child(serve) as owner, tqasync.sync.connect(owner.hear(), reconnect_timeout=0.1) as tq:
        tq.put("p", numbered(1))
        stream = reader(tq, 1)
        next(stream)
        owner.kill()
        with pytest.raises(tqasync.Disconnected, match="lost the controller"):
            next(stream)

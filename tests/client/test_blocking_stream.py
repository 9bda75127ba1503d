"""Streams without `await`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tqasync
from tests.client.streaming import flat, numbered, reader, xs


@pytest.fixture
def tq():
    with tqasync.sync.open(capacity="64MB") as queue:
        queue.put("p", numbered(6))
        queue.seal("p")
        yield queue


def test_leaving_a_with_block_acks_unless_an_exception_is_raised(tq):
    def train(divisor):
        with reader(tq) as stream:
            return xs(next(stream))[0] // divisor

    assert train(1) == 0
    with pytest.raises(ZeroDivisionError):
        train(0)
    assert list(map(xs, reader(tq))) == [[2, 3], [4, 5]]


def test_after_a_bare_break_the_rows_are_back_before_the_next_request(tq):
    for _ in range(20):
        for item in reader(tq):
            assert xs(item) == [0, 1]
            break
        assert tq.status().partitions["p"].tasks["t"].ready == 6


def test_manual_acks_may_follow_the_loop_and_close_gives_back_the_rest(tq):
    stream = reader(tq, ack="manual")
    first, second, _ = (meta for _, meta in stream)
    stream.ack(first)
    stream.release(second[0])
    stream.close()
    assert sorted(flat(map(xs, reader(tq)))) == [2, 3, 4, 5]


def test_threads_compete_on_one_queue(tq):
    with ThreadPoolExecutor(3) as threads:
        shares = threads.map(lambda _: flat(map(xs, reader(tq, 1))), range(3))
        assert sorted(flat(shares)) == list(range(6))


async def test_a_blocking_stream_works_inside_a_running_loop(tq):
    assert list(map(xs, reader(tq, 6))) == [[0, 1, 2, 3, 4, 5]]


def test_closing_the_queue_is_not_taken_for_the_end_by_a_thread_that_waits(tq):
    with ThreadPoolExecutor(1) as thread:
        with tqasync.sync.connect(tq.address) as other:
            other.put("open", numbered(1))
            stream = other.stream("open", task="t", fields=["x"], batch_size=1)
            next(stream)
            reading = thread.submit(list, stream)
            other.status()
        with pytest.raises(tqasync.Disconnected, match="closed"):
            reading.result()

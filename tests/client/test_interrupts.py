"""Ctrl-C at each point of a blocking call where Python could raise it."""

import gc
import itertools
import signal
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

import tqasync
from tests.client.streaming import READ, flat, numbered, reader, xs
from tqasync import ConfigError, LeaseLost, StreamingDataLoader, StreamingDataset

# An interrupt may come between the making of a coroutine and its start.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

ROWS = 1000


@pytest.fixture
def tq():
    with tqasync.sync.open(capacity="64MB") as queue:
        queue.put("p", numbered(ROWS))
        queue.seal("p")
        yield queue


@contextmanager
def ctrl_c_at(point):
    """Raise and swallow `KeyboardInterrupt` at one of the points where Python handles a signal.

    Those are a function's start and a builtin's return. The list that this yields has an entry
    once it was raised.
    """
    raised, points = [], itertools.count()

    def count(frame, event, _):
        is_ours = frame.f_code.co_filename == __file__ or "contextlib" in frame.f_code.co_filename
        if event in ("call", "c_return") and not is_ours and next(points) == point:
            raised.append(point)
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        gc.disable()  # Python swallows an exception in a finalizer
        sys.setprofile(count)
        try:
            yield raised
        finally:
            sys.setprofile(None)
            gc.enable()


def next_into(seen, batches, point):
    """Append the next batch's rows, unless Ctrl-C comes first. Returns whether it came."""
    item = None
    with ctrl_c_at(point) as raised:
        for item in batches:  # noqa: B007
            break
    seen += xs(item) if item else []
    return bool(raised)


def loader(tq, workers=0, transform=None, **options):
    dataset = StreamingDataset(tq.address, "p", **READ | {"batch_size": 1} | options)
    return StreamingDataLoader(
        dataset, num_workers=workers, transform=transform, multiprocessing_context="fork"
    )


def done(tq, task="t"):
    return tq.status().partitions["p"].tasks[task].done


READERS = {
    "stream": lambda tq: reader(tq, 1),
    "micro-batches": lambda tq: reader(tq, 2, micro_batch_size=1),
    "loader": loader,
    "loader with a worker": lambda tq: loader(tq, 1),
}


@pytest.mark.parametrize("kind", READERS)
def test_a_loop_that_goes_on_after_ctrl_c_misses_no_batch(tq, kind):
    seen, step_size = [], 2 if kind == "micro-batches" else 1
    with READERS[kind](tq) as source:
        batches = iter(source)
        for point in itertools.count():
            was_raised = next_into(seen, batches, point)
            assert source.state_dict()["step"] == len(seen) // step_size
            seen += xs(next(batches))
            if not was_raised:
                break
    assert point > 10
    assert seen == list(range(len(seen)))
    assert done(tq) == len(seen) - len(seen) % step_size


def test_leaving_in_order_after_ctrl_c_acks_only_what_the_loop_got(tq):
    seen = []
    for point in itertools.count():
        with reader(tq, 1) as stream:
            seen += xs(next(stream))
            was_raised = next_into(seen, stream, point)
        assert done(tq) == len(seen)
        if not was_raised:
            break
    assert seen == list(range(len(seen)))


def test_ctrl_c_never_has_a_batch_transformed_twice_or_counted_unseen(tq):
    def add_in_place(batch):
        batch["x"].add_(ROWS)
        return batch

    seen, batches, outcomes = [], loader(tq, transform=add_in_place), set()
    iterator = iter(batches)
    for point in itertools.count():
        try:
            seen += xs(next(iterator))
            outcomes.add("went on")
        except LeaseLost:
            outcomes.add("given back")
            iterator = iter(batches)
            seen += xs(next(iterator))
        was_raised = next_into(seen, iterator, point)
        assert batches.state_dict()["step"] == len(seen)
        if not was_raised:
            break
    batches.close()
    assert seen == list(range(ROWS, ROWS + len(seen)))
    assert outcomes == {"went on", "given back"}


def test_a_state_does_not_count_the_batch_whose_transform_raised(tq):
    batches = loader(tq, transform=lambda batch: 1 // (2 - batch["x"].item()))
    with pytest.raises(ZeroDivisionError):
        list(batches)
    assert batches.state_dict()["step"] == 2


def test_a_state_is_refused_after_ctrl_c_as_iter_rows_splits_a_batch(tq, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tqasync._feeds.shard.to_rows", interrupt)
    with tqasync.sync.DatasetManager(tq, {"d": [{"x": 1}] * 8}) as manager:
        shard = manager.get_dataset_shard("d", 0, batch_size=2)
        with pytest.raises(KeyboardInterrupt):
            list(shard.iter_rows())
        with pytest.raises(ConfigError, match="iter_rows is within"):
            shard.state_dict()


def test_a_put_is_whole_or_absent_after_ctrl_c_and_the_queue_goes_on(tq):
    for point in itertools.count():
        data = numbered(2)
        with ctrl_c_at(point) as raised:
            tq.put("other", data)
        tq.put("other", numbered(2))
        if not raised:
            break
    rows = tq.get(tq.find("other"))["x"].tolist()
    assert rows == flat([[0, 1]] * (len(rows) // 2))
    assert point + 1 < len(rows) // 2 < 2 * (point + 1)


def test_a_real_signal_ends_a_wait_and_leaves_the_stream_usable(tq):
    waiting, main = threading.Event(), threading.get_ident()
    stopped = threading.Event()

    def interrupt_once(*_):
        if waiting.is_set() and not stopped.is_set():
            stopped.set()
            raise KeyboardInterrupt

    def press():
        while not stopped.wait(0.01):
            signal.pthread_kill(main, signal.SIGINT)

    handler, presser = signal.signal(signal.SIGINT, interrupt_once), threading.Thread(target=press)
    try:
        with tq.stream("empty", batch_size=1, **READ) as stream:
            presser.start()
            with suppress(KeyboardInterrupt):
                waiting.set()
                next(stream)
            tq.put("empty", numbered(1))
            assert xs(next(stream)) == [0]
    finally:
        stopped.set()
        presser.join()
        signal.signal(signal.SIGINT, handler)

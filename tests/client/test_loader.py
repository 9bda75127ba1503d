"""`StreamingDataset` and `StreamingDataLoader`: what they yield, and when they ack."""

import pickle
import threading

import pytest
import torch

import tqasync
from tests.client.streaming import READ, flat, numbered, xs
from tqasync import ConfigError, LeaseLost, Rank, StreamingDataLoader, StreamingDataset

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture
def tq():
    with tqasync.sync.open(capacity="64MB") as queue:
        queue.put("p", numbered(7))
        queue.seal("p")
        yield queue


def dataset(tq, batch_size=2, **options):
    return StreamingDataset(tq.address, "p", batch_size=batch_size, **READ | options)


def loader(tq, workers=0, **options):
    return StreamingDataLoader(
        dataset(tq, **options), num_workers=workers, multiprocessing_context="fork"
    )


def done(tq):
    return tq.status().partitions["p"].tasks["t"].done


def test_a_dataset_can_be_pickled_and_iterated_by_itself(tq):
    copy = pickle.loads(pickle.dumps(dataset(tq, 4)))
    assert list(map(xs, copy)) == [[0, 1, 2, 3], [4, 5, 6]]
    assert done(tq) == 7


def test_an_epoch_that_is_iterated_again_warns_once_that_it_is_empty(tq, caplog):
    with loader(tq, batch_size=7) as batches:
        assert [len(list(batches)) for _ in range(3)] == [1, 0, 0]
        batches.set_epoch(1)
        assert len(list(batches)) == 1
    [warning] = caplog.messages
    assert warning.endswith("this iteration is empty: call set_epoch(1) to read the rows again")


def test_each_row_comes_once_and_in_the_same_order_whatever_the_workers(tq):
    def both_ranks(workers):
        options = {"task": f"with {workers}", "sampler": "shuffle", "micro_batch_size": 1}
        loaders = [loader(tq, workers, rank=Rank(rank, 2), **options) for rank in range(2)]
        return [
            [(xs(item), item[1].step, item[1].padding) for item in batches] for batches in loaders
        ]

    orders = [both_ranks(workers) for workers in (0, 2, 8)]
    assert orders == [orders[0]] * 3
    assert sorted(x for [x], *_, [repeat] in flat(orders[0]) if not repeat) == list(range(7))


@with_and_without_workers
def test_a_batch_is_acked_when_the_next_is_asked_for(tq, workers):
    assert [done(tq) for _ in loader(tq, workers)] == [0, 2, 4, 6]
    assert done(tq) == 7


@with_and_without_workers
def test_leaving_with_loader_acks_the_last_step(tq, workers):
    with loader(tq, workers) as batches:
        for _ in batches:
            break
    assert flat(map(xs, batches)) == [2, 3, 4, 5, 6]


@with_and_without_workers
def test_after_a_bare_break_the_next_loop_gets_that_step_again(tq, workers):
    batches = loader(tq, workers)
    for _, meta in batches:
        if meta.step == 1:
            break
    assert tq.status().partitions["p"].tasks["t"].leased == 0
    assert flat(map(xs, batches)) == [2, 3, 4, 5, 6]


def test_an_exception_in_with_loader_acks_nothing_and_stops_the_other_ranks(tq):
    def train():
        with loader(tq, rank=Rank(1, 2)) as batches:
            for _ in batches:
                raise ZeroDivisionError

    other = iter(loader(tq, rank=Rank(0, 2)))
    next(other)
    with pytest.raises(ZeroDivisionError):
        train()
    with pytest.raises(LeaseLost, match="dp_rank 1"):
        list(other)
    assert [xs(next(iter(loader(tq, rank=Rank(dp_rank, 2))))) for dp_rank in range(2)] == [
        [0, 1],
        [2, 3],
    ]


@with_and_without_workers
def test_manual_acks_may_follow_the_loop(tq, workers):
    batches = loader(tq, workers, ack="manual")
    metas = [meta for _, meta in batches]
    assert done(tq) == 0
    batches.ack(metas[0])
    batches.release(metas[1])
    tq.ack(metas[2])
    batches.close()
    assert sorted(flat(map(xs, loader(tq)))) == [2, 3, 6]


def test_acking_after_a_bare_break_says_that_the_rows_went_back(tq):
    batches = loader(tq, ack="manual")
    _, meta = next(iter(batches))
    with pytest.raises(LeaseLost, match="gave its rows back"):
        batches.ack(meta)


def test_ack_lag_suits_a_wrapper_that_reads_one_batch_ahead(tq):
    def read_ahead(batches):
        batches = iter(batches)
        current = next(batches)
        for following in batches:
            yield current
            current = following
        yield current

    with loader(tq, ack_lag=1) as batches:
        seen = [(xs(item)[0], done(tq)) for item in read_ahead(batches)]
    assert seen == [(0, 0), (2, 2), (4, 4), (6, 6)]
    assert done(tq) == 7


def test_set_epoch_starts_another_pass_in_another_order(tq):
    batches, orders = loader(tq, sampler="shuffle"), []
    for epoch in (0, 1, 1):
        batches.set_epoch(epoch)
        orders.append(flat(map(xs, batches)))
    assert orders[0] != orders[1]
    assert list(map(sorted, orders)) == [list(range(7)), list(range(7)), []]


@with_and_without_workers
def test_ragged_object_and_padded_fields_arrive_whole(tq, workers):
    rows = {
        "ids": [[1, 2], [3]],
        "mask": [[1, 0], [1]],
        "padded": [[4], [5, 6]],
        "text": ["a", None],
    }
    tq.put("mixed", rows)
    tq.seal("mixed")
    source = StreamingDataset(
        tq.address, "mixed", task="t", fields=list(rows), batch_size=2, pad={"padded": -1}
    )
    [(batch, _)] = StreamingDataLoader(source, num_workers=workers, multiprocessing_context="fork")
    assert [row.tolist() for row in (batch["ids"] * batch["mask"]).unbind()] == [[1, 0], [3]]
    assert batch["padded"].tolist() == [[4, -1], [5, 6]]
    assert list(batch["text"]) == ["a", None]


@with_and_without_workers
def test_a_finished_loop_leaves_no_thread_behind(tq, workers):
    before = set(threading.enumerate())
    assert len(list(loader(tq, workers))) == 4
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("tqasync"):
            thread.join()


def test_a_plain_dataloader_without_workers_will_do(tq):
    plain = torch.utils.data.DataLoader(dataset(tq), batch_size=None, collate_fn=lambda item: item)
    assert flat(map(xs, plain)) == list(range(7))


def test_a_plain_dataloader_with_workers_is_refused(tq):
    plain = torch.utils.data.DataLoader(
        dataset(tq), batch_size=None, num_workers=1, multiprocessing_context="fork"
    )
    batches = iter(plain)
    with pytest.raises(ConfigError, match=r"use tqasync\.StreamingDataLoader"):
        next(batches)
    batches._shutdown_workers()  # left to the collector, this takes torch five seconds
    assert tq.status().partitions["p"].tasks == {}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"num_workers": -1}, "num_workers"),
        ({"prefetch_factor": 0}, "prefetch_factor"),
        ({"multiprocessing_context": "thread"}, "multiprocessing_context"),
        ({"transform": str}, "not to both"),
        ({"device": "abacus"}, "not a device"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(tq, options, named):
    with pytest.raises(ConfigError, match=named):
        StreamingDataLoader(dataset(tq, transform=str), **options)

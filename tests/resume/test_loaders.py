"""Loaders and blocking streams resume from a saved state, across epochs."""

from contextlib import ExitStack

import pytest
import torch.distributed.checkpoint as dcp

import tqasync
from tests.client.streaming import READ, flat, numbered, xs
from tqasync import ConfigError, Rank, StreamingDataLoader, StreamingDataset

EPOCHS = 3


@pytest.fixture
def queue():
    """Makes queues that keep ten rows."""
    with ExitStack() as stack:

        def make():
            tq = stack.enter_context(tqasync.sync.open())
            tq.put("p", numbered(10))
            tq.seal("p")
            return tq

        yield make


def loader(tq, rank=0, dp_size=1, **arguments):
    options = {"batch_size": 4 // dp_size, "rank": Rank(rank, dp_size), "sampler": "shuffle"}
    return StreamingDataLoader(StreamingDataset(tq.address, "p", **READ, **options), **arguments)


def train(loader, first=0):
    """Each batch, and the state at every point where a loop could save, with its epoch."""
    batches, saves = [], []
    with loader:
        for epoch in range(first, EPOCHS):
            loader.set_epoch(epoch)
            saves.append((len(batches), epoch, loader.state_dict()))
            for item in loader:
                batches.append(xs(item))
                saves.append((len(batches), epoch, loader.state_dict()))
            saves.append((len(batches), epoch + 1, loader.state_dict()))
    return batches, saves


@pytest.mark.parametrize("fresh", [False, True], ids=["same queue", "fresh queue"])
def test_a_save_at_any_point_of_an_epoch_has_the_same_continuation(queue, fresh):
    tq = queue()
    all_steps, saves = train(loader(tq))
    assert sorted(flat(all_steps)) == sorted([*range(10)] * EPOCHS)
    for done, epoch, state in saves[3:10]:
        again = loader(queue() if fresh else tq)
        again.load_state_dict(state)
        assert again.state_dict() == state
        assert train(again, epoch)[0] == all_steps[done:]


def test_a_load_sets_the_epoch_and_earlier_epochs_are_empty(queue):
    all_steps, saves = train(loader(queue()))
    done, _, state = saves[6]
    first, second = loader(queue()), loader(queue())
    first.load_state_dict(state)
    assert list(map(xs, first)) == all_steps[done:6]
    second.load_state_dict(state)
    assert train(second, 0)[0] == all_steps[done:]


@pytest.mark.parametrize("save", [6, 8], ids=["within an epoch", "at its last batch"])
def test_a_look_after_a_load_leaves_earlier_epochs_empty(queue, save):
    all_steps, saves = train(loader(queue()))
    done, _, state = saves[save]
    again = loader(queue())
    again.load_state_dict(state)
    next(iter(again), None)
    assert train(again, 0)[0] == all_steps[done:]


def test_a_loader_resumes_with_other_ranks_and_workers(queue):
    tq = queue()
    all_steps, saves = train(loader(tq))
    loaders = [loader(tq, rank, 2, num_workers=rank) for rank in range(2)]
    shares = []
    for rank_loader in loaders:
        rank_loader.load_state_dict(saves[1][2])
        shares.append(list(map(xs, rank_loader)))
    assert [flat(step) for step in zip(*shares, strict=True)] == all_steps[1:3]


def test_a_loader_remembers_its_position_after_a_break(queue):
    stopped = loader(queue())
    for _, meta in stopped:
        if meta.step == 1:
            break
    stopped.load_state_dict(stopped.state_dict())
    assert [meta.step for _, meta in stopped] == [2]


def test_a_differing_load_raises_at_once(queue):
    tq = queue()
    saves = train(loader(tq))[1]
    with loader(tq, 0, 2) as first, loader(tq, 1, 2) as second:
        first.load_state_dict(saves[1][2])
        with pytest.raises(ConfigError, match="load the same one on every rank"):
            second.load_state_dict(saves[2][2])


def test_a_blocking_stream_loads_a_loaders_state(queue):
    tq = queue()
    all_steps, saves = train(loader(tq))
    with tq.stream("p", **READ, batch_size=4, rank=Rank(0, 1), sampler="shuffle") as stream:
        stream.load_state_dict(saves[1][2])
        assert xs(next(stream)) == all_steps[1]
        assert stream.state_dict() == saves[2][2]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_keeps_a_loader(queue, tmp_path):
    all_steps, _ = train(loader(queue()))
    with loader(queue()) as first:
        first.set_epoch(1)
        next(iter(first))
        dcp.save({"loader": first}, checkpoint_id=tmp_path)
    second = loader(queue())
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert list(map(xs, second)) == all_steps[4:6]

"""A dataset refuses Accelerate's loaders wherever they would discard some of its rows."""

from itertools import islice
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader, IterableDataset

import tqasync
from tqasync import ConfigError, Rank, StreamingDataLoader, StreamingDataset


class Adapter(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        for batch, _ in self.batches:
            yield batch["n"].item()


@pytest.fixture(scope="module")
def queue():
    with tqasync.sync.open() as tq:
        tq.put("p", {"n": list(range(4))})
        tq.seal("p")
        yield tq


@pytest.fixture
def dataset(queue, request):
    def make(rank):
        return StreamingDataset(
            queue.address, "p", task=request.node.name, fields=["n"], batch_size=1, rank=rank
        )

    return make


@pytest.fixture
def loaders():
    from accelerate import data_loader

    return data_loader


@pytest.mark.parametrize("wrap", [Adapter, lambda each: Adapter(StreamingDataLoader(each))])
def test_a_second_sharding_is_refused_and_takes_no_row(dataset, loaders, wrap):
    rank = Rank(0, 2)
    with pytest.raises(ConfigError, match=r"shard <StreamingDataset .* a second time"):
        list(loaders.IterableDatasetShard(wrap(dataset(rank)), num_processes=2))
    assert next(iter(Adapter(dataset(rank)))) == 0


@pytest.mark.parametrize(("rank", "warnings"), [(Rank(0, 1), 0), (None, 1), (Rank(0, None), 1)])
def test_a_dataset_that_may_have_all_rows_is_sharded(dataset, loaders, caplog, rank, warnings):
    rows = Adapter(dataset(rank))
    assert list(loaders.IterableDatasetShard(rows, num_processes=2)) == [0, 2]
    assert caplog.text.count("lost if the processes share that task") == warnings


@pytest.fixture
def dispatch(loaders):
    """Lists the batches that rank 0 of two would read, and send to both ranks."""
    loaders.PartialState(cpu=True)

    def dispatch(rows):
        loader = loaders.DataLoaderDispatcher(Adapter(rows), slice_fn=lambda batch, *_, **__: batch)
        loader.state = SimpleNamespace(num_processes=2, process_index=0, device="cpu")
        return [batch.tolist() for batch in loader]

    return dispatch


def test_dispatching_a_split_dataset_is_refused_on_several_processes(dataset, loaders, dispatch):
    with pytest.raises(ConfigError, match=r"read <StreamingDataset .* on rank 0 only"):
        dispatch(dataset(Rank(0, 2)))
    alone = loaders.DataLoaderDispatcher(Adapter(islice(dataset(Rank(0, 2)), 1)))
    assert [batch.item() for batch in alone] == [0]


@pytest.mark.parametrize("rank", [None, Rank(0, 1), Rank(0, None)])
def test_rank_0_dispatches_all_rows_of_a_dataset_that_is_not_split(dataset, dispatch, rank):
    assert dispatch(dataset(rank)) == [[0, 1], [2, 3]]


def test_a_users_collator_may_wrap_one_of_transformers(dataset, loaders):
    class Unpacking:
        data_collator = SimpleNamespace(__module__="transformers.data.data_collator")

        def __call__(self, pairs):
            return pairs[0][0]["n"]

    loaders.PartialState(cpu=True)
    loader = loaders.DataLoaderShard(dataset(None), collate_fn=Unpacking())
    assert [batch.item() for batch in loader] == [0, 1, 2, 3]


def test_skipping_is_refused_where_the_stream_has_moved_on_by_itself(dataset, loaders):
    def resumed(rows):
        return loaders.skip_first_batches(DataLoader(Adapter(rows)), 1)

    loaders.PartialState(cpu=True)
    rows = dataset(Rank(0, 1))
    with StreamingDataLoader(rows) as loader:
        next(iter(loader))
    with pytest.raises(ConfigError, match="already continues at step 1"):
        list(resumed(rows))
    assert list(Adapter(rows)) == [1, 2, 3]
    rows.set_epoch(1)
    assert [batch.item() for batch in resumed(rows)] == [1, 2, 3]


def test_skipping_fewer_batches_than_have_passed_is_allowed_with_a_warning(
    dataset, loaders, caplog
):
    loaders.PartialState(cpu=True)
    rows = dataset(Rank(0, 1))
    with StreamingDataLoader(rows) as loader:
        assert len(list(islice(loader, 2))) == 2
    skipping = loaders.skip_first_batches(DataLoader(Adapter(rows)), 1)
    assert [batch.item() for batch in skipping] == [3]
    assert "continues at step 2 by itself" in caplog.text


def test_a_loader_is_refused_as_the_dataset_of_a_torch_loader(dataset):
    with pytest.raises(ConfigError, match="is no dataset for a torch DataLoader"):
        list(DataLoader(StreamingDataLoader(dataset(None)), sampler=[0]))


def test_a_dataset_shows_its_arguments_with_their_defaults(dataset):
    rows = dataset(Rank(1, 2))
    rows.set_epoch(3)
    expected = {"partition": "p", "rank": Rank(1, 2), "epoch": 3, "tail": "keep"}
    assert {name: rows.arguments[name] for name in expected} == expected
    with pytest.raises(TypeError):
        rows.arguments["tail"] = "drop"

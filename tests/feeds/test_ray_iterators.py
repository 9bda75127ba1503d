"""A shard's `iter_batches`, `iter_torch_batches` and `iter_rows`, which need no Ray."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import tqasync
from tests.feeds.pieces import numbers
from tqasync import ConfigError, DataConfig, ExecutionOptions

ROWS = [
    {"n": n, "pair": [n, 1], "ids": [7] * n, "grid": np.full((2, 2), n), "text": f"t{n}"}
    for n in range(1, 4)
]


@contextmanager
def open_shards(source, ranks=1, options=None, **arguments):
    with (
        tqasync.sync.open() as tq,
        tqasync.sync.DatasetManager(
            tq, {"d": source}, DataConfig("all", options), ranks
        ) as manager,
    ):
        yield [manager.get_dataset_shard("d", rank, **arguments) for rank in range(ranks)]


def values(batches):
    return [batch["n"].tolist() for batch in batches]


@pytest.mark.parametrize("method", ["iter_batches", "iter_torch_batches"])
def test_ranks_get_equally_many_batches_with_no_padding_but_in_an_empty_one(method):
    def batches(**arguments):
        return [values(getattr(shard, method)(**arguments)) for shard in shards]

    with open_shards(numbers(7), 2, tail="pad", micro_batch_size=8) as shards:
        assert batches(batch_size=2) == [[[0, 1], [4, 5]], [[2, 3], [6]]]
        assert batches(batch_size=3) == [[[0, 1, 2], [6]], [[3, 4, 5], [6]]]
        assert batches(batch_size=3, drop_last=True) == [[[0, 1, 2]], [[3, 4, 5]]]
    with open_shards(numbers(300)) as shards:
        assert [len(batch) for batch in batches()[0]] == [256, 44]
        assert [len(batch) for batch in batches(batch_size=None)[0]] == [64] * 4 + [44]


def test_rows_are_plain_values_and_never_repeated():
    with open_shards(ROWS, 4) as shards:
        rows = [row for shard in shards for row in shard.iter_rows()]
    assert [type(value) for value in rows[0].values()].count(list) == 2
    np.testing.assert_equal(rows, ROWS)


def test_each_iteration_of_the_same_iterable_is_a_pass():
    with open_shards(numbers(12), options=ExecutionOptions(shuffle=True)) as (shard,):
        batches = shard.iter_torch_batches()
        first, second = values(batches), values(batches)
        next(iter(shard.iter_batches(batch_size=1)))
        shard.set_epoch(0)
        assert values(batches) == first != second


def test_batches_come_in_each_of_rays_formats():
    with open_shards(ROWS) as (shard,):
        (arrays,) = shard.iter_batches()
        (frame,) = shard.iter_batches(batch_format="pandas")
        (table,) = shard.iter_batches(batch_format="pyarrow")
    assert {name: (array.dtype.name, array.shape) for name, array in arrays.items()} == {
        "n": ("int64", (3,)),
        "pair": ("int64", (3, 2)),
        "ids": ("object", (3,)),
        "grid": ("int64", (3, 2, 2)),
        "text": ("object", (3,)),
    }
    for name in ROWS[0]:
        for column in (arrays[name], frame[name], table[name].to_pylist()):
            assert [np.array(each).tolist() for each in column] == [
                np.array(row[name]).tolist() for row in ROWS
            ]


def test_nested_fields_and_floats_that_numpy_lacks_keep_their_values():
    def transform(columns):
        return {"half": torch.tensor([1.5, 2]).bfloat16(), "inner": {"n": torch.tensor([3, 4])}}

    with open_shards(numbers(2), options=ExecutionOptions(transform=transform)) as (shard,):
        (arrays,), (tensors,) = shard.iter_batches(), shard.iter_torch_batches()
        assert list(shard.iter_rows())[1] == {"half": 2, "inner": {"n": 4}}
    assert (arrays["half"].tolist(), list(arrays["inner"])) == ([1.5, 2], [{"n": 3}, {"n": 4}])
    assert (tensors["half"].dtype, tensors["inner"]["n"].tolist()) == (torch.bfloat16, [3, 4])


def test_torch_batches_are_dense_and_take_dtypes_and_a_device():
    with open_shards(ROWS, pad={"ids": 0}) as (shard,):
        (batch,) = shard.iter_torch_batches(dtypes={"n": torch.float16})
        (moved,) = shard.iter_torch_batches(dtypes=torch.int8, device="meta")
    assert type(batch) is dict
    assert (batch["n"].dtype, batch["pair"].dtype) == (torch.float16, torch.int64)
    assert batch["pair"].tolist() == [[1, 1], [2, 1], [3, 1]]
    assert (batch["ids"].tolist()[0], batch["text"]) == ([7, 0, 0], ["t1", "t2", "t3"])
    assert (moved["pair"].device.type, moved["pair"].dtype) == ("meta", torch.int8)


def test_rows_of_different_lengths_need_a_collate_fn():
    def collate(batch):
        return {"ids": torch.as_tensor(np.concatenate(batch["ids"]))}

    with open_shards(ROWS) as (shard,):
        with pytest.raises(tqasync.SchemaError, match=r"'ids' differ in length.*collate_fn"):
            list(shard.iter_torch_batches())
        (batch,) = shard.iter_torch_batches(collate_fn=collate, device="meta")
    assert (batch["ids"].shape, batch["ids"].device.type) == ((6,), "meta")


def test_a_local_shuffle_mixes_windows_by_its_seed():
    def order(seed):
        arguments = {"batch_size": 2, "local_shuffle_buffer_size": 6, "local_shuffle_seed": seed}
        for shard in shards:
            shard.set_epoch(0)
        ranks = [values(shard.iter_batches(**arguments)) for shard in shards]
        return [n for step in zip(*ranks, strict=True) for share in step for n in share]

    with open_shards(numbers(24), 2) as shards:
        first = order(1)
        assert order(1) == first != order(2)
    assert sorted(first[:12]) + sorted(first[12:]) == list(range(24)) != first


@pytest.mark.parametrize("shuffle", [None, 6])
def test_a_state_that_was_saved_between_batches_resumes_them(shuffle):
    def run(shard, batch_size=3):
        for epoch in range(2):
            shard.set_epoch(epoch)
            for batch in shard.iter_batches(
                batch_size=batch_size, local_shuffle_buffer_size=shuffle
            ):
                yield batch["n"].tolist(), shard.state_dict()

    with open_shards(numbers(12)) as (shard,):
        steps = list(run(shard))
    state = steps[5][1]
    with open_shards(numbers(12)) as (shard,):
        shard.load_state_dict(state)
        assert shard.state_dict() == state
        with pytest.raises(ConfigError, match="batch_size x dp_size 3, not 2"):
            list(run(shard, batch_size=2))
        assert list(run(shard)) == steps[6:]


def test_bad_arguments_are_refused_by_name():
    with open_shards(ROWS, fields=["n", "text"]) as (shard,):
        for call, message in [
            (lambda: shard.iter_batches(batch_format="torch"), "batch_format must be"),
            (lambda: shard.iter_batches(batch_size=0), "batch_size must be"),
            (lambda: shard.iter_batches(prefetch_batches=-1), "prefetch_batches must be"),
            (lambda: shard.iter_torch_batches(dtypes="float32"), "dtypes must be"),
            (lambda: shard.iter_torch_batches(dtypes=torch.int8, collate_fn=dict), "collate_fn"),
            (lambda: list(shard.iter_torch_batches(dtypes={"m": torch.int8})), "names 'm'"),
            (lambda: list(shard.iter_torch_batches(dtypes={"text": torch.int8})), "holds objects"),
        ]:
            with pytest.raises(tqasync.Error, match=message):
                call()


def test_iterables_of_batches_have_a_length_and_rows_save_no_part_of_a_batch():
    with tqasync.sync.open() as tq, tqasync.sync.DatasetManager(tq, {"d": numbers(7)}) as manager:
        shard = manager.get_dataset_shard("d", 0, batch_size=2)
        assert len(shard.iter_torch_batches(batch_size=3)) == 3
        assert len(shard.iter_batches(batch_size=3, drop_last=True)) == 2
        with pytest.raises(TypeError, match="rows may differ in number"):
            len(shard.iter_rows())
        rows = iter(shard.iter_rows())
        next(rows)
        with pytest.raises(tqasync.ConfigError, match="iter_rows is within one"):
            shard.state_dict()
        next(rows)
        shard.load_state_dict(shard.state_dict())
        assert list(shard.iter_rows()) == numbers(7)[2:]

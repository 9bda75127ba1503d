"""Checkpoints and pickles that this layer wrote under 7db0600 load, and work.

Each checkpoint has the rows 10 to 17, of which rank 0 had fetched its batch 0.
"""

from contextlib import closing

import pytest
import torch
from tensordict import TensorDict

from tests.durable.scenario import RELEASE, unpickle
from tqasync.integrations import transfer_queue as tq


def load(start, sampler):
    config = start(sampler)
    tq.load_checkpoint(RELEASE / "transfer_queue" / type(sampler).__name__)
    return config


def fetch(dp_rank, batch_index):
    client = tq.get_client()
    config = {"partition_id": "p", "task_name": "t", "dp_rank": dp_rank, "batch_index": batch_index}
    meta = client.get_meta(["x"], 2, "p", task_name="t", sampling_config=config)
    return client.get_data(meta)["x"].tolist()


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (tq.SequentialSampler(), [[12, 13], [14, 15], [16, 17]]),
        (tq.RankAwareSampler(), [[12, 13], [10, 11], [14, 15]]),
        (tq.GRPOGroupNSampler(2), [[12, 13], [10, 11], [14, 15]]),
        (tq.SeqlenBalancedSampler(2, dp_size=2), [[10, 11], [12, 13], [16, 17]]),
    ],
    ids=["sequential", "rank aware", "groups", "balanced"],
)
def test_a_checkpoint_keeps_rows_indexes_marks_and_the_samplers_batches(start, sampler, expected):
    load(start, sampler)
    assert [fetch(1, 0), fetch(0, 0), fetch(0, 1)] == expected
    assert tq.kv_list("keyed") == {"keyed": {"key": {"step": 4}}}
    assert list(tq.kv_batch_get(["key"], "keyed")["text"]) == ["one"]
    row = TensorDict(x=torch.tensor([18]), batch_size=1)
    indexes = [
        tq.get_client().put(row, partition_id=name).global_indexes for name in ("keyed", "p")
    ]
    assert indexes == [[9], [11]]  # one that was reserved, and the next new one


def test_a_pickled_meta_reads_its_rows(start):
    meta = unpickle("transfer_queue/meta")
    assert (type(meta), meta.global_indexes, meta.is_ready) == (tq.BatchMeta, [2, 3], True)
    load(start, tq.SequentialSampler())
    assert tq.get_client().get_data(meta)["x"].tolist() == [12, 13]


def test_a_pickled_keyed_meta_equals_one_made_today():
    expected = tq.KVBatchMeta(["key"], [{"step": 4}], "p", ["x"], {"a": 1})
    assert unpickle("transfer_queue/keyed_meta") == expected


def test_pickled_samplers_keep_their_arguments_and_batches():
    sequential, ranked, grouped, balanced = unpickle("transfer_queue/samplers")
    assert (type(sequential), type(ranked)) == (tq.SequentialSampler, tq.RankAwareSampler)
    assert (grouped.n_samples_per_prompt, balanced.dp_size) == (2, 2)
    for sampler in (ranked, grouped, balanced):
        assert sampler.has_cached_result("p", "t", {"dp_rank": 0, "batch_index": 0})


def test_a_pickled_dataset_streams_its_ranks_micro_batches(start):
    dataset = unpickle("transfer_queue/dataset")
    assert dataset.config["controller"]["zmq_info"].row_limit == 100
    dataset.config = load(start, tq.RankAwareSampler())
    with closing(iter(dataset)) as batches:
        assert [next(batches)[0]["x"].tolist() for _ in range(2)] == [[12, 13], [14, 15]]

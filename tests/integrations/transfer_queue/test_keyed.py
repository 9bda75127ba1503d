"""What the recorded answers do not show: concurrency, limits, and the faults that are left out."""

import asyncio
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict

import tqasync
from tqasync.integrations import transfer_queue as tq


def lists(column):
    return [row.tolist() for row in column.unbind()]


async def test_concurrent_puts_share_writes_and_each_returns_its_own_row(layer, monkeypatch):
    tq.kv_put("k3", "p", {"old": 1}, {"kept": True})
    puts, put = [], tqasync.Queue.put
    monkeypatch.setattr(tqasync.Queue, "put", lambda *a, **k: puts.append(k) or put(*a, **k))
    keys = [f"k{row}" for row in range(64)]
    metas = await asyncio.gather(
        *[tq.async_kv_put(key, "p", {"x": torch.arange(n)}, {"n": n}) for n, key in enumerate(keys)]
    )
    assert max(len(call["keys"]) for call in puts) > 1
    assert [meta.fields for meta in metas[2:5]] == [["x"], ["old", "x"], ["x"]]
    assert [meta.tags for meta in metas[3:5]] == [[{"kept": True, "n": 3}], [{"n": 4}]]
    assert lists(tq.kv_batch_get(keys, "p")["x"]) == [list(range(n)) for n in range(64)]


async def test_concurrent_puts_on_one_key_take_effect_in_their_order(layer):
    await asyncio.gather(*[tq.async_kv_put("k", "p", {"x": n}, {f"t{n}": n}) for n in range(8)])
    assert list(tq.kv_batch_get("k", "p")["x"]) == [7]
    assert list(tq.kv_list()["p"]["k"].values()) == list(range(8))


async def test_a_put_that_fails_or_is_cancelled_does_not_fail_its_batch(layer):
    keys = ["a", "b", "c" * 5000, "d", "e"]
    calls = [asyncio.create_task(tq.async_kv_put(key, "p", {"x": 1})) for key in keys]
    await asyncio.sleep(0)
    calls[4].cancel()
    results = await asyncio.gather(*calls, return_exceptions=True)
    kinds = [type(result).__name__ for result in results]
    assert kinds == ["KVBatchMeta", "KVBatchMeta", "RuntimeError", "KVBatchMeta", "CancelledError"]
    assert list(tq.kv_list()["p"])[:3] == ["a", "b", "d"]


def test_any_thread_and_any_loop_may_call(layer):
    def work(number):
        asyncio.run(tq.async_kv_put(str(number), "p", {"x": torch.tensor(number)}))
        return tq.kv_batch_get(str(number), "p")["x"].item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == list(range(12))


def test_a_forked_child_connects_for_itself(layer):
    child = multiprocessing.get_context("fork").Process(target=tq.kv_put, args=("k", "p", {"x": 1}))
    child.start()
    child.join()
    assert tq.get_client().get_meta(["x"], 1, "p", task_name="t").global_indexes == [0]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(12.0).view(2, 6)[:, ::2].bfloat16(),
        torch.ones(2, 3).to(torch.float8_e4m3fn),
        torch.ones(2, 2, dtype=torch.complex64).conj(),
        torch.ones(2, 0, 3),
        torch.ones(2, 2, requires_grad=True),
        torch.arange(4).view(2, 2, 1, 1, 1, 1, 1),
        torch.arange(200_000).view(2, -1),
    ],
    ids=["strided", "float8", "conjugate", "empty", "grad", "many axes", "large"],
)
def test_odd_tensors_come_back_equal(layer, tensor):
    meta = tq.kv_batch_put(["a", "b"], "p", TensorDict({"x": tensor}, [2]))
    column = tq.kv_batch_get_by_meta(meta)["x"]
    assert (column.layout, column.dtype) == (torch.jagged, tensor.dtype)
    assert [row.shape for row in column.unbind()] == [tensor.shape[1:]] * 2
    assert lists(column) == tensor.tolist()


def test_fields_of_equal_lengths_can_be_combined(layer):
    for key, length in ("a", 1), ("b", 3):
        tq.kv_put(key, "p", {"logp": torch.full([length], 2.0), "mask": torch.arange(length)})
    batch = tq.kv_batch_get(["a", "b"], "p")
    assert lists(batch["logp"] * batch["mask"]) == [[0], [0, 2, 4]]


def test_objects_that_need_pickle_are_kept_in_fields_and_tags(layer):
    class Local:
        answer = 42

    odd = {"object": Local(), "big": 2**70, "bytes": b"\0removed", "\0wrapped": "\ud800"}
    tq.kv_put("k", "p", odd, odd)
    batch = tq.kv_batch_get("k", "p")
    for stored in tq.kv_list()["p"]["k"], {field: batch[field][0] for field in odd}:
        assert stored.pop("object").answer == 42
        assert stored == {"big": 2**70, "bytes": b"\0removed", "\0wrapped": "\ud800"}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_read_that_casts_rows_or_leaves_keys_out_logs_a_warning(layer, caplog):
    tq.kv_put("a", "p", {"x": torch.tensor([1])})
    tq.kv_put("b", "p", {"x": torch.tensor([0.5])})
    assert len(tq.kv_batch_get(["a", "absent", "b"], "p")) == 2
    assert "has no key 'absent'" in caplog.text
    assert "field 'x' differ in dtype" in caplog.text


def test_a_refused_put_writes_nothing(layer):
    rows = TensorDict({"x": torch.ones(2)}, [2])
    for arguments in (["a", "a"], "p", rows), (["a", "b"], "p", rows, [{}]):
        with pytest.raises(ValueError, match="keys"):
            tq.kv_batch_put(*arguments)
    assert tq.kv_list() == {}


def test_a_parser_runs_in_the_caller_on_a_copy(layer):
    def parse(fields):
        fields["x"] *= 2
        fields["url"] = [torch.arange(int(url)) for url in fields["url"]]
        calls.append(1)
        return fields

    calls, x = [], torch.ones(2)
    tq.kv_put("k", "p", {"x": x, "url": "3"}, data_parser=parse)
    batch = tq.kv_batch_get("k", "p")
    assert (lists(batch["x"]), lists(batch["url"])) == ([[2, 2]], [[0, 1, 2]])
    assert (calls, x.tolist()) == ([1], [1, 1])


def test_total_storage_size_counts_rows_with_data_in_all_partitions(start):
    start(row_limit=2)
    tq.kv_batch_put(["t1", "t2", "t3"], "p", tags=[{}] * 3)
    tq.kv_put("a", "p", {"x": 1})
    tq.kv_put("b", "q", {"x": 1})
    tq.kv_put("a", "p", {"y": 2})
    for put in (
        lambda: tq.kv_put("t1", "p", {"x": 1}),
        lambda: tq.get_client().put(TensorDict({"x": torch.ones(1)}, [1]), partition_id="q"),
    ):
        with pytest.raises(RuntimeError, match="2 rows are stored, this put adds 1"):
            put()
    assert tq.get_client().check_production_status(["x"], "q")
    tq.kv_clear("b", "q")
    assert tq.kv_put("t1", "p", {"x": 1}).fields == ["x"]


def test_the_functions_are_pickled_by_name_as_ray_tasks_need():
    for function in tq.kv_put, tq.async_kv_list, tq.init:
        assert pickle.loads(pickle.dumps(function)) is function

import asyncio
import json

import pytest
import torch
from omegaconf import OmegaConf
from tensordict import TensorDict

import tqasync
from tqasync._net.address import Address
from tqasync.integrations import transfer_queue as tq


@pytest.fixture
def client(layer):
    return layer.get_client()


def rows(*values, field="x"):
    return TensorDict({field: torch.tensor(values)}, [len(values)])


def fetch(client, size, **config):
    return client.get_meta(["x"], size, "p", task_name="t", sampling_config=config)


def test_keyed_and_other_rows_are_numbered_in_the_order_of_their_puts(client):
    client.put(rows(0), partition_id="p")
    tq.kv_batch_put(["b", "a"], "p", rows(1, 2))
    client.put(rows(3), partition_id="p")
    tq.kv_batch_put(["d", "c"], "p", rows(4, 5))
    assert client.kv_retrieve_meta("c", "p").global_indexes == [5]
    meta = fetch(client, 6)
    assert client.get_data(meta)["x"].tolist() == meta.global_indexes == list(range(6))
    assert client.kv_retrieve_keys([0, 1, 2], "p") == [None, "b", "a"]


def test_an_old_meta_never_reaches_a_newer_row_of_the_same_key(client, caplog):
    tq.kv_batch_put(["a", "b"], "p", rows(1, 2))
    old = fetch(client, 2)
    tq.kv_clear("a", "p")
    tq.kv_batch_put(["a"], "p", rows(3))
    with pytest.raises(tq.StorageKeyNotFoundError, match="no rows at the indexes 0"):
        client.get_data(old)
    client.put(rows(8, 9), old)
    assert "nothing is written to them" in caplog.text
    assert tq.kv_batch_get(["a", "b"], "p")["x"].tolist() == [3, 9]
    client.clear_samples(old)
    new = fetch(client, 1)
    assert (new.global_indexes, client.get_data(new)["x"].tolist()) == ([2], [3])


def test_a_cached_batch_that_was_cleared_does_not_read_as_empty(start):
    start(tq.RankAwareSampler())
    client = tq.get_client()
    config = {"partition_id": "p", "task_name": "t", "dp_rank": 0, "batch_index": 0}
    client.put(rows(1, 2), partition_id="p")
    client.clear_samples(fetch(client, 2, **config))
    with pytest.raises(tq.StorageKeyNotFoundError, match="no rows at the indexes 0"):
        client.get_data(fetch(client, 2, **config))


def test_a_config_can_be_logged_without_its_token(start):
    config = start()
    info = config.controller.zmq_info
    address = Address.parse(info.queue)
    for text in OmegaConf.to_yaml(config), str(config), str(OmegaConf.to_container(config)):
        assert address.endpoint in text
        assert address.token not in text


def test_a_meta_may_span_partitions_or_be_made_by_hand(client):
    client.put(rows(1, 2), partition_id="p")
    client.put(rows(3), partition_id="q")
    meta = client.put(rows(10, 30, 20, field="y"), tq.BatchMeta([0, 2, 1], ["p", "q", "p"]))
    assert client.get_data(meta)["y"].tolist() == [10, 30, 20]
    assert client.get_data(client.get_meta(["y"], 1, "q", task_name="t"))["y"].tolist() == [30]


async def test_competing_readers_each_get_a_row_once(client):
    await client.async_put(rows(*range(10)), partition_id="p")
    calls = [client.async_get_meta(["x"], 2, "p", task_name="t") for _ in range(8)]
    metas = await asyncio.gather(*calls)
    assert sorted(index for meta in metas for index in meta.global_indexes) == list(range(10))


async def test_without_polling_mode_a_fetch_waits_and_holds_up_nobody(start, monkeypatch):
    start(polling=False)
    monkeypatch.setenv("TQ_CONTROLLER_GET_METADATA_TIMEOUT", "100")
    client = tq.get_client()
    waiting = asyncio.create_task(client.async_get_meta(["x"], 2, "p", task_name="t"))
    await client.async_put(rows(1), partition_id="p")
    await tq.async_kv_batch_put(["k"], "p", rows(2))
    assert (await waiting).global_indexes == [0, 1]

    monkeypatch.setenv("TQ_CONTROLLER_GET_METADATA_TIMEOUT", "0")
    monkeypatch.setenv("TQ_CONTROLLER_GET_METADATA_CHECK_INTERVAL", "0")
    with pytest.raises(RuntimeError, match=r"task 't' needs 2 rows .* and 0 are ready"):
        fetch(client, 2)


def test_reserved_indexes_keep_a_partition_unfinished_and_its_groups_together(start):
    start(tq.GRPOGroupNSampler(2), reservation=4)
    client = tq.get_client()
    for partition in "pqp":
        client.put(rows(1), partition_id=partition)
    assert fetch(client, 2).global_indexes == [0, 1]
    assert not client.check_consumption_status("t", "p")
    tq.kv_put("k", "p", {"x": 1})
    tq.kv_clear("k", "p")
    assert client.get_consumption_status("t", "p")[0].tolist() == [0, 1, 3]
    client.put(rows(7), client.get_meta(["x"], 0, "p", "force_fetch")[-1])
    assert client.check_production_status(["x"], "p")


def test_a_sampler_sees_tags_and_forgets_a_cleared_partition(start):
    start(tq.SeqlenBalancedSampler(dp_size=2))
    client, config = tq.get_client(), {"partition_id": "p", "task_name": "t", "batch_index": 0}
    for first in 0, 4:
        tq.kv_batch_put(
            [*"abcd"], "p", rows(*range(4)), [{"total_lengths": n} for n in (9, 8, 2, 1)]
        )
        shares = [fetch(client, 2, dp_rank=rank, **config).global_indexes for rank in (0, 1, 0)]
        assert [[index - first for index in share] for share in shares] == [[1, 2], [0, 3], [1, 2]]
        client.clear_partition("p")


def test_a_sampler_that_raises_fails_only_that_call(start):
    start(tq.GRPOGroupNSampler(2))
    tq.get_client().put(rows(1, 2, 3), partition_id="p")
    with pytest.raises(RuntimeError, match="ValueError: batch_size 3 is no multiple"):
        fetch(tq.get_client(), 3)
    assert fetch(tq.get_client(), 2).global_indexes == [0, 1]


def test_a_checkpoint_moves_rows_consumption_and_the_sampler_to_another_system(start, tmp_path):
    start(tq.RankAwareSampler())
    config = {"partition_id": "p", "task_name": "t", "dp_rank": 0}
    tq.get_client().put(rows(5, 6, 7, 8), partition_id="p")
    fetch(tq.get_client(), 2, batch_index=0, **config)
    tq.save_checkpoint(tmp_path / "step", metadata={"step": 3})
    assert json.loads((tmp_path / "step/metadata.json").read_text())["user_metadata"] == {"step": 3}

    start(tq.RankAwareSampler())
    tq.load_checkpoint(tmp_path / "step")
    client = tq.get_client()
    metas = [fetch(client, 2, batch_index=index, **config) for index in (1, 0)]
    assert [client.get_data(meta)["x"].tolist() for meta in metas] == [[7, 8], [5, 6]]
    assert client.put(rows(9), partition_id="p").global_indexes == [4]


def test_a_key_that_is_put_again_during_a_save_is_restored_unconsumed(layer, tmp_path, monkeypatch):
    save, client = tqasync.Queue.checkpoint, tq.get_client()

    async def replace_and_save(queue, url):
        await tq.async_kv_clear("replaced", "p")
        await tq.async_kv_put("replaced", "p", {"x": 3})
        await save(queue, url)

    tq.kv_batch_put(["replaced", "kept"], "p", rows(1, 2))
    fetch(client, 2)
    monkeypatch.setattr(tqasync.Queue, "checkpoint", replace_and_save)
    tq.save_checkpoint(tmp_path / "step")
    tq.load_checkpoint(tmp_path / "step")
    meta = fetch(client, 1)
    assert (meta.global_indexes, client.get_data(meta).get("x").tolist()) == ([2], [3])
    assert not fetch(client, 1)


def test_a_failed_or_interrupted_save_leaves_the_last_checkpoint(layer, tmp_path):
    tq.kv_put("first", "p", {"x": 1})
    tq.save_checkpoint(tmp_path / "step")
    tq.kv_put("second", "p", {"x": 2})
    with pytest.raises(TypeError, match="JSON"):
        tq.save_checkpoint(tmp_path / "step", metadata={"odd": object()})
    (tmp_path / "step").rename(tmp_path / "step.old")
    tq.load_checkpoint(tmp_path / "step")
    assert tq.kv_list() == {"p": {"first": {}}}
    assert [path.name for path in tmp_path.iterdir()] == ["step"]


def test_a_save_whose_rows_land_on_another_node_leaves_the_last_checkpoint(
    layer, tmp_path, monkeypatch
):
    tq.kv_put("k", "p", {"x": 1})
    tq.save_checkpoint(tmp_path / "step")
    save = tqasync.Queue.checkpoint
    monkeypatch.setattr(tqasync.Queue, "checkpoint", lambda queue, _: save(queue, tmp_path / "far"))
    with pytest.raises(RuntimeError, match="every node"):
        tq.save_checkpoint(tmp_path / "step")
    tq.load_checkpoint(tmp_path / "step")
    assert tq.kv_list() == {"p": {"k": {}}}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metadata.json", b'{"storage_saved": true}', "written by TransferQueue itself"),
        ("metadata.json", b"[", "is damaged"),
        ("controller_state.pkl", b"", "is damaged"),
        ("queue/*", b"nonsense", "cannot restore"),
    ],
)
def test_a_foreign_or_damaged_checkpoint_is_refused(layer, tmp_path, file, content, message):
    tq.kv_put("k", "p", {"x": 1})
    tq.save_checkpoint(tmp_path / "step")
    next((tmp_path / "step").glob(file)).write_bytes(content)
    with pytest.raises(RuntimeError, match=message):
        tq.load_checkpoint(tmp_path / "step")
    assert tq.kv_list() == {"p": {"k": {}}}

"""The client's wait for a tag's value, on which verl's woken buffer rests."""

import asyncio

import pytest
import torch

import tqasync

ENDED = ["finished", "failure"]


def has_news(layer):
    return layer.get_client().wait_for_tag("p", "status", ENDED, timeout=0.05)


async def test_a_wait_ends_when_a_tag_takes_one_of_the_values(layer):
    waiting = asyncio.create_task(layer.get_client().async_wait_for_tag("p", "status", ENDED))
    await layer.async_kv_batch_put(["a", "b"], "p", tags=[{"status": "running"}, {}])
    await layer.async_kv_put("a", "other", tag={"status": "finished"})
    assert not (await asyncio.wait([waiting], timeout=0.05))[0]
    await layer.async_kv_put("a", "p", tag={"status": "failure"})
    assert await waiting


def test_a_change_between_two_waits_ends_one_wait_and_leaves_the_rows(layer, caplog):
    layer.kv_put("a", "p", {"x": torch.ones(2)}, {"status": "running"})
    assert not has_news(layer)
    layer.kv_batch_put(["a", "b", "c"], "p", tags=[{"status": "finished"}] * 3)
    assert layer.get_client().wait_for_tag("p", "status", ENDED)
    assert not has_news(layer)
    assert layer.kv_batch_get("a", "p")["x"][0].tolist() == [1, 1]

    layer.kv_batch_put(["d", "e"], "p", tags=[{"status": "finished"}] * 2)
    layer.kv_clear("d", "p")
    layer.kv_put("e", "p", tag={"status": "pending"})
    assert not has_news(layer)
    assert list(layer.kv_list("p")["p"]) == ["a", "b", "c", "e"]
    assert caplog.messages == []


def test_waits_go_on_after_a_checkpoint_is_loaded(layer, tmp_path):
    layer.kv_put("a", "p", tag={"status": "running"})
    assert not has_news(layer)
    layer.save_checkpoint(tmp_path / "saved")
    for _ in range(2):
        layer.kv_put("a", "p", tag={"status": "finished"})
        assert layer.get_client().wait_for_tag("p", "status", ENDED)
        layer.load_checkpoint(tmp_path / "saved")
        assert not has_news(layer)


def test_a_wait_that_could_never_end_says_that_the_partition_is_sealed(layer):
    layer.kv_put("a", "p", tag={"status": "finished"})
    assert has_news(layer)
    with tqasync.sync.connect(layer.get_client()._conn.store.queue.address) as tq:
        tq.seal("p")
    with pytest.raises(RuntimeError, match="partition 'p' is sealed"):
        layer.get_client().wait_for_tag("p", "status", ENDED)


@pytest.mark.parametrize("values", ["finished", [1]])
def test_values_that_are_no_list_of_strings_are_refused(layer, values):
    with pytest.raises(TypeError, match="a list of strings"):
        layer.get_client().wait_for_tag("p", "status", values)

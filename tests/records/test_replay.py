"""A replay yields what the stream that was recorded yielded."""

import asyncio
import logging
from contextlib import AsyncExitStack

import pytest
import torch
from PIL import Image
from tensordict import TensorDict, lazy_stack

import tqasync
from tests.durable.controllers import restartable
from tests.records.recording import put_every_kind, put_numbers, recorded, replayed, snapshot
from tqasync import ConfigError, NotFound, Rank

STREAM = {"task": "t", "fields": ["x"], "batch_size": 2}


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"micro_batch_size": 2, "tail": "pad", "pad": {"ids": -1, "rope": 0}, "totals": ["n"]},
        {"balance": "ids", "max_tokens": 4, "copy": False},
        {"mini_batches": 2, "passes": 3, "micro_batch_size": 1, "tail": "pad", "totals": ["n"]},
        {"passes": 2, "pad": {"ids": -1}},
        {"sampler": "priority", "sampler_options": {"tag": "n"}, "max_steps": 3},
    ],
    ids=["whole", "padded", "packed", "mini-steps", "passes", "drawn"],
)
async def test_every_kind_of_field_comes_again_bit_for_bit(tq, tmp_path, arguments):
    fields = await put_every_kind(tq, rows=7)
    seen = await recorded(tq, tmp_path, fields=fields, batch_size=4, **arguments)
    assert len(seen) >= 2
    assert replayed(tmp_path) == seen


async def test_recording_changes_no_batch(tq, tmp_path):
    fields = await put_every_kind(tq)
    arguments = {"fields": fields, "batch_size": 4, "micro_batch_size": 2, "pad": {"ids": 9}}
    plain = await recorded(tq, None, task="plain", **arguments)
    seen = await recorded(tq, tmp_path, **arguments)
    assert [batch for batch, _ in seen] == [batch for batch, _ in plain]


async def test_large_objects_absent_values_and_widened_fields_come_again(tq, tmp_path):
    image, large = Image.new("RGB", (500, 400), "teal"), torch.arange(5000)
    await tq.put("p", {"x": [1], "ids": [[]], "media": [b"\1" * 20000], "y": [[1, 2]]})
    await tq.put("p", {"x": [0.5], "ids": [[3]], "media": [{"image": image}], "y": [[2.5]]})
    rows = [
        TensorDict(x=torch.tensor(2.0), ids=torch.arange(2), media="a", y="text", rare=large),
        TensorDict(x=torch.tensor(3.0), ids=torch.arange(1), media="b", y="more"),
    ]
    await tq.put("p", lazy_stack(rows))
    await tq.seal("p")
    seen = await recorded(tq, tmp_path, fields=["x", "ids", "media", "y", "rare"], batch_size=3)
    assert len(seen) == 2
    assert replayed(tmp_path) == seen


async def test_a_trainer_that_changes_its_batch_changes_no_record(tq, tmp_path):
    data = {"x": torch.ones(4, 9), "o": [{"a": torch.ones(200_000)}] * 4}
    await tq.put("p", data, tags=[{"n": 1}] * 4)
    await tq.seal("p")
    seen, arguments = [], STREAM | {"fields": ["x", "o"], "totals": ["n"], "copy": False}
    async for batch, meta in tq.stream("p", record=tmp_path, **arguments):
        seen.append((batch["x"].clone(), batch["o"][0]["a"].sum(), dict(meta.totals)))
        batch["x"].zero_(), batch["o"][0]["a"].zero_(), meta.tags[0].clear(), meta.totals.clear()
    for (batch, meta), (x, total, totals) in zip(tqasync.replay(tmp_path), seen, strict=True):
        assert (batch["x"].equal(x), batch["o"][0]["a"].sum()) == (True, total)
        assert (meta.tags[0], meta.totals) == ({"n": 1}, totals)


async def test_only_what_was_yielded_is_replayed_and_a_step_that_comes_again_is_told(
    tq, tmp_path, caplog
):
    await put_numbers(tq, 12)
    seen, arguments = [], STREAM | {"batch_size": 4, "micro_batch_size": 2, "rank": Rank(0, 1)}
    async with tq.stream("p", record=tmp_path, **arguments) as stream:
        seen += [snapshot(*await anext(stream)) for _ in range(3)]
    assert replayed(tmp_path) == seen

    seen += await recorded(tq, tmp_path, **arguments)
    assert [meta.step for _, meta in seen] == [0, 0, 1, 1, 1, 2, 2]
    with caplog.at_level(logging.WARNING):
        assert replayed(tmp_path) == seen
    assert "goes from step 1 to step 1" in caplog.text


async def test_a_loaded_state_and_a_further_epoch_go_on_in_the_same_record(tq, tmp_path):
    await put_numbers(tq, 6)
    stream = tq.stream("p", record=tmp_path, **STREAM)
    seen = [snapshot(*await anext(stream))]
    state = stream.state_dict()
    seen.append(snapshot(*await anext(stream)))
    await stream.load_state_dict(state)
    seen += [snapshot(*item) async for item in stream]
    seen += await recorded(tq, tmp_path, epoch=1)
    assert [meta.step for _, meta in seen] == [0, 1, 1, 2, 0, 1, 2]
    assert replayed(tmp_path) == seen


async def test_a_stream_that_outlives_a_restore_goes_on_in_the_same_record(tq, tmp_path):
    await put_numbers(tq, 6)
    await tq.checkpoint(tmp_path / "saved")
    stream = tq.stream("p", record=tmp_path / "record", **STREAM)
    seen = [snapshot(*await anext(stream)) for _ in range(2)]
    await tq.restore(tmp_path / "saved", replace=True)
    seen += [snapshot(*item) async for item in stream]
    assert [meta.step for _, meta in seen] == [0, 1, 0, 1, 2]
    assert replayed(tmp_path / "record") == seen


@pytest.mark.parametrize("connects_first", [True, False])
async def test_a_new_queue_goes_on_in_the_same_record_once_it_is_restored(
    tq, tmp_path, connects_first
):
    await put_numbers(tq, 6)
    async with tq.stream("p", record=tmp_path / "record", **STREAM) as stream:
        await tq.checkpoint(tmp_path / "saved")
        seen = [snapshot(*await anext(stream)) for _ in range(2)]
    async with tqasync.open() as new, AsyncExitStack() as stack:
        if not connects_first:
            await new.restore(tmp_path / "saved")
        trainer = await stack.enter_async_context(tqasync.connect(new.address))
        if connects_first:
            await new.restore(tmp_path / "saved")
        seen += await recorded(trainer, tmp_path / "record")
    assert [meta.step for _, meta in seen] == [0, 1, 0, 1, 2]
    assert replayed(tmp_path / "record") == seen


async def test_a_new_queue_goes_on_in_the_same_record_from_a_loaded_state(tq, tmp_path):
    await put_numbers(tq, 4)
    arguments = STREAM | {"rank": Rank(0, 1)}
    async with tq.stream("p", record=tmp_path, **arguments) as stream:
        seen, state = [snapshot(*await anext(stream))], stream.state_dict()
    async with tqasync.open() as new:
        await put_numbers(new, 4)
        stream = new.stream("p", record=tmp_path, **arguments)
        await stream.load_state_dict(state)
        seen += [snapshot(*item) async for item in stream]
        seen += await recorded(new, tmp_path, epoch=1, **arguments)
    assert [meta.step for _, meta in seen] == [0, 1, 0, 1]
    assert replayed(tmp_path) == seen


async def test_a_record_goes_on_across_restarts_of_a_restored_controller(tq, tmp_path):
    await put_numbers(tq, 8)
    await tq.checkpoint(tmp_path / "saved")
    arguments = STREAM | {"record": tmp_path / "record", "passes": 2, "rank": Rank(0, 1)}
    seen = [snapshot(*item) async for item in tq.stream("p", **arguments)]
    with restartable(tmp_path) as controller:
        async with tqasync.connect(controller.address) as new:
            await new.restore(tmp_path / "saved")
        controller.restart()
        async with tqasync.connect(controller.address) as new:
            stream = new.stream("p", **arguments)
            seen += [snapshot(*await anext(stream)) for _ in range(3)]
            controller.restart()
            seen += [snapshot(*item) async for item in stream]
    assert [meta.step for _, meta in seen] == [0, 0, 1, 1, 2, 2, 3, 3] * 2
    assert replayed(tmp_path / "record") == seen


async def test_each_rank_replays_its_own_share_and_replicas_write_it_once(tq, tmp_path):
    await put_numbers(tq, 7)
    ranks = [Rank(dp_rank, 2, replica, 2) for dp_rank in range(2) for replica in range(2)]
    seen = await asyncio.gather(*(recorded(tq, tmp_path, rank=r, tail="pad") for r in ranks))
    assert len(list(tmp_path.glob("_*.json"))) == 2
    for rank in ranks:
        assert replayed(tmp_path, rank=rank) == seen[2 * rank.dp_rank]
    assert replayed(tmp_path, rank=Rank(1, 2)) == seen[2]
    with pytest.raises(ConfigError, match=r"several ranks: pass rank=Rank\(0, 2\)"):
        tqasync.replay(tmp_path)
    with pytest.raises(ConfigError, match="made with dp_size=2, not 4"):
        tqasync.replay(tmp_path, rank=Rank(0, 4))
    for path in tmp_path.glob("*rank1.*"):
        path.unlink()
    with pytest.raises(NotFound, match="only of dp_rank 0"):
        tqasync.replay(tmp_path, rank=Rank(1, 2))


async def test_a_replica_warns_if_its_rank_was_not_recorded(tq, tmp_path, caplog):
    await put_numbers(tq, 2)
    first, second = Rank(0, 1, 0, 2), Rank(0, 1, 1, 2)
    await asyncio.gather(recorded(tq, None, rank=first), recorded(tq, tmp_path, rank=second))
    assert "only replica 0 writes" in caplog.text


async def test_competing_consumers_are_replayed_one_after_the_other(tq, tmp_path):
    await put_numbers(tq, 8)
    streams = [tq.stream("p", record=tmp_path, prefetch=0, **STREAM) for _ in range(2)]
    seen = [[], []]
    for turn in range(4):
        seen[turn % 2].append(snapshot(*await anext(streams[turn % 2])))
    for stream in streams:
        await stream.aclose()
    assert replayed(tmp_path) == seen[0] + seen[1]


def doubled(batch):
    batch["x"] *= 2
    return batch["x"].tolist()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_loader_records_its_batches_before_their_transform(tmp_path, workers, passes):
    with tqasync.sync.open() as tq:
        tq.put("p", {"x": torch.arange(6)})
        tq.seal("p")
        arguments = STREAM | {"record": tmp_path, "passes": passes, "transform": doubled}
        dataset = tqasync.StreamingDataset(tq.address, "p", **arguments)
        loader = tqasync.StreamingDataLoader(
            dataset, num_workers=workers, multiprocessing_context="fork"
        )
        seen = list(loader)
    assert len(seen) == 3 * passes
    assert [(doubled(batch), meta) for batch, meta in tqasync.replay(tmp_path)] == seen


def test_a_blocking_stream_on_a_device_is_replayed_on_the_cpu(tmp_path):
    with tqasync.sync.open() as tq:
        tq.put("p", {"x": torch.arange(4)})
        with tq.stream("p", record=str(tmp_path), device="meta", **STREAM) as stream:
            batch, meta = next(stream)
        [(again, same)] = tqasync.replay(tmp_path)
    assert (batch["x"].is_meta, again["x"].tolist(), same) == (True, [0, 1], meta)


@pytest.mark.parametrize("split", [["train"], []], ids=["split", "unsplit"])
async def test_each_ranks_shard_records_each_pass(tq, tmp_path, split):
    datasets = {"train": [{"x": row} for row in range(4)]}
    config = tqasync.DataConfig(datasets_to_split=split)

    async def read(rank):
        shard = await manager.get_dataset_shard("train", rank, batch_size=2, record=tmp_path)
        return [snapshot(*item) for _ in range(2) async for item in shard]

    async with tqasync.DatasetManager(tq, datasets, config=config, world_size=2) as manager:
        seen = await asyncio.gather(read(0), read(1))
    assert len(seen[1]) == (2 if split else 4)
    assert [replayed(tmp_path, rank=Rank(rank, 2)) for rank in range(2)] == seen


async def test_a_replay_loads_no_pickle_unless_it_is_told_to(tmp_path):
    async with tqasync.open(allow_pickle=True) as tq:
        await tq.put("p", {"x": [range(3)]})
        await tq.seal("p")
        seen = await recorded(tq, tmp_path)
    with pytest.raises(ConfigError, match="allow_pickle=True"):
        replayed(tmp_path)
    assert replayed(tmp_path, allow_pickle=True) == seen


async def test_a_record_in_s3_takes_the_queues_options(s3_url, s3_options):
    async with tqasync.open(storage_options=s3_options) as tq:
        await put_numbers(tq, 4)
        seen = await recorded(tq, f"{s3_url}/record")
    assert len(seen) == 2
    assert replayed(f"{s3_url}/record", storage_options=s3_options) == seen

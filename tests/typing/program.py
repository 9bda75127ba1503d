"""A user's program that goes through the public interface as the docs do, with every type stated.

`nox -- types` checks it with `mypy --strict`, and test_program.py runs it. `assert_type` shows that
a result is typed, and is not merely `Any`.
"""

import json
from collections.abc import Iterable
from copy import copy
from pathlib import Path
from typing import Any, Unpack, assert_type

import torch
from tensordict import TensorDict

import tqasync
from tqasync import BatchMeta, Data, FieldKey, Queue, Rank, Tags
from tqasync.protocols import Ids, Request, Rows, Selection
from tqasync.sources import IndexedSource, Split
from tqasync.status import Finding, PartitionStatus, TaskStatus

ROWS = [{"x": number} for number in range(4)]
READ: tqasync.StreamArguments = {"task": "t", "fields": ["x"], "batch_size": 2}


class OldestFirst:
    def __init__(self) -> None:
        self.held: list[int] = []

    def add(self, rows: Rows) -> None:
        self.held += rows.ids.tolist()

    def retag(self, rows: Rows) -> None:
        pass

    def remove(self, ids: Ids) -> None:
        self.held = [row for row in self.held if row not in ids]

    def select(self, request: Request) -> Selection | None:
        if not request.is_met_by(len(self.held)):
            return None
        chosen, self.held = self.held[: request.size], self.held[request.size :]
        return Selection(chosen)


class UnsplitConfig(tqasync.DataConfig):
    def configure(self, *args: Any, **kwargs: Any) -> dict[str, tqasync.DatasetConfig]:
        configs = super().configure(*args, **kwargs)
        return {name: config._replace(split=False) for name, config in configs.items()}


def open_queue(folder: Path, **settings: Unpack[tqasync.OpenSettings]) -> tqasync.QueueContext:
    return tqasync.open(folder / "blobs", samplers={"oldest": OldestFirst}, **settings)


def values(batches: Iterable[tuple[Any, BatchMeta]]) -> list[int]:
    return [value for batch, _ in batches for value in batch["x"].tolist()]


async def read_all(stream: tqasync.Stream) -> list[int]:
    return values([item async for item in stream])


async def fill(tq: Queue, partition: str) -> None:
    await tq.put(partition, TensorDict({"x": torch.arange(4)}, batch_size=[4]))
    await tq.seal(partition)


async def rows(tq: Queue) -> None:
    axes, dtypes, fillers = {"ids": 0}, {"ids": torch.int64}, {"ids": 0}
    await tq.declare("rows", tasks=["t"], ragged=axes, dtypes=dtypes, capacity="1MB")
    data: Data = {"ids": [torch.arange(1), torch.arange(2)], ("env", "reward"): [1.0, 0.0]}
    tags: Tags = [{"split": "test"}, {"split": "train"}]
    meta = assert_type(await tq.put("rows", data, keys=["a", "b"], tags=tags), BatchMeta)
    await tq.update(meta[[0]], {"done": [True]}, tags=[{"seen": 1}], timeout=30)
    assert (await tq.find("rows", where={"split": "train"}, limit=1)).keys == ("b",)
    fields: list[FieldKey] = ["ids", ("env", "reward")]
    batch = assert_type(await tq.get(meta, fields, pad=fillers), TensorDict)
    assert batch["ids"].tolist() == [[0, 0], [0, 1]]
    assert batch["env", "reward"].sum() == 1

    async with tq.stream(
        "rows", task="t", fields=["ids"], batch_size=2, pad=fillers, ack="manual", rank=None
    ) as stream:
        _, meta = await anext(stream)
        await tq.release(meta[0])
        await stream.ack(meta[1:])

    status = assert_type(await tq.status(), tqasync.Status)
    partition = assert_type(status.partitions["rows"], PartitionStatus)
    assert_type(partition.tasks["t"], TaskStatus)
    assert_type(list(status.diagnosis), list[Finding])
    await tq.clear("rows")
    await tq.delete("rows")


async def rollouts(tq: Queue) -> None:
    await tq.declare("train", tasks=["t"], max_staleness=0, groups_per_version=1)
    async with tq.group("train", "prompt") as group:
        await group.put({"x": [group.version, 1]})
    async with tq.stream(
        "train", task="t", fields=["x"], sampler="group", batch_size=1, max_steps=1
    ) as stream:
        async for batch, meta in stream:
            assert batch["x"][~torch.tensor(meta.padding)].tolist() == [0, 1]
            await tq.set_version("train", meta.step + 1)
    assert assert_type(await tq.wait_version("train", 1), int) == 1
    await tq.put("fixed", {"x": [0]}, groups=["a"], group_size=2, version=0)
    await tq.drop_group("fixed", "a")
    async with tq.writer("buffered", buffer_size="1MB") as writer:
        await assert_type(writer, tqasync.Writer).put({"x": [0]}, keys=["a"], version=0)
        await writer.flush()


async def streams(tq: Queue) -> None:
    await fill(tq, "p")
    address, settings = tq.address, tqasync.ConnectSettings(warn_after=5, token=None)
    forms = [
        assert_type(tq.stream("p", **READ), tqasync.Stream),
        tqasync.stream(address, "p", task="a", fields=["x"], batch_size=2, sampler="oldest"),
        tqasync.stream(address, partition="p", task="b", fields=("x",), batch_size=2, **settings),
        tqasync.stream("p", address=address, task="c", fields={"x"}, batch_size=2, tail="pad"),
        tqasync.stream(partition="p", address=address, task="d", fields=["x"], batch_size=2),
    ]
    for stream in assert_type(forms, list[tqasync.Stream]):
        assert await read_all(stream) == [0, 1, 2, 3]

    client = assert_type(await tqasync.connect(address, allow_pickle=None), Queue)
    async with client.stream(
        "p", epoch=1, rank=Rank(0, 1), task="t", fields=["x"], batch_size=2
    ) as stream:
        await anext(stream)
        await stream.load_state_dict(stream.state_dict())
        assert await read_all(stream) == [2, 3]
    await client.aclose()


async def feeds(tq: Queue, folder: Path) -> None:
    path = folder / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, ROWS)))
    source: IndexedSource = tqasync.sources.jsonl(path, fields=["x"], cache_dir=folder)
    train, valid, _ = assert_type(tqasync.split(source, "1,1,0"), Split)
    blend = tqasync.Blend([train, valid], weights=[1, 1], size=len(train) + len(valid))
    workers: tqasync.Placement = tqasync.Collocated(concurrency=2)
    async with tq.feed("fed", blend, tasks=["t"], transform=copy, workers=workers) as feed:
        assert sorted(await read_all(tq.stream("fed", **READ))) == [0, 1, 2, 3]
        await feed.wait()
        assert feed.total == 4

    async with tq.feed("typed", [{"x": [1]}], dtypes={"x": torch.int32}, ragged=["x"]) as feed:
        await feed.wait()

    options = tqasync.ExecutionOptions(batch_size=2, dtypes={"x": torch.int32}, ragged={"ids": -1})
    config = UnsplitConfig(["train"], options)
    async with tqasync.DatasetManager(tq, {"train": ROWS}, config, world_size=2) as manager:
        shard = await manager.get_dataset_shard("train", 1, fields=None, warn_after=5)
        assert_type(shard, tqasync.Shard)
        assert values([item async for item in shard]) == [0, 1, 2, 3]


async def main(folder: Path) -> None:
    assert_type(tqasync.__version__, str)
    async with open_queue(folder, capacity="64MB", max_rows=100, grace=None) as tq:
        assert_type(tq, Queue)
        await rows(tq)
        await rollouts(tq)
        await feeds(tq, folder)
        await fill(tq, "kept")
        await tq.checkpoint(folder / "saved")
        await streams(tq)
    async with tqasync.open(restore=folder / "saved", capacity=64 << 20, spill=None) as tq:
        try:
            await tq.put("kept", {"x": [4]})
        except tqasync.Sealed as error:
            assert_type(error.ids, tuple[int, ...])
        assert len(await tq.find("kept")) == 4


def blocking_main(folder: Path) -> None:
    with tqasync.sync.open(str(folder / "blobs"), state_dir=folder / "state") as tq:
        assert_type(tq.put("p", {"x": torch.arange(4)}), BatchMeta)
        tq.seal("p")
        with tqasync.sync.connect(tq.address, connect_timeout=30) as client:
            with client.stream("p", **READ) as stream:
                assert values(assert_type(stream, tqasync.sync.Stream)) == [0, 1, 2, 3]
            with client.group("grouped", 0) as group:
                group.put({"x": [group.version]})
            with client.feed("fed", ROWS, batch_size=2, dtypes={"x": object}, ragged=[]) as feed:
                feed.wait(timeout=30)

        arguments = tqasync.DatasetArguments(task="fit", fields=["x"], batch_size=2, token=None)
        dataset = tqasync.StreamingDataset(tq.address, "p", transform=dict, **arguments)
        with tqasync.StreamingDataLoader(dataset, device="cpu") as loader:
            for epoch in range(2):
                loader.set_epoch(epoch)
                for batch, meta in loader:
                    assert_type(meta, BatchMeta)
                    assert batch["x"][1] == 2 * meta.step + 1
            loader.load_state_dict(loader.state_dict())

        with tqasync.sync.DatasetManager(tq, {"train": ROWS}) as manager:
            options = tqasync.ShardArguments(batch_size=4, prefetch=None, epoch=None)
            shard = assert_type(manager.get_dataset_shard("train", 0, **options), tqasync.Shard)
            assert values(tqasync.StreamingDataLoader(shard)) == [0, 1, 2, 3]

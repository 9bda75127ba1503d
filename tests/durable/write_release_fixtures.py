"""Writes fixtures/release-7db0600. It runs against that release alone, and uses its module names.

    git worktree add ../release 7db0600 && cd ../release
    export PYTHONPATH=src:.:$OLDPWD SCRIPT=$OLDPWD/tests/durable/write_release_fixtures.py
    unshare --uts sh -c 'hostname fixture-host && python $SCRIPT'

The files hold the host's name, hence the made-up one. The script writes only the parts that are
missing, since a fixture is never rewritten.
"""

import asyncio
import hashlib
import json
import pickle
import shutil
import sqlite3
import struct
import sys
from contextlib import AsyncExitStack, closing, contextmanager
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tensordict import TensorDict
from tqasync.background import LoopThread
from tqasync.controller.books.facts import Fact
from tqasync.controller.keeping.recorder import Base, Entry
from tqasync.durable.archive import Index
from tqasync.durable.encoding import encode
from tqasync.integrations.transfer_queue.counter import ControllerInfo, open_counter
from tqasync.server.state import Identity
from tqasync.settings import Settings

import tqasync
from tests.durable import blend_jobs, scenario
from tests.durable.controllers import restartable
from tests.durable.scenario import ADDRESS, FOLDER, RELEASE, replace_text
from tests.durable.struct_samples import by_tag, write_samples
from tqasync import wire
from tqasync.integrations import transfer_queue
from tqasync.integrations.transfer_queue import interface

SOURCE_DIGEST = "ff38953a275450076e26c54c3cd5a32c7039245f15bef4352f3d93d7e79a5225"


def write_json(path, value):
    lines = (f"  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_pickles(folder, objects, old=ADDRESS, new=ADDRESS):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in objects.items():
        (folder / f"{name}.pkl").write_bytes(replace_text(pickle.dumps(value, 2), old, new))


def write_structs(path):
    kinds = {"base": Base, "entry": Entry, "identity": Identity, "index": Index}
    kinds["hello"] = wire.Hello
    unions = {
        "fact": Fact,
        "to client": wire.ToClient,
        "to controller": wire.ToController,
        "greeting": wire.Welcome | wire.Refusal,
    }
    for name, union in unions.items():
        kinds |= {f"{name}: {tag}": kind for tag, kind in by_tag(union).items()}
    write_samples(path, kinds, encode)


def count_entries(state):
    with closing(sqlite3.connect(f"file:{state}/journal.sqlite?mode=ro", uri=True)) as db:
        return db.execute("SELECT count(*) FROM records WHERE kind = 2").fetchone()[0]


def copy_killed(controller, folder, target):
    """Copies what a kill would leave now, with the write-ahead log folded into the journal."""
    controller.freeze()
    shutil.copytree(folder / "blobs", target / "blobs")
    shutil.copytree(folder / "state", folder / "copy", dirs_exist_ok=True)
    controller.thaw()
    (target / "state").mkdir()
    with closing(sqlite3.connect(folder / "copy" / "journal.sqlite")) as db:
        db.execute("VACUUM INTO ?", [str(target / "state" / "journal.sqlite")])


async def compact(tq, state):
    """Logs changes to one row until the controller compacts its journal."""
    meta, before = await tq.put("filler", scenario.rows(0)), 0
    while (entries := count_entries(state)) >= before:
        before = entries
        await tq.update(meta, tags=[{"text": "." * 2000}])
    await tq.delete("filler")


async def write_queue(target):
    with TemporaryDirectory() as name, restartable(Path(name), token="sample") as controller:
        folder = Path(name)
        async with (
            tqasync.connect(controller.address) as tq,
            scenario.work_in_flight(tq) as objects,
        ):
            write_pickles(target, objects, tq.address)
            copy_killed(controller, folder, target / "entries")
            await compact(tq, folder / "state")
            copy_killed(controller, folder, target / "compacted")
            await tq.checkpoint(target / "checkpoint")

    async with tqasync.open(restore=target / "checkpoint") as tq:
        write_json(target / "finished.json", await scenario.finish_work(tq))


async def write_blends(target):
    target.mkdir()
    write_json(target / "states.json", await blend_jobs.saved_states())
    with TemporaryDirectory() as name, restartable(Path(name), token="sample") as controller:
        async with tqasync.connect(controller.address) as tq, blend_jobs.stalled_feed(tq):
            copy_killed(controller, Path(name), target / "killed")
            await tq.checkpoint(target / "checkpoint")


async def write_states(path):
    write_json(path, {"feed": await scenario.feed_state(), "shard": await scenario.shard_state()})


@contextmanager
def transfer_queue_client(sampler):
    """Starts the TransferQueue layer without Ray."""
    with tqasync.sync.open() as queue:
        counter = open_counter(
            queue.address, Settings.load(), sampler, polling=True, row_limit=None, reservation=3
        )
        thread, serving = LoopThread("desk"), AsyncExitStack()
        info = thread.call(serving.enter_async_context(counter))
        client = interface._session._client = transfer_queue.TransferQueueClient("fixture", info)
        yield client
        interface._session._client = None
        client.close()
        thread.call(serving.aclose())
        thread.stop()


def write_transfer_queue(target):
    samplers = [
        transfer_queue.SequentialSampler(),
        transfer_queue.RankAwareSampler(),
        transfer_queue.GRPOGroupNSampler(2),
        transfer_queue.SeqlenBalancedSampler(2, dp_size=2),
    ]
    for sampler in samplers:
        with transfer_queue_client(sampler) as client:
            client.put(TensorDict(x=torch.arange(10, 18), batch_size=8), partition_id="p")
            transfer_queue.kv_put("key", "keyed", {"text": "one"}, tag={"step": 4})
            config = {"partition_id": "p", "task_name": "t", "dp_rank": 0, "batch_index": 0}
            meta = client.get_meta(["x"], 2, "p", task_name="t", sampling_config=config)
            transfer_queue.save_checkpoint(target / type(sampler).__name__, metadata={"step": 3})
    info = ControllerInfo(ADDRESS, "tq://sample@127.0.0.1:2", 100, 3)
    config = {"controller": {"zmq_info": info}}
    objects = {
        "meta": meta,
        "keyed_meta": transfer_queue.KVBatchMeta(["key"], [{"step": 4}], "p", ["x"], {"a": 1}),
        "dataset": transfer_queue.StreamingDataset(config, 4, 2, ["x"], "p", "t", 1),
        "samplers": samplers,
    }
    write_pickles(target, objects)


def write_source_files(folder):
    folder.mkdir(parents=True)
    (folder / "rows.jsonl").write_text("".join(f'{{"x": {x}}}\n' for x in range(10)))
    pq.write_table(pa.table({"x": range(100, 110)}), folder / "rows.parquet", row_group_size=4)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, 2, 3)
    lengths, offsets, documents = np.int32([2, 3]), np.int64([0, 8]), np.int64([0, 1, 2])
    (folder / "corpus.idx").write_bytes(b"".join([header, lengths, offsets, documents]))
    (folder / "corpus.bin").write_bytes(np.arange(5, dtype=np.int32).tobytes())


async def write_objects(target):
    write_source_files(files := target / "files")
    jsonl = tqasync.sources.jsonl(files / "rows.jsonl", fields=["x"])
    parquet = tqasync.sources.parquet(files / "rows.parquet")
    blend = tqasync.Blend([jsonl, parquet], [3, 1], 8)
    sources = {
        "jsonl": jsonl,
        "parquet": parquet,
        "megatron": tqasync.sources.megatron(files / "corpus"),
        "blend": blend.reweight([1, 3], at=4),
        "blend_of_lists": tqasync.Blend([scenario.SOURCE[:2], scenario.SOURCE[20:22]]),
        "split": tqasync.split(jsonl, "6,4,0"),
    }
    write_pickles(target, sources, str(files), FOLDER)

    arguments = {"task": "t", "fields": ["x"], "batch_size": 2, "rank": tqasync.Rank(0, 1)}
    async with tqasync.open() as tq:
        await tq.put("p", scenario.rows(*range(6)))
        async with tq.stream("p", **arguments) as batches:
            await anext(batches)
            await anext(batches)
            await tq.seal("broken", error="the producer broke")
            status = await tq.status()
    write_json(target / "status.json", status.scalars())

    pool = {"concurrency": 3, "devices": ["cpu"], "buffer_size": "1MB"}
    options = tqasync.ExecutionOptions(
        tqasync.Collocated(2), copy, 5, True, 4, seed=6, timeout=7.5, max_restarts=8
    )
    config = tqasync.DataConfig(["train"], {"train": options}, enable_shard_locality=False)
    config.set_train_total_resources(2, 1)
    kinds = [tqasync.Error, *tqasync.Error.__subclasses__()]
    objects = {
        "rank": tqasync.Rank(1, 4, 2, 3),
        "dataset": tqasync.StreamingDataset(
            ADDRESS, "p", transform=dict, micro_batch_size=1, max_steps=2, **arguments
        ),
        "status": status,
        "errors": {kind.__name__: kind("text", ids=[1, 2], keys=["a", None]) for kind in kinds},
        "placements": [
            tqasync.Collocated(2),
            tqasync.Processes(2, **pool),
            tqasync.Remote(2, nodes=["node"], **pool),
        ],
        "execution_options": options,
        "data_config": config,
        "configured": config.configure({"train": [{"x": 1}]}, 2, ["node"]),
    }
    write_pickles(target, objects)


def write_read_sources(target):
    """Pickles sources after a read, when they hold their columns' forms and their shuffles."""
    files = RELEASE / "objects" / "files"
    jsonl = tqasync.sources.jsonl(files / "rows.jsonl")
    parquet = tqasync.sources.parquet(files / "rows.parquet")
    megatron = tqasync.sources.megatron(files / "corpus")
    blend = tqasync.Blend([jsonl, parquet, [{"x": 0.5}, {"x": 1.5}]], [3, 2, 1], 30)
    sources = {
        "blend": blend,
        "blend_of_arrays": tqasync.Blend([megatron, megatron], [1, 2], 6),
        "shuffled_blend": blend.reweight([1, 3, 0], at=6).shuffled(1),
        "shuffled_jsonl": jsonl.shuffled(2),
        "shuffled_parquet": parquet.shuffled(3),
        "shuffled_split": tqasync.split(blend, "1,2").valid.shuffled(4),
    }
    rows = {name: columns_of(source) for name, source in sources.items()}
    write_pickles(target, sources, str(files), FOLDER)
    write_json(target / "rows.json", rows)


def columns_of(source):
    columns = source.read(np.arange(len(source))).columns
    return {name: [np.asarray(row).tolist() for row in rows] for name, rows in columns.items()}


def main():
    files = sorted(Path(tqasync.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    if digest != SOURCE_DIGEST:
        sys.exit(f"{tqasync.__file__} is not the source of 7db0600")
    parts = {
        "blends": write_blends,
        "objects": write_objects,
        "read_sources": write_read_sources,
        "transfer_queue": write_transfer_queue,
        "queue": write_queue,
        "states.json": write_states,
        "structs.jsonl": write_structs,
    }
    RELEASE.mkdir(exist_ok=True)
    for name, write in parts.items():
        if not (RELEASE / name).exists() and (writing := write(RELEASE / name)):
            asyncio.run(writing)


if __name__ == "__main__":
    main()

"""`restore(replace=True)` takes a running queue back to a checkpoint, and its clients go on."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import tqasync
from tests.backends.rows import drain, everything, rows, stream
from tests.durable.controllers import restartable
from tests.logs import capture_warnings
from tests.proxy import proxy_to
from tests.rl.conftest import waiting  # noqa: F401
from tqasync import ConfigError, DataLost, Full, LeaseLost, NotFound, ProducerFailed, Rank
from tqasync._client.checkpoints import CheckpointClient
from tqasync._client.connection import Connection
from tqasync._client.writes.client import WriteClient
from tqasync._wire import Leave


@pytest.fixture
def url(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
async def trainer(tq):
    """Another client, which restores."""
    async with tqasync.connect(tq.address) as client:
        yield client


async def save(tq, url, numbers=range(4), *, seal=True):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", rows(numbers))
    if seal:
        await tq.seal("p")
    await tq.checkpoint(url)


async def rollouts(tq):
    """The number and the version of each row of "train"."""
    meta = await tq.find("train")
    return sorted(zip((await tq.get(meta))["n"].tolist(), meta.versions, strict=True))


async def roll_out(tq, meta, batch, before_put):
    with suppress(LeaseLost):
        async with tq.group("train", meta.ids[0], consumes=meta) as group:
            await before_put(batch["n"].item(), group.version)
            await group.put(batch)


@pytest.mark.parametrize("rank", [None, Rank(0, None)])
async def test_a_worker_goes_on_with_the_restored_prompts_and_version(tq, trainer, url, rank):
    await tq.set_version("train", 1)
    await save(tq, url)
    await tq.set_version("train", 7)

    async def crash(prompt, version):
        if (prompt, version) == (2, 7):
            await trainer.restore(url, replace=True)

    async with stream(tq, 1, rank=rank) as prompts:
        async for batch, meta in prompts:
            await roll_out(tq, meta, batch, crash)
    assert await rollouts(tq) == [(n, 1) for n in range(4)]
    assert (await tq.status()).partitions["p"].rows == 0


async def test_concurrent_rollouts_that_run_or_wait_for_admission_end(tq, trainer, url):
    await tq.declare("train", max_staleness=0, groups_per_version=4)
    await save(tq, url)
    await tq.set_version("train", 3)
    for key in range(2):
        await tq.put("train", rows([9]), groups=[key], group_size=1)
    running, restored = asyncio.Barrier(3), asyncio.Event()

    async def hang(prompt, version):
        if version:
            await running.wait()
            await restored.wait()

    async def work():
        prompts = stream(tq, 1, ack="manual", max_unacked=4)
        async with prompts, asyncio.TaskGroup() as tasks:
            async for batch, meta in prompts:
                tasks.create_task(roll_out(tq, meta, batch, hang))

    worker = asyncio.create_task(work())
    await running.wait()
    await trainer.restore(url, replace=True)
    restored.set()
    await worker
    assert await rollouts(tq) == [(n, 0) for n in range(4)]


async def test_an_old_meta_names_no_row(tq, trainer, url):
    await save(tq, url)
    prompts = stream(tq, 2, ack="manual")
    batch, streamed = await anext(prompts)
    found = await tq.find("p")
    await trainer.restore(url, replace=True)
    for call in (
        lambda: tq.update(streamed, tags=[{"old": 1}] * 2),
        lambda: tq.ack(streamed),
        lambda: tq.put("out", batch, consumes=streamed),
        lambda: tq.get(found),
        lambda: tq.clear(found),
    ):
        with pytest.raises(LeaseLost, match="back to a checkpoint") as raised:
            await call()
        assert isinstance(raised.value, NotFound)
    await tq.release(streamed)
    assert (await tq.find("p")).tags == ({},) * 4
    assert (await anext(prompts))[0]["n"].tolist() == [0, 1]


async def test_the_old_work_of_a_client_that_has_not_heard_is_refused(tq, url):
    await save(tq, url)
    async with proxy_to(tq.address) as proxy, tqasync.connect(proxy.address) as worker:
        prompts = stream(worker, 1)
        batch, meta = await anext(prompts)
        group = await worker.group("train", "old").__aenter__()
        proxy.losing = "replies"
        await tq.restore(url, replace=True)
        async with tq.group("train", "new"):  # which must not get the id of the old one
            calls = asyncio.gather(
                group.put(batch),
                worker.put("train", batch),
                worker.put("train", batch, consumes=meta),
                worker.update(meta, tags=[{"old": 1}]),
                worker.set_version("train", 9),
                worker.ack(meta),
                return_exceptions=True,
            )
            await proxy.lost.wait()
            proxy.cut()
            assert [isinstance(outcome, LeaseLost) for outcome in await calls] == [True] * 6
        with pytest.raises(LeaseLost):
            await group.__aexit__(None, None, None)
        assert [batch["n"].item() async for batch, _ in prompts] == [0, 1, 2, 3]
        await worker.put("log", rows([0]))  # its loop is over
    train = (await tq.status()).partitions["train"]
    assert (train.rows, train.version) == (0, 0)


async def test_a_new_put_needs_no_word_of_the_restore(tq, url):
    await save(tq, url, seal=False)
    async with proxy_to(tq.address) as proxy, tqasync.connect(proxy.address) as rank:
        proxy.losing = "replies"
        await tq.restore(url, replace=True)
        put = asyncio.gather(rank.put("p", rows([4])), rank.set_version("p", 1))
        await proxy.lost.wait()
        proxy.cut()
        assert (await rank.get((await put)[0]))["n"].item() == 4


async def test_a_quick_stream_yields_no_old_step_once_it_has_heard(tq, trainer, url):
    await save(tq, url, range(200))
    seen = []
    async for batch, _ in stream(tq, 1):
        seen.append(batch["n"].item())
        if len(seen) == 60:
            await trainer.restore(url, replace=True)
            await tq.status()
    assert seen == [*range(60), *range(200)]


async def test_a_step_is_yielded_whole_and_max_steps_counts_on(tq, url):
    await save(tq, url, range(8))
    seen = []
    async for batch, meta in stream(tq, 2, micro_batch_size=1, max_steps=3):
        seen.append((meta.step, batch["n"].item()))
        if len(seen) == 3:
            await tq.restore(url, replace=True)
    assert seen == [(0, 0), (0, 1), (1, 2), (1, 3), (0, 0), (0, 1)]


async def test_a_batch_that_a_thread_takes_during_a_restore_comes_once(tq, url, monkeypatch):
    await save(tq, url)
    steps, taken = stream(tq, 3, micro_batch_size=1), []
    await anext(steps)
    notify = Connection.notify

    def take_meanwhile(connection, message):
        if isinstance(message, Leave) and not taken:  # as the thread of a blocking stream may
            taken.append(steps._take()[0]["n"].item())
        notify(connection, message)

    monkeypatch.setattr(Connection, "notify", take_meanwhile)
    await tq.restore(url, replace=True)
    assert taken + [batch["n"].item() async for batch, _ in steps] == [1, 2, 0, 1, 2, 3]


async def test_a_waiting_stream_gets_the_restored_rows(tq, trainer, url, waiting):  # noqa: F811
    await save(tq, url, seal=False)
    prompts = stream(tq, 4)
    await anext(prompts)
    step = await waiting(anext(prompts))
    await trainer.restore(url, replace=True)
    assert (await step)[0]["n"].tolist() == [0, 1, 2, 3]


async def test_waits_end_unless_they_still_make_sense(url):
    async with tqasync.open(capacity="10KB") as tq:
        await tq.declare("train", max_staleness=1)
        await tq.set_version("other", 1)
        await save(tq, url, seal=False)
        await tq.set_version("train", 2)
        await tq.put("p", rows(range(4, 9)))
        calls = [tq.put("p", rows([9])), tq.wait_version("train", 3), tq.wait_version("other", 2)]
        put, fallen, unchanged = map(asyncio.create_task, calls)
        while not (await tq.status()).partitions["p"].blocked_puts:
            pass
        await tq.restore(url, replace=True)  # into a full queue
        for call in (put, fallen):
            with pytest.raises(LeaseLost, match="back to a checkpoint"):
                await call
        await tq.set_version("other", 2)
        assert await unchanged == 2
        assert await everything(tq) == [0, 1, 2, 3]
        with pytest.raises(LeaseLost, match="takes no rows of version 2"):
            await tq.put("train", rows([0]), version=2)
        await tq.set_version("train", 2)
        await tq.put("train", rows([0]), version=2)


async def test_a_put_that_has_reserved_its_room_is_refused(tq, trainer, url, monkeypatch):
    await save(tq, url, seal=False)
    commit = WriteClient._commit

    async def restore_first(*arguments):
        await trainer.restore(url, replace=True)
        return await commit(*arguments)

    monkeypatch.setattr(WriteClient, "_commit", restore_first)
    with pytest.raises(LeaseLost):
        await tq.put("p", rows(range(4, 400)))
    assert await everything(tq) == [0, 1, 2, 3]


async def test_partitions_seals_and_schemas_go_back(tq, trainer, url):
    await tq.put("p", {"x": [1]})
    await tq.checkpoint(url)
    before = (await tq.status()).bytes
    await tq.put("p", {"x": [0.5]})
    await tq.put("later", rows(range(20_000), 1))
    await tq.seal("p", error="broken")
    await trainer.restore(url, replace=True)
    status = await tq.status()
    assert (list(status.partitions), status.bytes) == (["p"], before)
    await tq.put("p", {"x": [2]})
    await tq.put("later", {"n": ["text"]})
    column = (await tq.get(await tq.find("p")))["x"]
    assert (column.tolist(), column.is_floating_point()) == ([1, 2], False)


async def test_a_writer_discards_its_buffer_and_follows_the_lower_version(url):
    async with tqasync.open(capacity="10KB") as tq:
        await save(tq, url, seal=False)
        await tq.set_version("p", 4)
        await tq.put("p", rows(range(4, 9)))
        async with tq.writer("p") as writer:
            for number in (20, 21):
                await writer.put(rows([number]))
            await tq.restore(url, replace=True)
            with pytest.raises(LeaseLost, match="discarded 2 rows") as raised:
                await writer.flush()
            assert len(raised.value.unwritten) == 2
            await writer.put(rows([4]))
        assert await everything(tq) == [0, 1, 2, 3, 4]
        assert (await tq.find("p")).versions == (0,) * 5


async def test_a_writer_takes_nothing_that_is_made_of_an_old_step(tq, trainer, url):
    await save(tq, url)
    steps = 0
    async with tq.writer("train") as writer:
        async for batch, _ in stream(tq, 1):
            if (steps := steps + 1) == 3:
                await trainer.restore(url, replace=True)
            with suppress(LeaseLost):
                await writer.put(batch)
    assert await rollouts(tq) == [(n, 0) for n in range(4)]


async def test_a_writer_warns_of_discarded_rows_that_no_call_reports(url):
    async with tqasync.open(capacity="10KB") as tq:
        await save(tq, url, seal=False)
        await tq.put("p", rows(range(4, 9)))
        async with tq.writer("p") as writer:
            await writer.put(rows([20]))
            await tq.restore(url, replace=True)
            await tq.seal("p")  # which waits for the writer
            with capture_warnings() as warnings:
                await writer.put({"n": []})
                await warnings.next("discarded 1 row")


async def test_live_ranks_raise_and_resume_from_their_state(tq, url):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", rows(range(8)))
    ranks = [stream(tq, 1, rank=Rank(rank, 2)) for rank in range(2)]

    async def step():
        return [batch["n"].item() for batch, _ in await asyncio.gather(*map(anext, ranks))]

    await step()
    state = ranks[0].state_dict()
    await tq.checkpoint(url)
    assert [await step(), await step()] == [[2, 3], [4, 5]]
    await tq.restore(url, replace=True)
    for rank in ranks:
        with pytest.raises(LeaseLost, match="load the state"):
            await anext(rank)
        await rank.load_state_dict(state)
    assert await step() == [2, 3]


async def test_every_rank_may_call_it_however_late_and_across_a_restart(url, tmp_path, caplog):
    with restartable(tmp_path) as controller:
        async with (
            tqasync.connect(controller.address) as tq,
            tqasync.connect(controller.address) as trainer,
        ):
            await resume_on_every_rank(tq, trainer, url, controller.restart)
    assert caplog.text.count("restore changes nothing") == 2


async def resume_on_every_rank(tq, trainer, url, between):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", rows(range(8)))
    async with stream(tq, 1, rank=Rank(0, 2)) as first:
        await anext(first)
        state = first.state_dict()
    async with stream(tq, 1, rank=Rank(1, 2)) as second:
        await anext(second)
    await tq.checkpoint(url)

    async def resume(client, rank):
        await client.restore(url, replace=True)
        resumed = stream(client, 1, rank=Rank(rank, 2))
        await resumed.load_state_dict(state)
        return resumed, (await anext(resumed))[0]["n"].item()

    for _ in range(2):  # the second time, the job has gone on and is to go back again
        first, early = await resume(tq, 0)
        await tq.put("weights", rows([0]))
        between()
        second, late = await resume(trainer, 1)
        assert (early, late, len(await tq.find("weights"))) == (2, 3, 1)
        assert [(await anext(rank))[0]["n"].item() for rank in (first, second)] == [4, 5]


@pytest.mark.parametrize(("ranks", "leave"), [(2, False), (1, True)])
async def test_a_job_that_fails_in_its_first_step_goes_back_again(tq, trainer, url, ranks, leave):
    await save(tq, url)
    await tq.restore(url, replace=True)
    streams = [stream(tq, 1, rank=Rank(rank, 2)) for rank in range(ranks)]
    for each in streams:
        await anext(each)
    await tq.set_version("p", 1)
    if leave:
        await streams[0].aclose()
    await trainer.restore(url, replace=True)
    assert await trainer.wait_version("p", 0) == 0


async def test_calls_that_overlap_restore_once(tq, trainer, url, monkeypatch):
    await save(tq, url)
    copy_in, copies = CheckpointClient._copy_in, []

    async def wait_for_the_other(*arguments):
        copies.append(asyncio.create_task(trainer.restore(url, replace=True)))
        with pytest.raises(tqasync.Timeout, match="is still restoring"):
            await trainer.restore(url, replace=True, timeout=0.1)
        await copy_in(*arguments)

    monkeypatch.setattr(CheckpointClient, "_copy_in", wait_for_the_other)
    await tq.restore(url, replace=True)
    await copies[0]
    assert len(copies) == 1


async def test_a_restore_that_fails_leaves_the_queue_and_its_work(tq, url, tmp_path, monkeypatch):
    await save(tq, url, range(40))
    [file] = url.iterdir()
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / file.name).write_bytes(file.read_bytes()[:-2000])
    copy_in = CheckpointClient._copy_in

    async def cancel(*arguments):
        await copy_in(*arguments)
        raise asyncio.CancelledError

    async with tqasync.open(capacity="10KB") as small, small.group("train", 0) as group:
        with pytest.raises(Full):
            await small.restore(url, replace=True)
        await group.put(rows([0]))
    async with tq.group("train", 0) as group:
        with pytest.raises(NotFound):
            await tq.restore(tmp_path / "missing", replace=True)
        with pytest.raises(DataLost):
            await tq.restore(tmp_path / "damaged", replace=True)
        with pytest.raises(ConfigError, match="replace must be"):
            await tq.restore(url, replace="no")
        monkeypatch.setattr(CheckpointClient, "_copy_in", cancel)
        with pytest.raises(asyncio.CancelledError):
            await tq.restore(url, replace=True)
        monkeypatch.setattr(CheckpointClient, "_copy_in", copy_in)
        await group.put(rows([0]))
    assert await rollouts(tq) == [(0, 0)]
    await tq.restore(url, replace=True)


async def test_a_feed_goes_on_from_the_checkpoint(tq, trainer, url):
    source = [{"n": n} for n in range(24)]
    seen = []
    async with tq.feed("p", source, tasks=["t"], batch_size=2, ahead=4) as feed:
        async for batch, _ in tq.stream("p", task="t", fields=["n"], batch_size=1):
            seen.append(batch["n"].item())
            if len(seen) == 4:
                await trainer.checkpoint(url)
            elif len(seen) in (12, 33):  # by the second time, the feed has finished
                await trainer.restore(url, replace=True)
                await tq.status()
        await feed.wait()
    assert seen == [*range(12), *range(3, 24), *range(3, 24)]


async def test_a_feed_over_an_iterator_says_that_it_cannot(tq, url):
    async with tq.feed("p", ({"n": n} for n in range(99)), tasks=["t"], batch_size=2, ahead=4):
        await tq.checkpoint(url)
        await tq.restore(url, replace=True)
        with pytest.raises(ProducerFailed, match="cannot rewind"):
            async for _ in tq.stream("p", task="t", fields=["n"], batch_size=1):
                pass


async def test_a_shard_raises_rather_than_skip_to_another_pass(tq, url):
    await tq.checkpoint(url)
    async with tqasync.DatasetManager(tq, {"d": [{"n": n} for n in range(8)]}) as manager:
        batches = aiter(await manager.get_dataset_shard("d", 0, batch_size=2))
        await anext(batches)
        await tq.restore(url, replace=True)
        with pytest.raises(LeaseLost, match="back to a checkpoint"):
            async for _ in batches:
                pass


def test_a_loader_goes_on(url):
    with tqasync.sync.open() as tq:
        tq.declare("p", tasks=["t"])
        tq.put("p", rows(range(6)))
        tq.checkpoint(url)
        dataset = tqasync.StreamingDataset(tq.address, "p", task="t", fields=["n"], batch_size=3)
        with tqasync.StreamingDataLoader(dataset) as loader:
            batches = iter(loader)
            assert [next(batches)[0]["n"][0] for _ in range(2)] == [0, 3]
            tq.restore(url, replace=True)
            assert next(batches)[0]["n"][0] == 0
            assert loader.state_dict()["step"] == 1


def test_a_blocking_worker_goes_on(url):
    with tqasync.sync.open() as tq, tqasync.sync.connect(tq.address) as other:
        tq.declare("p", tasks=["t"])
        tq.put("p", rows(range(3)))
        tq.seal("p")
        tq.checkpoint(url)
        lost = []
        for step, (batch, _) in enumerate(stream(tq, 1)):
            if step == 1:
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(other.restore, url, replace=True).result()
            try:
                tq.put("train", batch)
            except LeaseLost:
                lost.append(step)
        assert (lost, tq.get(tq.find("train"))["n"].tolist()) == ([1], [0, 1, 2])


async def test_a_restarted_controller_keeps_the_restored_queue_and_refuses_old_work(url, tmp_path):
    with restartable(tmp_path) as controller:
        async with (
            proxy_to(controller.address) as proxy,
            tqasync.connect(proxy.address) as worker,
            tqasync.connect(controller.address) as tq,
        ):
            await save(tq, url)
            await tq.put("later", rows(range(20_000), 1))
            prompts = stream(worker, 1)
            await anext(prompts)
            batch, _ = await anext(prompts)
            proxy.losing = "replies"
            await tq.restore(url, replace=True)
            controller.restart()
            proxy.cut()
            with pytest.raises(LeaseLost):
                await worker.put("train", batch)
            assert [batch["n"].item() async for batch, _ in prompts] == [0, 1, 2, 3]
            assert list((await tq.status()).partitions) == ["p"]
            assert await drain(tq) == []

"""`tq.writer`: every row that it takes is committed in order, or handed back in an error."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch.nested import nested_tensor_from_jagged

import tqasync
from tests.backends.conftest import storage  # noqa: F401
from tests.backends.rows import drain, everything, numbers_in, rows, stream
from tests.client.forked import child
from tests.client.simulated_cuda import SimulatedGpus
from tests.client.test_cuda_streams import FORMS, VALUES, Rollout, rows_of
from tests.durable.controllers import restartable
from tests.logs import capture_warnings
from tests.proxy import proxy_to
from tqasync import (
    ConfigError,
    Disconnected,
    Full,
    SchemaError,
    Sealed,
    StreamingDataLoader,
    StreamingDataset,
    Timeout,
)

ROW = 1032  # the bytes of one of `rows`


def unwritten(error):
    return [n for put in error.unwritten for n in put["data"]["n"].tolist()]


async def put_each(writer, numbers, **arguments):
    for n in numbers:
        await writer.put(rows([n]), **arguments)


async def fill(tq, held=0):
    """Fill partition "p", so that a writer's rows stay buffered until the result is cleared."""
    await tq.declare("p", capacity=held + 64 * ROW)
    return await tq.put("p", rows([-1] * 64))


# Writing


async def test_rows_arrive_in_order_though_their_arrays_change_at_once(storage):  # noqa: F811
    async with tqasync.open(**storage) as tq:
        row = rows([0])
        async with tq.writer("p") as writer:
            for n in range(300):
                for name, column in rows([n]).items():
                    row[name][:] = column
                await writer.put(row)
        assert await everything(tq) == list(range(300))


async def test_rows_that_gather_share_a_blob(tmp_path):
    async with tqasync.open(tmp_path) as tq:
        async with tq.writer("p") as writer:
            await put_each(writer, range(200))
        assert len(list(tmp_path.glob("tqasync-*/*-*"))) < 100


async def test_rows_are_committed_while_their_producer_blocks_the_event_loop(shared_memory):
    async with tqasync.open(shared_memory=shared_memory) as tq, tq.writer("p") as writer:
        with tqasync.sync.connect(tq.address) as blocking, stream(blocking, 3) as batches:
            for start in (0, 3):
                await put_each(writer, range(start, start + 3))
                assert numbers_in(next(batches)[0]) == [start, start + 1, start + 2]


async def test_a_loop_of_puts_lets_other_tasks_run(tq):
    other = asyncio.create_task(tq.status())
    async with tq.writer("p", buffer_size="1GB") as writer:
        while not other.done():
            await writer.put(tags=[{}])


def every_kind_of_column():
    """The columns, and a function that then changes each in place."""
    tensors, arrays = torch.arange(6.0).view(2, 3), np.arange(6).reshape(2, 3)
    lists, info = [[1, 2], [3]], [{"image": tensors[0], "calls": [{"n": 1}]}, None]
    values, halves = torch.arange(5), torch.ones(2, dtype=torch.bfloat16)
    jagged = torch.nested.nested_tensor([values[:2], values[2:]], layout=torch.jagged)
    data = {
        "dense": tensors, "strided": tensors.T[:2], "arrays": arrays, "rows": list(arrays),
        "lists": lists, "info": info, "jagged": jagged, "halves": halves, "text": ["a", "é"],
        "nested": {"grad": torch.ones(2, requires_grad=True)}, "pairs": [(1, lists), ()],
        "stack": lazy_stack([TensorDict(a=values[:1]), TensorDict(a=values, b=tensors)]),
    }  # fmt: skip

    def change():
        for array in (tensors, arrays, values, halves, jagged.values(), jagged.offsets()):
            array[:] = 0
        lists[0].clear()
        info[0]["calls"][0]["n"] = 0

    return data, change


async def described(tq, partition):
    meta = await tq.find(partition)
    batch = await tq.get(meta)
    columns = {name: batch.get(name) for name in meta.fields}
    return {
        name: repr(column.unbind() if torch.is_tensor(column) else column.tolist())
        for name, column in columns.items()
    }


async def test_any_column_is_copied_and_comes_back_as_from_a_plain_put(tq):
    data, change = every_kind_of_column()
    await tq.put("plain", data)
    blocker = await fill(tq)
    async with tq.writer("p") as writer:
        await writer.put(rows([0]), keys=["ahead"])
        await writer.put(data, keys=["a", "b"])
        change()
        await tq.clear(blocker)
    await tq.clear(await tq.find("p", keys=["ahead"]))
    assert await described(tq, "p") == await described(tq, "plain")


async def test_keys_tags_groups_and_versions_are_kept_and_the_later_key_wins(tq):
    async with tq.writer("p") as writer:
        for n in range(12):
            tags, key = [{"n": n}], n % 8
            await writer.put(
                rows([n]), keys=[str(key)], tags=tags, groups=[key // 2], group_size=2, version=n
            )
            tags[0].clear()
    meta, expected = await tq.find("p"), [8, 9, 10, 11, 4, 5, 6, 7]
    assert await everything(tq) == [tags["n"] for tags in meta.tags] == expected
    assert (meta.groups, meta.versions) == ((0, 0, 1, 1, 2, 2, 3, 3), tuple(expected))


async def test_rows_may_widen_a_field_and_bring_other_fields(tq):
    values = [True, 1, 2, 0.5, 3, None, "a", 4]
    async with tq.writer("p") as writer:
        for value in values:
            await writer.put({"x": [value]} if value else {"x": [value], "y": [1]})
    assert (await tq.get(await tq.find("p"))).get("x").tolist() == values
    assert len(await tq.find("p", fields=["y"])) == 1


@pytest.mark.parametrize(
    "columns",
    [
        [torch.arange(6).view(n, -1) for n in (1, 2, 3, 1)] + [torch.arange(0).view(2, 0)],
        [torch.arange(12).view(2, n, -1)[..., :2] for n in (1, 3, 2)],
        [torch.ones(1, 2), torch.ones(2, 2, dtype=torch.float16), np.ones((1, 3), ">f4")],
        [[[1, 2]], [[3], []], [torch.arange(2)], [[0.5]], [[4]]],
        [np.full((1, n), 2**63, np.ulonglong) for n in (1, 2, 3)],
        [torch.ones(1, n, requires_grad=True) * n for n in (1, 2, 3)],
        [nested_tensor_from_jagged(torch.arange(9), torch.tensor([n, 4, 7])) for n in (0, 1, 4)],
    ],
)
async def test_puts_that_are_committed_together_mean_what_they_do_alone(tq, columns):
    await tq.declare("plain", ragged=["ids"])
    await tq.declare("p", ragged=["ids"])
    for partition in ("p", "plain"):
        await tq.put(partition, {"ids": columns[0]})
    blocker = await fill(tq, held=(await tq.status()).partitions["p"].bytes)
    async with tq.writer("p") as writer:
        await writer.put(rows([0]), keys=["ahead"])
        for column in columns:
            await tq.put("plain", {"ids": column})
            await writer.put({"ids": column})
        await tq.clear(blocker)
    await tq.clear(await tq.find("p", keys=["ahead"]))
    assert await described(tq, "p") == await described(tq, "plain")


async def test_a_tensor_stays_one_in_a_field_of_objects_and_in_an_error(tq):
    await tq.declare("p", dtypes={"x": object})
    async with tq.writer("p") as writer:
        for _ in range(3):
            await writer.put({"x": torch.ones(1, 2)})
        await tq.seal("p")
        await writer.put({"x": torch.ones(1, 2)})
        with pytest.raises(Sealed) as raised:
            await writer.flush()
    values = [*(await tq.get(await tq.find("p")))["x"], raised.value.unwritten[0]["data"]["x"]]
    assert list(map(type, values)) == [torch.Tensor] * 4


async def test_a_buffered_row_fits_a_field_that_another_has_widened_since(tq):
    first = await tq.put("p", {"score": [0.5]})
    blocker = await tq.put("p", rows([-1] * 63))
    await tq.declare("p", capacity=63 * ROW + 4)
    with capture_warnings() as warnings:
        async with tq.writer("p") as writer:
            await writer.put({"score": [0.1]})
            await warnings.next("a put is waiting")
            await tq.update(first, {"score": [None]})
            await tq.clear(blocker)
    assert (await tq.get(await tq.find("p"))).get("score").tolist() == [None, 0.1]


async def test_tasks_share_a_writer_and_each_keeps_its_order(tq):
    await tq.declare("p", tasks=["t"], capacity=24 * ROW)

    async def produce():
        async with tq.writer("p", buffer_size=16 * ROW) as writer:
            await asyncio.gather(*(put_each(writer, range(n, 120, 4)) for n in range(4)))
        await tq.seal("p")

    _, received = await asyncio.gather(produce(), drain(tq))
    for task in range(4):
        assert [n for n in received if n % 4 == task] == list(range(task, 120, 4))


async def test_a_row_larger_than_the_buffer_is_written_in_its_turn(tq):
    large = torch.ones(1, 2 << 20)
    async with tq.writer("p", buffer_size=1) as writer:
        await asyncio.gather(writer.put({"n": [0], "large": large}), writer.put({"n": [1]}))
        large.zero_()
    meta = await tq.find("p")
    assert (await tq.get(meta))["n"].tolist() == [0, 1]
    assert (await tq.get(meta[0]))["large"].all()


# Waiting


async def test_a_put_waits_aloud_while_the_buffer_is_full_and_a_cancelled_one_adds_nothing():
    async with tqasync.open(warn_after=0.02) as tq:
        blocker = await fill(tq)
        with capture_warnings() as warnings:
            async with tq.writer("p", buffer_size=1) as writer:
                await writer.put(rows([0]))
                calls = [writer.put(rows([1])), writer.flush(), writer.put(rows([2]))]
                put, flush, later = map(asyncio.create_task, calls)
                assert "no room" in await warnings.next("waiting for")
                assert put.cancel()
                assert flush.cancel()
                await tq.clear(blocker)
                await later
        assert await everything(tq) == [0, 2]


async def test_a_timeout_says_why_and_the_rows_that_fit_are_written(tq):
    await tq.declare("p", tasks=["t"], capacity=5 * ROW)
    with pytest.raises(Timeout, match="no room") as raised:
        async with tq.writer("p", timeout=0.02) as writer:
            await asyncio.gather(*(writer.put(rows([n])) for n in range(9)))
    assert (await everything(tq), unwritten(raised.value)) == ([0, 1, 2, 3, 4], [5, 6, 7, 8])


# Refusals


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        (SchemaError, {"data": rows([5], width=3)}),
        (SchemaError, {"data": rows([5]), "groups": ["g"], "group_size": 3}),
        (Full, {"data": rows([5] * 65), "groups": [5] * 65, "group_size": 65}),
    ],
)
async def test_a_refusal_hands_back_the_faulty_put_and_all_after_it(tq, kind, fault):
    blocker = await fill(tq)
    async with tq.writer("p") as writer:
        await writer.put(rows([0]), groups=["g"], group_size=2)
        for n in range(1, 9):
            usual = {"data": rows([n]), "groups": [n], "group_size": 3, "tags": [{"n": n}]}
            await writer.put(**fault if n == 5 else usual | {"keys": [str(n)]})
        await tq.clear(blocker)
        with pytest.raises(kind, match="this error's `unwritten` holds the") as first:
            await writer.flush()
        with pytest.raises(kind) as second:
            await writer.put(rows([9]))
        with pytest.raises(kind, match="an earlier error holds the rows"):
            await writer.flush()
    assert await everything(tq) == [0, 1, 2, 3, 4]
    refused, *later = pickle.loads(pickle.dumps(first.value)).unwritten
    assert np.array_equal(refused["data"]["x"], fault["data"]["x"])
    async with tq.writer("p") as writer:
        for arguments in (*later, *second.value.unwritten):
            await writer.put(**arguments)
    assert await everything(tq) == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    meta = await tq.find("p", keys=["6"])
    assert (meta.tags, meta.groups) == (({"n": 6},), (6,))


async def test_tasks_that_meet_a_seal_are_handed_each_unwritten_row_once(tq):
    given = []

    async def produce(writer):
        try:
            while True:
                given.append(len(given))
                await writer.put(rows(given[-1:]))
        except Sealed as error:
            return unwritten(error)

    async with tq.writer("p", buffer_size=8 * ROW) as writer:
        producers = asyncio.gather(*(produce(writer) for _ in range(3)))
        await anext(stream(tq))
        await tq.seal("p", force=True)
        handed_back = [n for numbers in await producers for n in numbers]
    assert sorted(await everything(tq) + handed_back) == given


async def test_a_wrong_argument_fails_only_its_own_put(tq):
    cycle = []
    cycle.append(cycle)
    async with tq.writer("p") as writer:
        for data, message in [
            ({"x": [threading.Lock()]}, "field 'x'"),
            ({"x": [cycle]}, "holds itself"),
            ({"x": torch.ones(1, 1).to_sparse()}, "sparse"),
            ({"x": [1], "y": [1, 2]}, "same length"),
        ]:
            with pytest.raises(SchemaError, match=message):
                await writer.put(data)
        with pytest.raises(ConfigError, match="version"):
            await writer.put(rows([0]), version=-1)
        await writer.put(rows([1]))
    assert await everything(tq) == [1]
    with pytest.raises(ConfigError, match="not a size"):
        tq.writer("p", buffer_size=0)


BROADCAST = torch.ones(1).expand(1, 1 << 40)


@pytest.mark.parametrize("column", [BROADCAST, BROADCAST.numpy(), [{"in": BROADCAST}]])
async def test_a_put_that_can_never_fit_is_refused_before_it_is_copied(tq, column):
    async with tq.writer("p") as writer:
        with pytest.raises(Full, match="can never fit"):
            await writer.put({"huge": column})
        await writer.put(rows([0]))
    with tqasync.sync.connect(tq.address) as blocking, blocking.writer("p") as writer:
        with pytest.raises(Full, match="can never fit"):
            writer.put({"huge": column})
        writer.put(rows([1]))
    assert await everything(tq) == [0, 1]


async def test_a_put_that_fits_once_it_is_converted_is_taken(tq):
    await tq.declare("p", capacity="2MB", dtypes={"x": torch.uint8})
    async with tq.writer("p") as writer:
        await writer.put({"x": torch.ones(1, 1 << 20, dtype=torch.int64)})
    assert (await tq.get(await tq.find("p")))["x"].sum() == 1 << 20


async def test_a_writer_takes_rows_only_inside_its_one_block(tq):
    writer = tq.writer("p")
    with pytest.raises(ConfigError, match="only inside"):
        await writer.flush()
    async with writer:
        pass
    with pytest.raises(ConfigError, match="only inside"):
        await writer.put(rows([0]))
    with pytest.raises(ConfigError, match="entered before"):
        await writer.__aenter__()
    assert not (await tq.status()).partitions


# Leaving


@pytest.mark.parametrize("ending", ["exception", "cancelled block", "cancelled exit"])
async def test_a_block_that_fails_commits_what_has_room_and_reports_the_rest(tq, ending):
    await tq.declare("p", capacity=3 * ROW)
    writer = tq.writer("p")

    async def produce():
        async with writer:
            await put_each(writer, range(5))
            if ending == "exception":
                raise ZeroDivisionError
            if ending == "cancelled block":
                await asyncio.Event().wait()

    with capture_warnings() as warnings:
        producer = asyncio.create_task(produce())
        if ending != "exception":
            await warnings.next("a put is waiting")
            producer.cancel()
        with pytest.raises(ZeroDivisionError if ending == "exception" else asyncio.CancelledError):
            await producer
        await warnings.next("has not written 2 rows")
    with pytest.raises(Timeout, match="no room") as raised:
        await writer.flush()
    assert (await everything(tq), unwritten(raised.value)) == ([0, 1, 2], [3, 4])


async def test_a_seal_waits_for_the_buffered_rows(tq):
    blocker = await fill(tq)
    async with tq.writer("p") as writer:
        await put_each(writer, range(3))
        with pytest.raises(Timeout, match="before sealing"):
            await tq.seal("p", timeout=0.01)
        await asyncio.gather(tq.seal("p"), tq.clear(blocker))
    assert await drain(tq) == [0, 1, 2]


async def test_a_seal_does_not_pass_refused_rows_off_as_the_end(tq):
    async with tq.writer("p") as writer:
        await writer.put(rows([0]))
        await writer.put(rows([1], width=3))
        with pytest.raises(SchemaError, match="the writer of partition 'p' has failed"):
            await tq.seal("p")
        with pytest.raises(SchemaError):
            await writer.flush()
        await tq.put("p", rows([1]))
        await tq.seal("p")
    assert await drain(tq) == [0, 1]


async def test_closing_the_queue_commits_what_has_room_and_the_exit_raises_the_rest(tq):
    await tq.declare("p", capacity=3 * ROW)
    threads = set(threading.enumerate())
    own = await tqasync.connect(tq.address)
    writer = await own.writer("p").__aenter__()
    await put_each(writer, range(5))
    with capture_warnings() as warnings:
        await own.aclose()
        await warnings.next("has not written 2 rows, and its queue was closed")
    with pytest.raises(tqasync.Error) as raised:
        await writer.__aexit__(None, None, None)
    assert (await everything(tq), unwritten(raised.value)) == ([0, 1, 2], [3, 4])
    assert not [each for each in set(threading.enumerate()) - threads if "tqasync" in each.name]
    with pytest.raises(Disconnected, match="closed"):
        await own.writer("p").__aenter__()


# Acks


async def put_in_the_body(batches, work):
    async for item in batches:
        await work(*item)


async def put_in_tasks(batches, work):
    async for item in batches:
        await asyncio.create_task(work(*item))


async def step_in_tasks(batches, work):
    """As `asyncio.wait_for(anext(batches), ...)` does before Python 3.12."""
    while item := await asyncio.ensure_future(anext(batches, None)):
        await work(*item)


async def put_in_a_worker(batches, work):
    async def serve():
        while item := await pending.get():
            await work(*item)

    pending = asyncio.Queue()
    worker = asyncio.create_task(serve())
    async for item in batches:
        pending.put_nowait(item)
    pending.put_nowait(None)
    await worker


@pytest.mark.parametrize(
    ("ack", "loop"),
    [
        *product(["auto", "manual"], [put_in_the_body, put_in_tasks, step_in_tasks]),
        ("manual", put_in_a_worker),
    ],
)
async def test_an_ack_waits_for_the_buffered_outputs_of_its_step(ack, loop):
    async def stage():
        async def work(batch, meta):
            await put_each(writer, batch["n"].tolist())
            if ack == "manual":
                await tq.ack(meta)

        options = {"task": "t", "fields": ["n"], "batch_size": 2, "ack": ack}
        async with tq.writer("p") as writer, tq.stream("in", **options) as batches:
            await loop(batches, work)

    async with tqasync.open(warn_after=0.02) as tq:
        await tq.declare("in", tasks=["t"])
        await tq.put("in", rows(range(4)))
        await tq.seal("in")
        blocker = await fill(tq)
        with capture_warnings() as warnings:
            running = asyncio.create_task(stage())
            await warnings.next("before acking")
        assert len(await tq.find("in")) == 4
        await tq.clear(blocker)
        await running
        assert (await everything(tq), len(await tq.find("in"))) == ([0, 1, 2, 3], 0)


@pytest.mark.parametrize("ack", ["auto", "manual"])
@pytest.mark.parametrize("in_a_task", [False, True])
async def test_an_ack_does_not_wait_for_the_puts_of_its_input(tq, ack, in_a_task):
    await tq.declare("p", tasks=["t"], capacity=4 * ROW)
    await tq.put("p", rows([-1, -1]))
    async with stream(tq, 2) as earlier:  # whose last step is over, and has no further outputs
        await anext(earlier)
    async with tq.writer("p") as writer:
        if not in_a_task:
            await put_each(writer, range(12))
        seen = []
        async with stream(tq, 2, max_steps=6, ack=ack) as batches:
            if in_a_task:
                await asyncio.create_task(put_each(writer, range(12)))
            async for batch, meta in batches:
                seen += batch["n"].tolist()
                if ack == "manual":
                    await tq.ack(meta)
    assert seen == list(range(12))


async def test_a_step_whose_outputs_are_refused_is_delivered_again(tq):
    await tq.put("p", rows(range(2)))
    await tq.seal("p")
    await tq.seal("out")

    async def stage():
        async with tq.writer("out") as writer, stream(tq, 2) as batches:
            async for batch, _ in batches:
                await writer.put(batch)

    with pytest.raises(Sealed):
        await stage()
    assert await drain(tq) == [0, 1]


# Versions


async def test_a_buffered_row_has_the_version_of_the_time_of_its_put(tq):
    await tq.set_version("p", 1)
    await tq.put("p", tags=[{}], keys=["old"])
    await tq.declare("p", capacity=64 * ROW)
    blocker = await tq.put("p", rows([-1] * 63))
    await tq.set_version("p", 2)
    async with tq.writer("p") as writer:
        await writer.put(rows([0]), keys=["a"])
        await tq.set_version("p", 3)
        await writer.put(rows([1, 2]), keys=["old", "b"])
        await tq.set_version("p", 4)
        await tq.clear(blocker)
    assert (await tq.find("p", keys=["old", "a", "b"])).versions == (1, 2, 3)


async def put_until_the_version_is(version, tq, writer):
    while True:
        await writer.put(rows([0]))
        await writer.flush()
        if (await tq.find("p")).versions[-1] == version:
            return


async def test_a_writer_follows_the_versions_that_others_set_and_a_deletion(tq):
    async with tqasync.connect(tq.address) as own, own.writer("p") as writer:
        await tq.set_version("p", 5)
        await put_until_the_version_is(5, tq, writer)
        await tq.delete("p")
        await writer.put(rows([0]))
        await writer.flush()
        assert (await tq.find("p")).versions == (0,)
        await tq.set_version("p", 1)
        await put_until_the_version_is(1, tq, writer)


async def test_a_writer_follows_the_version_of_a_restore(tq, tmp_path):
    await tq.set_version("p", 7)
    await tq.checkpoint(tmp_path)
    await tq.delete("p")
    async with tq.writer("p") as writer:
        await tq.restore(tmp_path)
        await put_until_the_version_is(7, tq, writer)


# Failures


async def test_a_commit_whose_answer_is_lost_in_a_restart_happens_once(tmp_path):
    with restartable(tmp_path) as controller:
        async with proxy_to(controller.address) as proxy, tqasync.connect(proxy.address) as tq:
            async with tq.writer("p") as writer:
                await put_each(writer, range(2))
                await writer.flush()
                proxy.losing = "replies"
                await put_each(writer, range(2, 20))
                await proxy.lost.wait()
                controller.restart()
                proxy.cut()
            assert await everything(tq) == list(range(20))


async def test_a_lost_controller_is_raised_with_the_rows_and_says_which_are_in_doubt(tq):
    async with (
        proxy_to(tq.address) as proxy,
        tqasync.connect(proxy.address, reconnect_timeout=0.01) as own,
        own.writer("p") as writer,
    ):
        await put_each(writer, range(2))
        await writer.flush()
        proxy.losing = "replies"
        await writer.put(rows([2]))
        await proxy.lost.wait()
        await writer.put(rows([3]))
        proxy.refusing = True
        proxy.cut()
        with pytest.raises(Disconnected, match="first 1 may have been committed") as raised:
            await writer.flush()
    assert unwritten(raised.value) == [2, 3]


# CUDA


async def test_a_put_follows_the_callers_cuda_stream_and_never_waits_on_the_loop(tq, monkeypatch):
    gpus = SimulatedGpus(monkeypatch)
    with gpus.side_stream(1):
        for partition, form in FORMS.items():
            async with tq.writer(partition) as writer:
                await writer.put(form(gpus.compute(VALUES, 1)))
            assert rows_of((await tq.get(await tq.find(partition)))["x"]) == VALUES
    assert threading.current_thread() not in gpus.waiting_threads


def test_a_blocking_put_follows_the_callers_cuda_stream(monkeypatch):
    gpus = SimulatedGpus(monkeypatch)
    forms = FORMS | {"pickled": lambda tensor: {"x": list(map(Rollout, tensor))}}
    with tqasync.sync.open(allow_pickle=True) as tq, gpus.side_stream(1):
        for partition, form in forms.items():
            with tq.writer(partition) as writer:
                writer.put(form(gpus.compute(VALUES, 1)))
            assert rows_of(tq.get(tq.find(partition))["x"]) == VALUES


# The blocking twin


def test_threads_share_a_blocking_writer_that_makes_them_wait():
    def produce(first):
        for n in range(first, 90, 3):
            writer.put(rows([n]))

    with tqasync.sync.open() as tq, ThreadPoolExecutor() as threads:
        tq.declare("p", tasks=["t"], capacity=24 * ROW)
        received = threads.submit(lambda: [n for b, _ in stream(tq) for n in numbers_in(b)])
        with tq.writer("p", buffer_size=8 * ROW) as writer:
            list(threads.map(produce, range(3)))
            tq.seal("p")
        for first in range(3):
            assert [n for n in received.result() if n % 3 == first] == list(range(first, 90, 3))


@pytest.mark.parametrize("has_loader", [False, True])
def test_a_blocking_stage_acks_no_step_whose_outputs_are_refused(has_loader):
    def stage():
        dataset = StreamingDataset(tq.address, "p", task="t", fields=["n", "x"], batch_size=2)
        batches = StreamingDataLoader(dataset) if has_loader else stream(tq, 2)
        with tq.writer("out") as writer, batches:
            for batch, _ in batches:
                writer.put(batch)

    with tqasync.sync.open() as tq:
        tq.put("p", rows(range(2)))
        tq.seal("p")
        tq.seal("out")
        with pytest.raises(Sealed):
            stage()
        assert [numbers_in(batch) for batch, _ in stream(tq)] == [[0, 1]]


def test_a_blocking_writer_hands_back_its_rows_after_its_queue_has_closed():
    with tqasync.sync.open(capacity="1MB") as tq:
        tq.declare("p", capacity=ROW)
        writer = tq.writer("p").__enter__()
        for n in range(3):
            writer.put(rows([n]))
    with pytest.raises(tqasync.Error) as raised:
        writer.flush()
    assert unwritten(raised.value) == [1, 2]


def _use_inherited(pipe, writer):
    with pytest.raises(ConfigError, match="connect again"):
        writer.put(rows([9]))
    with pytest.raises(ConfigError, match="connect again"):
        writer.flush()
    writer.__exit__(None, None, None)
    pipe.send("refused")


def test_a_forked_child_neither_uses_a_writer_nor_repeats_its_rows():
    with tqasync.sync.open() as tq:
        tq.declare("p", capacity=ROW)
        blocker = tq.put("p", rows([0]))
        with tq.writer("p") as writer:
            writer.put(rows([1]))
            with child(_use_inherited, writer) as forked:
                assert forked.hear() == "refused"
            tq.clear(blocker)
        assert numbers_in(tq.get(tq.find("p"))) == [1]

"""A controller with a `state_dir` is killed, and its clients go on with the next one."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import pytest

import tqasync
from tests.backends.rows import drain, everything, numbers_in, rows, stream
from tests.client.forked import child, say_and_hang
from tests.durable.controllers import restartable
from tests.logs import capture_warnings
from tests.proxy import proxy_to
from tests.server.test_units import unit_process
from tqasync import ConfigError, DataLost, Disconnected, Rank, Timeout


async def take(batches):
    batch, meta = await anext(batches)
    return numbers_in(batch), meta


async def test_rows_tags_versions_and_seals_outlast_a_kill(controller):
    address = controller.address
    async with tqasync.connect(address) as tq:
        await tq.set_version("p", 3)
        meta = await tq.put("p", rows(range(4)), keys=list("abcd"), tags=[{"k": 1}] * 4)
        await tq.update(meta[:1], tags=[{"more": True}])
        await tq.clear(meta[3:])
        await tq.seal("p")
        controller.restart()
        assert controller.address == address
        assert numbers_in(await tq.get(meta[:3])) == [0, 1, 2]
    async with tqasync.connect(address) as tq:
        found = await tq.find("p")
        assert (found.keys, found.versions) == (("a", "b", "c"), (3, 3, 3))
        assert found.tags[0] == {"k": 1, "more": True}
        assert await drain(tq) == [0, 1, 2]
        assert (await tq.put("q", rows([9]))).ids == (4,)


async def test_an_evicted_rank_may_publish_its_steps_version_after_a_kill(controller):
    how = {"task": "t", "fields": ["n"], "batch_size": 1, "rank": Rank(0, 2)}
    async with tqasync.connect(controller.address) as own, tqasync.connect(own.address) as other:
        await own.put("p", rows(range(6)))
        evicted = own.stream("p", **how)
        await anext(evicted)
        async with other.stream("p", **how):  # which takes its rank
            await other.set_version("p", 3)
        for _ in range(2):  # from the journal's facts, and then from its snapshot
            controller.restart()
            await own.set_version("p", 1)
        with pytest.raises(tqasync.LeaseLost):
            await anext(evicted)


async def test_a_widened_field_outlasts_a_kill_and_widens_again(controller):
    values = [True, 2**24 + 1, 0.5, None]
    async with tqasync.connect(controller.address) as tq:
        for count, value in enumerate(values, 1):
            await tq.put("p", {"x": [value]})
            controller.restart()
            column = (await tq.get(await tq.find("p"))).get("x")
            assert column.tolist() == values[:count]


async def test_waiting_calls_complete_after_a_restart(controller):
    async with tqasync.connect(controller.address) as tq:
        await tq.declare("full", capacity=2000)
        blocker = await tq.put("full", rows([0]))
        calls = [
            asyncio.create_task(call)
            for call in (drain(tq), tq.put("full", rows([1])), tq.wait_version("v", 1))
        ]
        with capture_warnings() as warnings:
            await warnings.next("a put is waiting")
            controller.kill()
            await warnings.next("waiting up to 60 s for it to restart")
        controller.start()
        await tq.put("p", rows(range(3)))
        await tq.seal("p")
        await tq.clear(blocker)
        await tq.set_version("v", 1)
        streamed, meta, version = await asyncio.gather(*calls)
        assert (streamed, numbers_in(await tq.get(meta)), version) == ([0, 1, 2], [1], 1)


async def test_a_wait_still_times_out_with_its_reason(controller):
    async with tqasync.connect(controller.address) as tq:
        waiting = asyncio.create_task(tq.wait_version("p", 1, timeout=0.5))
        await asyncio.sleep(0)
        await tq.status()
        controller.restart()
        with pytest.raises(Timeout, match="nobody has called set_version"):
            await waiting


@pytest.mark.parametrize("losing", ["requests", "replies"])
@pytest.mark.parametrize("restarts", [1, 2])
async def test_a_put_that_consumes_happens_once(controller, losing, restarts):
    async with proxy_to(controller.address) as proxy, tqasync.connect(proxy.address) as tq:
        await tq.put("p", rows(range(4)))
        await tq.seal("p")
        async with stream(tq, 2) as batches:
            numbers, meta = await take(batches)
            proxy.losing = losing
            putting = asyncio.create_task(tq.put("out", rows(numbers), consumes=meta))
            await proxy.lost.wait()
            for _ in range(restarts):
                controller.restart()
            proxy.cut()
            assert (await putting).ids == (4, 5)
            assert [numbers_in(batch) async for batch, _ in batches] == [[2, 3]]
        assert (await tq.status()).partitions["out"].rows == 2


async def test_a_put_happens_once_though_nothing_was_heard_since_an_earlier_restart(controller):
    async with proxy_to(controller.address) as proxy, tqasync.connect(proxy.address) as tq:
        connection = tq._client.connection
        await tq.put("p", rows([0]))
        reconnected, start_over = asyncio.Event(), connection.channel.reset
        connection.channel.reset = lambda *how: (start_over(*how), reconnected.set())
        controller.restart()
        await reconnected.wait()
        proxy.losing = "replies"
        putting = asyncio.create_task(tq.put("p", rows([1])))
        await proxy.lost.wait()
        controller.restart()
        proxy.cut()
        assert (await putting).ids == (1,)
        assert await everything(tq) == [0, 1]


async def test_a_feed_without_a_key_is_not_taken_for_one_from_before_the_restart(controller):
    async def feed(tq, numbers):
        async with tq.feed("p", [{"n": n} for n in numbers]) as feeding:
            await feeding.wait()

    async with tqasync.connect(controller.address) as tq:
        await tq.declare("p", producers=2)
        await feed(tq, [0, 1])
        controller.restart()
        await feed(tq, [2, 3])
        assert (await tq.get(await tq.find("p")))["n"].tolist() == [0, 1, 2, 3]


async def test_a_step_whose_beginning_was_not_heard_is_yielded_once(controller):
    async with (
        proxy_to(controller.address) as proxy,
        tqasync.connect(proxy.address) as tq,
        stream(tq, 2, prefetch=0) as batches,
    ):
        await tq.put("p", rows(range(6)))
        await tq.seal("p")
        assert (await take(batches))[0] == [0, 1]
        proxy.losing = "replies"
        taking = asyncio.create_task(take(batches))
        await proxy.lost.wait()
        controller.restart()
        proxy.cut()
        numbers, meta = await taking
        assert (numbers, meta.step) == ([2, 3], 1)
        assert [numbers_in(batch) async for batch, _ in batches] == [[4, 5]]


async def test_an_ack_that_the_last_controller_never_read_is_sent_again(controller):
    async with tqasync.connect(controller.address) as tq:
        await tq.declare("p", tasks=["t"])
        await tq.put("p", rows(range(8)))
        await tq.seal("p")
        async with stream(tq, 4, micro_batch_size=2, ack_lag=1) as batches:
            seen = [(await take(batches))[0] for _ in range(3)]
            controller.freeze()
            seen.append((await take(batches))[0])  # acks the first step, and needs no answer
            controller.restart()
            assert (await tq.status()).partitions["p"].tasks["t"].done == 4
        assert seen == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("sampler", "options"),
    [("fifo", {}), ("shuffle", {"seed": 3}), ("priority", {"max_times_sampled": 3})],
)
async def test_ranks_get_the_steps_of_an_unbroken_run(controller, sampler, options):
    async def run(tq, task, interrupt):
        steps = []
        async with AsyncExitStack() as stack:
            arguments = {"fields": ["n", "x"], "sampler": sampler, "sampler_options": options}
            ranks = [
                tq.stream("p", task=task, batch_size=3, rank=Rank(rank, 2), **arguments)
                for rank in (0, 1)
            ]
            first, second = [await stack.enter_async_context(rank) for rank in ranks]
            async for batch, meta in first:
                if meta.step in (1, 3):
                    interrupt()
                steps.append(numbers_in(batch) + (await take(second))[0])
            assert await anext(second, None) is None
        return steps

    async with tqasync.connect(controller.address) as tq:
        await tq.put("p", rows(range(36)), tags=[{"priority": 1 + n % 5} for n in range(36)])
        await tq.seal("p")
        broken = await run(tq, "broken", controller.restart)
        assert broken == await run(tq, "unbroken", lambda: None)
        counts = Counter(n for step in broken for n in step)
        assert counts == dict.fromkeys(range(36), options.get("max_times_sampled", 1))


async def test_an_open_group_can_be_completed_after_a_restart(controller):
    async with tqasync.connect(controller.address) as tq:
        await tq.put("prompts", rows([0]))
        prompts = tq.stream("prompts", task="r", fields=["n"], batch_size=1, ack="manual")
        async with prompts:
            _, prompt = await anext(prompts)
            async with tq.group("p", "g", consumes=prompt) as group:
                await group.put(rows([1]))
                controller.restart()
                await group.put(rows([2]))
        await tq.seal("p")
        assert await drain(tq, 1, sampler="group") == [1, 2]
        assert (await tq.status()).partitions["prompts"].tasks["r"].done == 1


def hold_a_step(pipe, address):
    with tqasync.sync.connect(address) as tq, stream(tq, 2) as batches:
        say_and_hang(pipe, numbers_in(next(batches)[0]))


async def test_rows_of_a_client_that_died_with_the_controller_go_to_another(controller):
    with tqasync.sync.connect(controller.address) as tq:
        tq.put("p", rows(range(4)))
        tq.seal("p")
    with child(hold_a_step, controller.address) as consumer:
        assert consumer.hear() == [0, 1]
        controller.kill()
    controller.start()
    async with tqasync.connect(controller.address) as tq:
        assert sorted(await drain(tq, 2, timeout=30)) == [0, 1, 2, 3]


async def test_a_client_gives_up_after_its_reconnect_timeout(controller):
    async with tqasync.connect(controller.address, reconnect_timeout=0.1) as tq:
        controller.kill()
        with pytest.raises(Disconnected, match="lost the controller"):
            await tq.status()


async def test_rows_in_the_controllers_own_memory_are_reported_lost(tmp_path, shared_memory):
    with restartable(tmp_path, storage="memory://") as controller:
        async with tqasync.connect(controller.address, shared_memory=shared_memory) as tq:
            in_memory = await tq.put("p", rows([0, 1]), keys=["a", "b"])
            controller.restart()
            await tq.put("p", rows([2]), keys=["c"])
            await tq.seal("p")
            with pytest.raises(DataLost) as raised:
                await drain(tq)
            assert (raised.value.ids, raised.value.keys) == (in_memory.ids, ("a", "b"))
            lost = await tq.find("p", lost=True)
            assert lost.ids == in_memory.ids
            await tq.put("p", rows([0]), keys=["a"])
            await tq.clear(lost[1:])
            assert sorted(await drain(tq)) == [0, 2]


async def test_a_unit_keeps_its_rows_through_a_restart(tmp_path):
    with restartable(tmp_path, storage="memory://", capacity="1MB") as controller:
        async with unit_process(controller.address), tqasync.connect(controller.address) as tq:
            await tq.put("p", rows(range(3)))
            controller.restart()
            await tq.put("p", rows([3]))
            assert (await tq.status()).capacity == 5 << 20
            async with tqasync.connect(controller.address) as newcomer:
                assert await everything(newcomer) == [0, 1, 2, 3]


async def test_a_full_disk_stops_the_controller_and_loses_nothing(tmp_path):
    with restartable(tmp_path) as controller:
        await fill_the_journal(controller, lambda: controller.limit_files_to(200_000), "disk")


@pytest.mark.server
async def test_a_full_file_system_stops_the_controller_and_loses_nothing(tmp_path, small_disk):
    with restartable(tmp_path, state_dir=small_disk) as controller:
        ballast = small_disk / "ballast"
        fill = lambda: ballast.write_bytes(bytes(1_800_000))  # noqa: E731
        await fill_the_journal(controller, fill, "is full", ballast.unlink)


async def fill_the_journal(controller, exhaust_disk, reason, free_disk=lambda: None):
    acknowledged = []

    async def put_for_ever(tq):
        while True:
            await tq.put("p", rows([len(acknowledged)]))
            acknowledged.append(len(acknowledged))

    async with tqasync.connect(controller.address) as tq:
        exhaust_disk()
        with pytest.raises(Disconnected, match=f"could not write its journal.*{reason}"):
            await put_for_ever(tq)
    controller.kill()
    free_disk()
    controller.start()
    async with tqasync.connect(controller.address) as tq:
        assert await everything(tq) == acknowledged
        assert acknowledged


async def test_a_second_controller_on_the_folder_is_refused(controller):
    with pytest.raises(ConfigError, match="another controller is using state_dir"):
        await tqasync.open(**controller.settings)
    async with tqasync.connect(controller.address) as tq:
        assert (await tq.put("p", rows([0]))).ids == (0,)


async def test_a_step_that_one_replica_acked_before_a_restart_can_be_cleared(controller):
    def replica(number):
        rank = Rank(0, 1, replica=number, replicas=2)
        how = {"fields": ["n"], "batch_size": 1, "sampler": "group", "ack": "manual"}
        return tq.stream("p", task="t", rank=rank, **how)

    async with tqasync.connect(controller.address) as tq:
        meta = await tq.put("p", rows(range(4)), groups=[0, 0, 1, 1], group_size=2)
        async with replica(0):
            async with replica(1) as ahead:
                await tq.ack((await anext(ahead))[1])
            controller.restart()
            async with replica(1):
                await tq.clear(meta)
                assert (await tq.status()).partitions["p"].rows == 0

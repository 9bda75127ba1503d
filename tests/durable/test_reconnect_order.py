"""What a job gets does not depend on which of its clients is the first to reconnect."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import pytest

import tqasync
from tests.controller.driver import GRACE, Driver
from tests.durable.controllers import restartable
from tests.proxy import proxy_to
from tests.rl import messages
from tqasync import ConfigError, LeaseLost, NotFound, ProducerFailed, Rank
from tqasync import _wire as wire
from tqasync._controller.state.incremental_work import SLICE

TASK = ("train", "update", 0)
ROWS = [{"n": n} for n in range(40)]


@pytest.fixture
def controller(tmp_path):
    with restartable(tmp_path, grace=60) as running:
        yield running


@pytest.fixture
async def clients(controller):
    """A client, another, and the proxy through which the second connects."""
    async with (
        proxy_to(controller.address) as proxy,
        tqasync.connect(controller.address) as near,
        tqasync.connect(proxy.address) as far,
    ):
        yield near, far, proxy


def cut_off(proxy):
    proxy.refusing = True
    proxy.cut()


def ranked(tq, rank):
    return tq.stream("p", task="t", fields=["x"], batch_size=1, rank=Rank(rank, 2))


async def step_of(stream):
    return (await anext(stream))[1].step


async def saved_states(tq):
    """The states after each of three steps."""
    await tq.put("p", {"x": list(range(12))})
    states = []
    async with ranked(tq, 0) as first, ranked(tq, 1) as second:
        for _ in range(3):
            await anext(first), await anext(second)
            states.append(first.state_dict())
    return states


async def test_a_late_rank_that_loads_after_a_restart_evicts_no_peer(controller, clients):
    near, far, proxy = clients
    state = (await saved_states(near))[0]
    first, second = ranked(far, 0), ranked(near, 1)
    await first.load_state_dict(state)
    assert await step_of(first) == 1
    cut_off(proxy)
    controller.restart()
    await second.load_state_dict(state)
    proxy.refusing = False
    assert (await step_of(second), await step_of(first)) == (1, 2)


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_a_rank_that_has_only_joined_follows_a_load_that_it_missed(
    controller, clients, is_replaced
):
    near, far, proxy = clients
    state = (await saved_states(near))[0]
    async with ranked(far, 0) as first:
        cut_off(proxy)
        controller.restart()
        second = ranked(near, 1)
        await second.load_state_dict(state)
        assert await step_of(second) == 1
        successor = ranked(near, 0) if is_replaced else first
        if is_replaced:
            await successor.__aenter__()
        proxy.refusing = False
        await far.status()
        assert (await step_of(successor), await step_of(second)) == (1, 2)
        if is_replaced:
            with pytest.raises(LeaseLost, match="has loaded a state"):
                await anext(first)


@pytest.mark.parametrize("loads", [False, True])
async def test_replacing_a_rank_that_died_at_its_start_spares_the_peers_that_came_since(
    controller, clients, loads
):
    near, far, proxy = clients
    state = (await saved_states(near))[-1]
    dead, first, second = ranked(far, 0), ranked(near, 0), ranked(near, 1)
    await dead.load_state_dict(state)
    await dead.__aenter__()
    cut_off(proxy)
    controller.restart()
    if loads:
        await second.load_state_dict(state)
    async with second, first:
        if loads:
            await first.load_state_dict(state)
        assert (await step_of(first), await step_of(second)) == (3, 3)
    proxy.refusing = False


async def test_a_stream_learns_of_a_load_whose_notice_died_with_the_controller(controller, clients):
    near, far, proxy = clients
    state = (await saved_states(near))[0]
    async with ranked(far, 0) as first:
        proxy.losing = "replies"
        await ranked(near, 1).load_state_dict(state)
        controller.restart()
        proxy.cut()
        await far.status()
        assert first.state_dict() == state


async def test_a_rank_that_loads_another_state_after_a_restart_is_refused(controller, clients):
    near, far, _ = clients
    states = await saved_states(near)
    first = ranked(far, 0)
    await first.load_state_dict(states[0])
    controller.restart()
    await far.status()
    with pytest.raises(ConfigError, match="dp_rank 0 has loaded another state, step 1"):
        await ranked(near, 1).load_state_dict(states[2])
    assert await step_of(first) == 1


@pytest.mark.parametrize("compacts", [False, True])
def test_a_rank_that_loads_again_after_a_restart_still_restarts_its_job(compacts):
    driver, config = messages.new_driver(), messages.config_for(2, batch_size=1)
    client = driver.connect()
    client.declare("train")
    messages.put(client, [1] * 4)
    streams = []
    for rank in range(2):
        client.call(wire.Seek, TASK, config, (rank, 0), wire.Watermark())
        streams.append(client.join(TASK, config, rank_id=(rank, 0)))
        streams[-1].ask()
    streams[0].leave()
    client.join(TASK, config, rank_id=(0, 0))
    if compacts:
        driver.compact()
    driver.restart()
    client.call(wire.Seek, TASK, config, (0, 0), wire.Watermark())
    assert "has loaded a state" in str(streams[1].error)


@pytest.mark.parametrize(
    "call",
    [
        lambda tq, meta: tq.clear(meta),
        lambda tq, meta: tq.get(meta),
        lambda tq, meta: tq.update(meta, {"x": [9, 9]}),
    ],
    ids=["clear", "get", "update"],
)
async def test_a_call_that_was_cut_off_reaches_no_restored_row(controller, clients, tmp_path, call):
    near, far, proxy = clients
    old = await far.put("p", {"x": [0, 1]})
    await near.checkpoint(tmp_path / "saved")
    proxy.losing = "requests"
    under_way = asyncio.create_task(call(far, old))
    await proxy.lost.wait()
    cut_off(proxy)
    await near.delete("p")
    await near.restore(tmp_path / "saved")
    controller.restart()
    proxy.refusing = False
    with pytest.raises(NotFound, match="from before a"):
        await under_way
    assert (await far.get(await far.find("p")))["x"].tolist() == [0, 1]


@pytest.mark.parametrize("source", [list, iter])
async def test_a_feed_follows_a_load_that_its_owner_missed(controller, clients, source):
    near, far, proxy = clients
    stream = near.stream("p", task="t", fields=["n"], batch_size=2, rank=Rank(0, 1))
    async with far.feed("p", source(ROWS), tasks=["t"], batch_size=2, ahead=4):
        await anext(stream)
        state = stream.state_dict()
        for _ in range(3):
            await anext(stream)
        cut_off(proxy)
        controller.restart()
        await stream.load_state_dict(state)
        controller.restart()
        proxy.refusing = False
        if source is iter:
            with pytest.raises(ProducerFailed, match="over an iterator cannot rewind"):
                await anext(stream)
        else:
            assert [n async for batch, _ in stream for n in batch["n"].tolist()] == [*range(2, 40)]


def manager(tq):
    config = tqasync.DataConfig(execution_options=tqasync.ExecutionOptions(batch_size=10))
    return tqasync.DatasetManager(tq, {"train": ROWS}, config=config, world_size=2)


async def read(datasets, rank):
    shard = await datasets.get_dataset_shard("train", rank)
    return [n async for batch, _ in shard for n in batch["n"].tolist()]


async def test_a_manager_that_opens_before_its_peer_reconnects_shares_its_pass(controller, clients):
    near, far, proxy = clients
    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(manager(far))
        cut_off(proxy)
        controller.restart()
        await near.status()
        second = await stack.enter_async_context(manager(near))
        proxy.refusing = False
        rows = await read(first, 0)
        assert len((await near.status()).partitions) == 1
        assert sorted(rows + await read(second, 1)) == list(range(40))
        assert not (await near.status()).partitions


def open_catalog(client):
    """Send a manager's request, and return the list in which its reply will appear."""
    datasets = {"train": wire.DatasetSpec(True, wire.FeedParams(True, 1 << 20, {}))}
    replies = []
    client.send(
        wire.OpenCatalog(client.driver.new_id(), "/2", client.session, datasets), replies.append
    )
    return replies


def catalog_without_connections(ranks_begun):
    driver = Driver()
    first = driver.connect()
    [opened] = open_catalog(first)
    for rank in range(ranks_begun):
        request = wire.BeginPass(
            driver.new_id(), opened.catalog, first.session, "train", "t", (rank, 0), 2, 1
        )
        driver.connect().send(request, lambda reply: None)
    first.cut()
    return driver, first


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_manager_waits_to_learn_whether_a_job_that_began_without_it_is_alive(comes_back):
    driver, first = catalog_without_connections(ranks_begun=1)
    second = driver.connect()
    replies = open_catalog(second)
    assert not replies
    if comes_back:
        driver.machine.connect(first.session, "again/0")
    driver.wait(GRACE)
    assert replies[0].catalog == (first if comes_back else second).session


def test_a_restarted_job_does_not_wait_for_one_of_which_every_rank_had_begun():
    driver, _ = catalog_without_connections(ranks_begun=2)
    second = driver.connect()
    assert open_catalog(second)[0].catalog == second.session


@pytest.mark.parametrize("turns", [0, 10])
def test_draws_are_counted_on_after_a_restart_that_follows_a_large_clear(turns):
    driver = messages.new_driver()
    client = driver.connect()
    client.declare("train")
    options = {"max_times_sampled": 3}
    config = messages.config_for(1, batch_size=1, sampler="priority", sampler_options=options)
    stream = client.join(TASK, config, prefetch=0)
    messages.put(client, [1] * 6 * SLICE, tags=[{"priority": 1}] * 6 * SLICE)
    client.call(wire.Clear, "train")
    ids = []
    for turn in range(20):
        ids += messages.put(client, [1], tags=[{"priority": 1}])
        driver.wait(1e-3 * (turn >= turns))
    client.call(wire.Seal, "train")
    draws = Counter()
    while not stream.ended:
        stream.ask()
        while stream.asking:
            driver.wait(1e-3)
        for lease in list(stream.leases.values()):
            draws.update(lease.ids.values())
            messages.ack(stream, lease)
        if draws.total() == 25:
            driver.restart()
    assert draws == dict.fromkeys(ids, 3)

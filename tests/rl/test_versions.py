"""Versions, and the bound on how old a step's rows may be."""

import pytest

import tqasync
from tests.rl.queues import drain, groups, put_group, row_counts, stream, take
from tqasync import ConfigError, LeaseLost, NotFound, Rank, Sealed, Timeout


async def test_a_row_has_the_version_that_its_put_states_or_else_the_current_one(tq):
    assert await tq.wait_version("train", 0) == 0
    assert (await tq.put("train", {"x": [0]})).versions == (0,)
    await tq.set_version("train", 3)
    await tq.set_version("train", 3)
    assert (await tq.put("train", {"x": [1]})).versions == (3,)
    stated = await tq.put("train", {"x": [2]}, version=1)
    await tq.update(stated, {"reward": [1.0]})
    _, meta = await anext(stream(tq, 3))
    assert meta.versions == (await tq.find("train")).versions == (0, 3, 1)
    assert (await tq.status()).partitions["train"].version == 3


async def test_a_wait_returns_the_current_version_once_it_is_high_enough(tq, waiting):
    await tq.set_version("train", 1)
    wait = await waiting(tq.wait_version("train", 2))
    await tq.set_version("train", 5)
    assert await wait == await tq.wait_version("train", 2) == 5
    with pytest.raises(Timeout, match=r"at version 5, and nobody has called set_version"):
        await tq.wait_version("train", 6, timeout=0.01)


@pytest.mark.parametrize(("call", "error"), [("seal", Sealed), ("delete", NotFound)])
async def test_the_end_of_a_partition_wakes_all_who_wait(tq, waiting, call, error):
    await tq.declare("train", max_staleness=0, groups_per_version=1)
    await put_group(tq, "a", [0])
    calls = [tq.wait_version("train", version) for version in (1, 1, 2)]
    calls += [tq.group("train", key).__aenter__() for key in "bc"]
    waits = [await waiting(pending) for pending in calls]
    await getattr(tq, call)("train")
    for wait in waits:
        with pytest.raises(error):
            await wait


@pytest.mark.parametrize("version", [1, -1, 2.5, "3", None, 2**63])
async def test_a_version_that_goes_back_or_is_no_number_is_refused(tq, version):
    await tq.set_version("train", 2)
    with pytest.raises(ConfigError, match="version"):
        await tq.set_version("train", version)
    assert await tq.wait_version("train", 0) == 2


@pytest.mark.parametrize("connection", ["its stream's", "another"])
async def test_a_lagging_rank_may_repeat_a_version_that_a_fast_one_has_passed(tq, connection):
    """A loader's stream has a connection of its own."""
    await tq.put("train", {"x": list(range(4))})
    async with tqasync.connect(tq.address) as own, tqasync.connect(tq.address) as other:
        fast, slow = stream(tq, rank=Rank(0, 2)), stream(own, rank=Rank(1, 2))
        publisher = other if connection == "another" else own
        await take(slow)
        for version in (1, 2):
            await take(fast)
            await tq.set_version("train", version)
        await publisher.set_version("train", 1)
        assert await tq.wait_version("train", 0) == 2
        await take(slow)
        with pytest.raises(ConfigError, match="cannot go back to 1"):
            await publisher.set_version("train", 1)


async def test_an_evicted_rank_may_publish_its_steps_version_until_it_has_joined_again(tq):
    await tq.set_version("train", 5)
    await tq.put("train", {"x": list(range(6))})
    async with tqasync.connect(tq.address) as own:
        evicted = stream(own, rank=Rank(0, 2))
        await take(evicted)
        for version in (6, 7):
            async with stream(tq, rank=Rank(0, 2)):  # which takes its rank
                await tq.set_version("train", version)
        await own.set_version("train", 6)
        await tq.set_version("train", 6)  # as beside a loader, which has a connection of its own
        with pytest.raises(ConfigError, match="cannot go back to 4"):
            await own.set_version("train", 4)
        with pytest.raises(LeaseLost):
            await take(evicted)
        async with stream(own, rank=Rank(0, 2)):
            pass
        with pytest.raises(ConfigError, match="cannot go back to 6"):
            await own.set_version("train", 6)


async def test_a_group_has_the_version_at_which_it_was_admitted(tq):
    await tq.set_version("train", 1)
    async with tq.group("train", "a") as group:
        await tq.set_version("train", 2)
        await group.put({"x": [0]})
        await group.put({"x": [1]}, version=2)
    assert group.version == 1
    assert (await anext(groups(tq)))[1].versions == (1, 2)


async def test_a_group_is_as_old_as_its_oldest_row_for_every_task(tq):
    await tq.declare("train", tasks=["score", "update"], max_staleness=1)
    await put_group(tq, "old", [0], size=3)
    await tq.set_version("train", 2)
    await put_group(tq, "old", [1, 2], size=3)
    await put_group(tq, "recent", [3, 4], version=1)
    await tq.seal("train")
    assert await drain(groups(tq)) == await drain(stream(tq, 8, task="score")) == [[3, 4]]
    assert await row_counts(tq) == await row_counts(tq, "score") == (2, {"stale": 3})
    assert (await tq.status()).partitions["train"].rows == 0


async def test_a_prefetched_step_that_has_gone_stale_is_formed_anew(tq):
    await tq.declare("train", max_staleness=1)
    for row, version in enumerate([0, 0, 0, 1, 1, 0]):
        await tq.put("train", {"x": [row]}, version=version)
    await tq.seal("train")
    trainer = stream(tq, 2, prefetch=2)
    assert await take(trainer) == [0, 1]
    assert (await tq.status()).partitions["train"].tasks["update"].leased == 6
    await tq.set_version("train", 2)
    assert [(batch["x"].tolist(), meta.step) async for batch, meta in trainer] == [([3, 4], 1)]
    assert await row_counts(tq) == (4, {"stale": 2})


async def test_a_step_that_one_rank_has_started_reaches_the_other_whatever_its_age(tq):
    await tq.declare("train", max_staleness=0)
    await tq.put("train", {"x": [0, 1, 2, 3]})
    fast, slow = (stream(tq, rank=Rank(rank, 2)) for rank in range(2))
    assert await take(fast) == [0]
    await tq.set_version("train", 1)
    await tq.put("train", {"x": [4, 5]})
    await tq.seal("train")
    assert (await drain(slow), await drain(fast)) == ([[1], [5]], [[4]])
    assert await row_counts(tq) == (4, {"stale": 2})


async def test_a_step_that_a_restart_resumes_is_judged_again_when_it_is_yielded(tq):
    await tq.declare("train", max_staleness=0)
    await tq.put("train", {"x": [0, 1]})
    crashed = stream(tq, rank=Rank(0, 1), ack="manual")
    assert [await take(crashed), await take(crashed)] == [[0], [1]]
    restarted = stream(tq, rank=Rank(0, 1))
    assert await take(restarted) == [0]
    await tq.set_version("train", 1)
    await tq.put("train", {"x": [2]})
    batch, meta = await anext(restarted)
    assert (batch["x"].tolist(), meta.step) == ([2], 2)  # the stale step keeps its number
    assert await row_counts(tq) == (1, {"stale": 1})


async def test_a_row_that_comes_back_is_judged_again(tq):
    await tq.declare("train", max_staleness=0)
    await tq.put("train", {"x": [0]})
    await tq.seal("train")
    async for _, meta in stream(tq):
        await tq.set_version("train", 1)
        await tq.release(meta)
    assert await row_counts(tq) == (0, {"stale": 1})


async def test_a_bound_declared_late_holds_for_prefetched_steps(tq):
    await tq.put("train", {"x": [0, 1]})
    await tq.set_version("train", 1)
    await tq.seal("train")
    trainer = stream(tq)
    assert await take(trainer) == [0]
    await tq.declare("train", max_staleness=0)
    assert await drain(trainer) == []

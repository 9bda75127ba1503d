"""What consumers and groups leave behind neither misleads nor piles up."""

import pytest

import tqasync
from tests.rl import messages
from tests.rl.queues import drain, row_counts, stream, take
from tqasync import Rank
from tqasync import _wire as wire
from tqasync._controller.scheduling.membership import Membership
from tqasync._controller.state import feeds, groups
from tqasync._controller.state.partition import Partition


async def test_status_shows_the_highest_epoch_while_a_slow_rank_is_in_an_earlier_one(tq):
    await tq.put("train", {"x": [0, 1, 2, 3]})
    await tq.seal("train")
    for rank in range(2):
        await drain(stream(tq, rank=Rank(rank, 2)))
        await drain(stream(tq, rank=Rank(rank, 2), epoch=1, max_steps=1))
    assert await row_counts(tq) == (2, {})


async def test_a_share_of_only_padding_can_be_consumed_after_its_stream_has_ended(tq):
    await tq.put("train", {"x": [0]})
    await tq.seal("train")
    [meta] = [meta async for _, meta in stream(tq, rank=Rank(1, 2), ack="manual")]
    assert meta.padding == (True,)
    assert len(await tq.put("out", {"y": []}, consumes=meta)) == 0


@pytest.mark.parametrize("cleared_first", [True, False])
async def test_steps_prefetched_for_ranks_that_have_left_do_not_outlast_a_clear(tq, cleared_first):
    await tq.put("train", {"x": [0, 1, 2, 3]})
    await tq.seal("train")
    async with stream(tq, rank=Rank(0, 1)) as trainer:
        await take(trainer)
        if cleared_first:
            await tq.clear("train")
    if not cleared_first:
        await tq.clear("train")
    assert (await tq.status()).bytes == 0
    assert await drain(stream(tq, rank=Rank(0, 1))) == []


async def test_a_client_keeps_nothing_for_the_partitions_that_another_has_deleted(tq):
    await tq.put("kept", {"x": [0]})
    async with tqasync.connect(tq.address) as other:
        for number in range(100):
            await tq.put(f"step-{number}", {"x": [0]})
            await other.delete(f"step-{number}")
    cached = tq._client.writes.encoders._encoders
    assert "kept" in cached
    assert len(cached) < 40
    assert (await tq.get(await tq.put("step-0", {"x": ["text"]})))["x"] == ["text"]


def versioned_trainer(**declaration):
    client = messages.new_driver().connect()
    client.declare("train", tasks=("update",), **declaration)
    client.join(("train", "update", 0), messages.config_for(1, batch_size=1, sampler="group"))
    return client


def test_a_new_version_looks_only_at_the_rows_that_go_stale(monkeypatch):
    client = versioned_trainer(max_staleness=1)
    messages.put(client, [1, 1], grouping=wire.FixedGroups(["old"] * 2, 2), version=0)
    messages.put(client, [1] * 100, grouping=wire.FixedGroups(list(range(100)), 1), version=1)
    seen, versions = [], Partition.oldest_versions

    def spy(partition, slots):
        seen.append(len(slots))
        return versions(partition, slots)

    monkeypatch.setattr(Partition, "oldest_versions", spy)
    client.call(wire.SetVersion, "train", 2)
    assert client.status().partitions["train"].tasks["update"].dropped == {"stale": 2}
    assert max(seen) == 3  # those two, and the step that was prefetched behind them


def test_incomplete_groups_with_no_row_left_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(groups, "_MAX_EMPTIED", 2)
    client = versioned_trainer(max_staleness=0)
    for key in range(6):
        ids = messages.put(client, [1], grouping=wire.FixedGroups([key], 2))
        if key % 2:
            client.call(wire.Clear, "train", wire.pack_ids(ids))
        client.call(wire.SetVersion, "train", key + 1)
    remembered = client.driver.machine.ledger.partitions["train"].groups
    assert list(remembered.sized) == [4, 5]
    assert [group.key for group in remembered.filling] == [4]


def test_the_owners_of_deleted_feeds_do_not_pile_up():
    driver, params = messages.new_driver(), wire.FeedParams(True, 1000, {})
    driver.connect().call(wire.OpenFeed, "kept", None, "first", params)
    for run in range(5):
        client = driver.connect()
        client.call(wire.OpenFeed, "deleted", None, str(run), params)
        client.call(wire.Delete, "deleted")
    driver.wait(1)  # after which the monitor has let go of them
    assert [partition.name for partition in driver.machine._feeds._opened_here] == ["kept"]


def test_a_session_that_ends_visits_no_finished_feed_and_no_finished_task(monkeypatch):
    driver, params, visited = messages.new_driver(), wire.FeedParams(True, 1000, {}), []
    end_session = Membership.end_session

    def spy(membership, *arguments):
        visited.append(membership.task.key[0])
        end_session(membership, *arguments)

    monkeypatch.setattr(Membership, "end_session", spy)
    for name in "abc":
        client = driver.connect()
        client.call(wire.OpenFeed, name, None, "run", params)
        client.join((name, "update", 0), messages.config_for(1, batch_size=1))
        client.call(wire.EndFeed, name, "run", None)
        client.goodbye()
    assert visited == ["a", "b", "c"]
    assert driver.machine.ledger.being_fed == {}


async def test_a_queue_keeps_nothing_of_a_closed_feed(tq):
    async with tq.feed("train", [{"x": 0}]) as feed:
        await feed.wait()
        assert len(tq._client.closers) == 1
    assert tq._client.closers == {}


def test_only_the_latest_epochs_that_a_rank_has_missed_are_remembered(monkeypatch):
    monkeypatch.setattr(feeds, "_MAX_MISSED", 1)
    registry = feeds.FeedRegistry()
    registry.apply(feeds.ManagerJoined("catalog", "key", {}, "manager", "process", "caller"))
    for epoch in range(6):
        name = feeds.pass_name("train", epoch)
        registry.apply(feeds.PassOpened(name, "catalog", "train", epoch, "t", 2, 1, "manager"))
        registry.apply(feeds.PassLeft(name, (1, 0), missed=True))
        registry.forget(name)
    missed = registry.catalogs["catalog"].series["train"].missed
    assert sorted(epoch for epoch, _ in missed) == [3, 4, 5]

"""`keep_dropped`: which rows are kept, with what reason, and how they give way."""

import pickle
import re
from contextlib import suppress

import pytest
import torch

import tqasync
from tests.rl.queues import drain, groups, put_group, rewards, roll_out, stream, take
from tqasync import ConfigError, NotFound, Rank
from tqasync.meta import Drop

KB = 1000


async def dropped(tq, partition="train", **filters):
    """The value of "x" in each dropped row, with its drop."""
    meta = await tq.find(partition, dropped=True, **filters)
    values = (await tq.get(meta, ["x"]))["x"].tolist() if meta else []
    return list(zip(values, meta.drops, strict=True))


async def fail_group(tq, data, partition="train", **arguments):
    with suppress(ValueError):
        async with tq.group(partition, "g") as group:
            await group.put(data, **arguments)
            raise ValueError("no tool")


def payload(value, size=20 * KB):
    return {"x": [value], "bytes": torch.full((1, size), value, dtype=torch.uint8)}


async def test_rows_that_a_task_drops_are_kept_with_their_reason(tq):
    await tq.declare("train", tasks=["update"], max_staleness=0, keep_dropped=10)
    await put_group(tq, "old", [0, 1], tags=rewards(0, 1))
    await tq.set_version("train", 1)
    await put_group(tq, "flat", [2, 3], tags=rewards(1, 1), keys=["a", "b"])
    await put_group(tq, "good", [4, 5], tags=rewards(0, 1))
    await put_group(tq, "half", [6], size=2, tags=rewards(0))
    await tq.seal("train")
    assert await drain(groups(tq, sampler_options={"drop_uniform": "reward"})) == [[4, 5]]
    reasons = {0: "stale", 1: "stale", 2: "uniform", 3: "uniform", 6: "incomplete"}
    assert dict(await dropped(tq)) == {x: Drop("update", why) for x, why in reasons.items()}
    meta = await tq.find("train", dropped=True, keys=["b"])
    assert (meta.groups, meta.versions, meta.tags) == (("flat",), (1,), ({"reward": 1},))
    assert pickle.loads(pickle.dumps(meta)) == meta
    status = (await tq.status()).partitions["train"]
    assert (status.rows, status.dropped_rows, status.bytes) == (0, 5, status.dropped_bytes)
    assert not await tq.find("train")


async def test_only_the_latest_are_kept(tq):
    await tq.declare("train", tasks=["update"], keep_dropped=2)
    await tq.put("train", {"x": [0, 1, 2]})
    await tq.seal("train")
    assert await drain(stream(tq, 4, tail="drop")) == []
    assert await dropped(tq) == [(1, Drop("update", "tail")), (2, Drop("update", "tail"))]
    assert (await tq.find("train", dropped=True))[1].drops == (Drop("update", "tail"),)


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (KeyError("tool"), "KeyError: 'tool'"),
        (TimeoutError(), "TimeoutError"),
        ("bad \ud800", "bad \\ud800"),
        ("a" * 5000 + "z" * 5000, "a" * 997 + " ... " + "z" * 997),
        (None, None),
    ],
    ids=["exception", "no message", "surrogate", "long", "none"],
)
async def test_release_gives_the_error_of_the_last_delivery(tq, error, text):
    await tq.declare("train", tasks=["update"], keep_dropped=1)
    await tq.put("train", {"x": [7]})
    async with stream(tq, ack="manual", max_deliveries=2) as rows:
        _, meta = await anext(rows)
        with pytest.raises(ConfigError, match="error must be an exception or a string"):
            await tq.release(meta, error=3)
        await rows.release(meta, error="the first")
        assert await dropped(tq) == []
        await tq.release((await anext(rows))[1], error=error)
    assert await dropped(tq) == [(7, Drop("update", "failed", text))]


@pytest.mark.parametrize("rank", [None, Rank(0, 1)])
async def test_an_exception_that_leaves_a_stream_is_the_error(tq, rank):
    await tq.declare("train", tasks=["update"], keep_dropped=1)
    await tq.put("train", {"x": [7]})
    with suppress(OverflowError):
        async with stream(tq, max_deliveries=1, rank=rank) as rows:
            await anext(rows)
            raise OverflowError("the loss")
    assert await dropped(tq) == [(7, Drop("update", "failed", "OverflowError: the loss"))]


async def test_a_consumer_that_gives_no_error_is_named_instead(tq):
    await tq.declare("train", tasks=["update"], keep_dropped=1)
    await tq.put("train", {"x": [7]})
    rows = stream(tq, max_deliveries=1)
    await anext(rows)
    await rows.aclose()
    [(_, drop)] = await dropped(tq)
    assert re.fullmatch("a consumer in process .* left with rows that it had not acked", drop.error)


async def test_an_exception_that_leaves_a_group_is_the_error_of_its_rows_and_its_prompt(tq):
    await tq.declare("prompts", tasks=["roll"], keep_dropped=4)
    await tq.declare("train", tasks=["update"], keep_dropped=4)
    await tq.put("prompts", {"x": [9]})
    arguments = {"fields": ["x"], "batch_size": 1, "ack": "manual", "max_deliveries": 1}
    async with tq.stream("prompts", task="roll", **arguments) as prompts:
        with suppress(ValueError):
            async with tq.group("train", "g", consumes=(await anext(prompts))[1]) as group:
                await group.put({"x": [1]})
                raise ValueError("no tool")
    assert await dropped(tq) == [(1, Drop(None, "incomplete", "ValueError: no tool"))]
    assert await dropped(tq, "prompts") == [(9, Drop("roll", "failed", "ValueError: no tool"))]


async def test_a_group_that_a_seal_ends_says_so(tq):
    await tq.declare("train", keep_dropped=4)
    with suppress(tqasync.Sealed):
        async with tq.group("train", "g") as group:
            await group.put({"x": [1]})
            await tq.seal("train")
    [(_, drop)] = await dropped(tq)
    assert drop.error.startswith("Sealed: ")


async def test_late_rows_of_a_dropped_group_are_kept_with_its_key(tq):
    await tq.declare("train", keep_dropped=4)
    await put_group(tq, "g", [0], size=2)
    await tq.drop_group("train", "g")
    await put_group(tq, "g", [1], size=2)
    assert await dropped(tq) == [(x, Drop(None, "incomplete")) for x in (0, 1)]
    assert (await tq.find("train", dropped=True)).groups == ("g", "g")


async def test_another_task_still_gets_a_dropped_row_and_its_fields_are_kept(tq):
    await tq.declare("train", tasks=["update", "score"], keep_dropped=4)
    await tq.put("train", {"x": [0]})
    await tq.seal("train")
    assert await drain(stream(tq, 2, tail="drop")) == []
    assert await dropped(tq) == [(0, Drop("update", "tail"))]
    async for _, meta in stream(tq, task="score"):
        await tq.update(meta, {"y": [5]})
    assert not await tq.find("train")
    batch = await tq.get(await tq.find("train", dropped=True))
    assert (batch["x"].item(), batch["y"].item()) == (0, 5)


async def test_the_filters_of_find_apply_and_a_key_can_be_used_again(tq):
    await tq.declare("train", keep_dropped=4)
    await fail_group(tq, {"x": [0], "y": [0]}, keys=["k"], tags=rewards(1))
    await fail_group(tq, {"x": [1]}, keys=["k"])
    await tq.put("train", {"x": [2.5]}, keys=["k"])  # which also widens the field

    async def values(**filters):
        return [value for value, _ in await dropped(tq, **filters)]

    assert await values() == [0, 1]
    assert await values(keys=["k"]) == [1]
    for filters in {"fields": ["y"]}, {"where": {"reward": 1}}, {"limit": 1}:
        assert await values(**filters) == [0]
    assert await values(lost=True) == await values(fields=["z"]) == []
    assert (await tq.get(await tq.find("train", keys=["k"])))["x"].tolist() == [2.5]
    meta = await tq.find("train", dropped=True)
    assert meta.fields == ("x",)
    with pytest.raises(NotFound, match="lack field 'y'"):
        await tq.get(meta, ["y"])
    with pytest.raises(NotFound, match="keeps no dropped row with key 'other'"):
        await values(keys=["other"])


async def test_clear_and_delete_free_dropped_rows(tq):
    await tq.declare("train", keep_dropped=4)
    await fail_group(tq, {"x": [0, 1, 2]})
    meta = await tq.find("train", dropped=True)
    await tq.clear(meta[1])
    assert [value for value, _ in await dropped(tq)] == [0, 2]
    with pytest.raises(NotFound, match="give way"):
        await tq.get(meta)
    await tq.clear("train")
    assert (await dropped(tq), (await tq.status()).bytes) == ([], 0)
    await fail_group(tq, {"x": [3]})
    await tq.delete("train")
    assert (await tq.status()).bytes == 0


async def test_a_loaded_state_takes_back_the_drops_of_rows_that_come_again(tq):
    await tq.declare("train", keep_dropped=4)
    await tq.put("train", {"x": [0, 1]})
    async with stream(tq, ack="manual", max_deliveries=1, rank=Rank(0, 1)) as rows:
        state = rows.state_dict()
        await rows.release((await anext(rows))[1])
        await rows.ack((await anext(rows))[1])
        assert len(await dropped(tq)) == 1
        await rows.load_state_dict(state)
        assert await take(rows) == [0]
        assert await dropped(tq) == []


@pytest.mark.parametrize("write", ["put", "large put", "update", "group", "own capacity"])
async def test_dropped_rows_give_way_to_any_write(write):
    async with tqasync.open(capacity=1000 * KB) as tq:
        capacity = 500 * KB if write == "own capacity" else None
        await tq.declare("train", keep_dropped=100, capacity=capacity)
        target = await tq.put("other", {"x": [0]})
        for value in range(5):
            await fail_group(tq, payload(value, 90 * KB if capacity else 190 * KB))
        assert len(await dropped(tq)) == 5
        if write == "update":
            await tq.update(target, payload(9, 200 * KB))
        elif write == "group":
            async with tq.group("other", "g", timeout=0) as group:
                await group.put(payload(9, 200 * KB))
        elif write == "own capacity":
            await tq.put("train", payload(9, 90 * KB), timeout=5)
        else:
            await tq.put("other", payload(9, (300 if "large" in write else 200) * KB), timeout=5)
        left = [2, 3, 4] if write == "large put" else [1, 2, 3, 4]
        assert [value for value, _ in await dropped(tq)] == left
        status = await tq.status()
        assert status.bytes <= (capacity or status.capacity)


@pytest.mark.parametrize("size", [150 * KB, 300 * KB])
async def test_a_reserve_takes_the_room_of_dropped_rows_only_as_it_is_used(size):
    async with tqasync.open(capacity=1000 * KB) as tq:
        await tq.declare("train", keep_dropped=100)
        for value in range(5):
            await fail_group(tq, payload(value, 190 * KB))
        async with tq.group("other", "g", reserve=900 * KB) as group:
            assert len(await dropped(tq)) == 5
            await group.put(payload(9, size))
            assert len(await dropped(tq)) == 5 - size // (150 * KB)
            assert (await tq.status()).bytes <= 1000 * KB


async def test_find_warns_once_of_rows_that_have_given_way(caplog):
    async with tqasync.open(capacity=1000 * KB) as tq:
        await tq.declare("train", keep_dropped=4)
        for value in range(5):
            await fail_group(tq, payload(value, 190 * KB))
        assert [value for value, _ in await dropped(tq, limit=2)] == [1, 2]
        assert not caplog.records
        await tq.put("other", payload(9, 700 * KB))
        assert await dropped(tq) == await dropped(tq) != []
        [warning] = caplog.messages
        assert "keep_dropped=4, but keeps 1 row: writes have taken the room of 3 more" in warning


async def test_a_checkpoint_holds_dropped_rows(tq, tmp_path):
    await tq.declare("train", tasks=["update", "score"], keep_dropped=4)
    await fail_group(tq, {"x": [0]}, keys=["k"])
    await roll_out(tq, "h", [1])
    await tq.seal("train")
    await drain(stream(tq, 2, tail="drop"))
    before, size = await dropped(tq), (await tq.status()).bytes
    await tq.checkpoint(tmp_path)
    async with tqasync.open() as other:
        await other.restore(tmp_path)
        assert (await dropped(other), (await other.status()).bytes) == (before, size)
        assert [value for value, _ in before] == [0, 1]


async def test_bad_arguments_are_refused_by_name(tq):
    with pytest.raises(ConfigError, match="keep_dropped must be an integer"):
        await tq.declare("train", keep_dropped=-1)
    with pytest.raises(ConfigError, match=r"declare\('train', keep_dropped=N\)"):
        await tq.find("train", dropped=True)
    await tq.declare("train", keep_dropped=1)
    with pytest.raises(ConfigError, match="keep_dropped=1, not 2"):
        await tq.declare("train", keep_dropped=2)
    assert await dropped(tq) == []

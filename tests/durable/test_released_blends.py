"""An epoch that 7db0600 began over a split blend ends in that release's order, and no later one."""

import json
import shutil

import pytest

import tqasync
from tests.durable.blend_jobs import FOLDER, READ, SHUFFLE, feed, manager, read, source
from tqasync import ConfigError

SAVED = json.loads((FOLDER / "states.json").read_text())
OLD_ROWS, NEW_ROWS = 21, 20
LEAK = "held out for validation"


@pytest.fixture
async def today(tq):
    """The rows of a feed that this release begins."""
    async with feed(tq):
        rows = await read(tq.stream("p", **READ))
    await tq.delete("p")
    assert len(source()) == NEW_ROWS
    return rows


def rest_of(name, today, old_epochs=1):
    saved = SAVED[name]
    left = old_epochs * OLD_ROWS - saved["stream"]["rows"]
    return saved["rest"][:left] + today[old_epochs * NEW_ROWS :]


@pytest.mark.parametrize(("name", "old_epochs"), [("fifo", 1), ("later", 2)])
@pytest.mark.parametrize("kind", ["stream", "feed"])
@pytest.mark.parametrize("early", [True, False], ids=["before the feed", "inside it"])
async def test_a_state_finishes_its_epoch(tq, today, caplog, name, old_epochs, kind, early):
    running, stream = feed(tq), tq.stream("p", **READ)

    async def load():
        if kind == "feed":
            running.load_state_dict(SAVED[name]["feed"])
        else:
            await stream.load_state_dict(SAVED[name]["stream"])

    if early:
        await load()
    async with running:
        if not early:
            await running.wait()
            await load()
        assert await read(stream) == rest_of(name, today, old_epochs)
    assert LEAK in caplog.text


async def test_a_shuffle_window_that_spans_two_epochs_keeps_both_in_the_old_order(tq):
    saved = SAVED["shuffle"]
    async with feed(tq), tq.stream("p", **READ, **SHUFFLE) as stream:
        await stream.load_state_dict(saved["stream"])
        assert await read(stream, 11) == saved["rest"][:22]


@pytest.mark.parametrize("tasks", [None, ["t", "u"]], ids=["kept rows", "two tasks"])
async def test_a_feed_that_cannot_skip_puts_all_its_rows_again(tq, today, tasks):
    async with feed(tq, tasks=tasks) as running:
        await running.wait()
        async with tq.stream("p", **READ | {"task": "u"}) as other:
            stream = tq.stream("p", **READ)
            await stream.load_state_dict(SAVED["fifo"]["stream"])
            assert await read(stream) == rest_of("fifo", today)
            assert (await read(other))[6:] == rest_of("fifo", today)


async def test_a_state_is_refused_once_another_task_has_read_in_the_new_order(tq):
    async with feed(tq, tasks=["t", "u"]), tq.stream("p", **READ | {"task": "u"}) as other:
        await read(other, 1)
        with pytest.raises(ConfigError, match="another order: load it before any task reads"):
            await tq.stream("p", **READ).load_state_dict(SAVED["fifo"]["stream"])


@pytest.mark.parametrize(("steps", "leaks"), [(2, True), (12, False)], ids=["in it", "after it"])
async def test_a_state_saved_after_such_a_resume_resumes_alike(tq, today, caplog, steps, leaks):
    async with feed(tq), tq.stream("p", **READ) as stream:
        await stream.load_state_dict(SAVED["fifo"]["stream"])
        await read(stream, steps)
        state = stream.state_dict()
    await tq.delete("p")
    caplog.clear()
    async with feed(tq), tq.stream("p", **READ) as stream:
        await stream.load_state_dict(state)
        assert await read(stream) == rest_of("fifo", today)[2 * steps :]
    assert [LEAK in record.message for record in caplog.records] == [True] * leaks


@pytest.mark.parametrize("batch_size", [3, 4])
async def test_a_shard_finishes_its_pass_under_any_batch_size(tq, today, caplog, batch_size):
    state, rest = SAVED["shard"]["state"], SAVED["shard"]["rest"]
    for steps in (2, None):
        async with manager(tq, batch_size) as datasets:
            shard = await datasets.get_dataset_shard("d", 0, batch_size=2)
            shard.load_state_dict(state)
            async with aiter(shard) as stream:
                rows = await read(stream, steps)
                state = shard.state_dict()
            assert rows == rest[: steps and 2 * steps]
            if not (rest := rest[len(rows) :]):
                assert await read(shard) == today[NEW_ROWS : 2 * NEW_ROWS]
    assert LEAK in caplog.text


@pytest.mark.parametrize("stored", ["checkpoint", "killed"])
async def test_a_stored_feed_finishes_its_epoch(today, caplog, tmp_path, stored):
    copy = shutil.copytree(FOLDER / stored, tmp_path / "copy")
    killed = {"storage": copy / "blobs", "state_dir": copy / "state", "port": 0, "grace": 0}
    expected = rest_of("fifo", today)
    settings = killed if stored == "killed" else {"restore": copy}
    async with tqasync.open(**settings) as tq, feed(tq, ahead=3), tq.stream("p", **READ) as stream:
        await stream.load_state_dict(SAVED["fifo"]["stream"])
        assert await read(stream, 1) == expected[:2]
        state = stream.state_dict()
        await tq.checkpoint(tmp_path / "again")
    assert LEAK in caplog.text
    async with tqasync.open(restore=tmp_path / "again") as tq, feed(tq):
        stream = tq.stream("p", **READ)
        await stream.load_state_dict(state)
        assert await read(stream) == expected[2:]


async def test_a_stored_feed_goes_on_without_a_state(today, caplog):
    async with tqasync.open(restore=FOLDER / "checkpoint") as tq, feed(tq):
        assert (await read(tq.stream("p", **READ)))[2:] == rest_of("fifo", today)
    assert LEAK in caplog.text


async def test_a_state_moves_a_stored_feed_before_that_is_opened_again(today):
    async with tqasync.open(restore=FOLDER / "checkpoint") as tq:
        stream = tq.stream("p", **READ)
        await stream.load_state_dict(SAVED["later"]["stream"])
        async with feed(tq):
            assert await read(stream) == rest_of("later", today, 2)

"""`Feed.reweight` changes a running blend, and every way to resume repeats the change."""

import asyncio
import json

import pytest

import tqasync
from tests.client.forked import child
from tests.durable.controllers import restartable
from tests.sources.reading import column, numbered
from tqasync import Blend, ConfigError, Processes, Rank

STEP, AHEAD = 4, 8
READ = {"task": "t", "fields": ["n"], "batch_size": STEP, "rank": Rank(0, 1)}
CURRICULUM = {2: [0, 1], 3: [3, 1], 7: [1, 0]}  # the weights to set after so many steps


def blend(size=60):
    return Blend([numbered(40), numbered(50, 100)], [1, 1], size)


def feed(tq, source=None, **options):
    options = {"tasks": ["t"], "batch_size": STEP, "ahead": AHEAD} | options
    return tq.feed("p", blend() if source is None else source, **options)


async def train(stream, running, stop=None, curriculum=CURRICULUM):
    """The rows of each step up to `stop`. The weights change between steps."""
    steps = []
    async for batch, meta in stream:
        steps.append(batch["n"].tolist())
        if weights := curriculum.get(meta.step + 1):
            await running.reweight(weights)
        if meta.step + 1 == stop:
            break
    return steps


def expected(source, curriculum=CURRICULUM):
    """A reweight follows the rows that are acked, and `AHEAD` more."""
    for steps, weights in curriculum.items():
        source = source.reweight(weights, at=(steps - 1) * STEP + AHEAD)
    return column(source)


def flat(steps):
    return [n for step in steps for n in step]


async def test_new_weights_apply_within_ahead_and_each_source_continues(tq):
    async with feed(tq) as running, tq.stream("p", **READ) as stream:
        assert flat(await train(stream, running)) == expected(blend())
        assert running.total == 60


async def test_later_epochs_keep_the_new_weights_and_a_blend_without_a_size_its_end(tq):
    source, curriculum = blend(None), {2: [3, 1]}
    async with feed(tq, source, epochs=2) as running, tq.stream("p", **READ) as stream:
        assert running.total == 160
        rows = flat(await train(stream, running, curriculum=curriculum))
    assert rows == expected(source, curriculum) + column(source.reweight([3, 1], at=0))
    assert running.total is None


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_shuffled_blend_repeats_no_row_when_it_is_reweighted(tq, ordered):
    options = {"shuffle": True, "ordered": ordered}
    async with feed(tq, **options) as running, tq.stream("p", **READ) as stream:
        rows = flat(await train(stream, running, curriculum={2: [0, 1], 7: [1, 0]}))
    assert len(set(rows)) == 60
    assert sum(n >= 100 for n in rows) == 6 + 20


EPOCHS = {"epochs": 2, "shuffle": True}


@pytest.mark.parametrize("stop", [2, 17])
@pytest.mark.parametrize("saver", ["stream", "feed"])
@pytest.mark.parametrize("load_first", [True, False])
async def test_a_state_repeats_the_reweights_on_a_new_queue(stop, saver, load_first):
    async with tqasync.open() as tq, feed(tq, blend(None), **EPOCHS) as running:
        stream = tq.stream("p", **READ)
        steps = await train(stream, running, stop)
        state = json.dumps((stream if saver == "stream" else running).state_dict())
        steps += await train(stream, running)

    async with tqasync.open() as tq:
        running, stream = feed(tq, blend(None), **EPOCHS), tq.stream("p", **READ)

        async def load():
            if saver == "stream":
                await stream.load_state_dict(json.loads(state))
            else:
                running.load_state_dict(json.loads(state))

        if load_first:
            await load()
        async with running:
            if not load_first:
                await load()
            assert await train(stream, running) == steps[stop:]


async def test_a_shuffling_sampler_resumes_with_the_reweights():
    read = READ | {"sampler": "shuffle", "sampler_options": {"window": 12}}
    async with tqasync.open() as tq, feed(tq) as running:
        stream = tq.stream("p", **read)
        await train(stream, running, 7)
        state, rest = stream.state_dict(), await train(stream, running)
    async with tqasync.open() as tq, feed(tq) as running:
        stream = tq.stream("p", **read)
        await stream.load_state_dict(state)
        assert await train(stream, running) == rest


@pytest.mark.parametrize("curriculum", [CURRICULUM, {}], ids=["made again", "not made again"])
async def test_going_back_on_the_same_queue_keeps_later_reweights(tq, curriculum):
    async with feed(tq) as running:
        stream = tq.stream("p", **READ)
        await train(stream, running, 1)
        state, rest = stream.state_dict(), await train(stream, running, 10)
        await stream.load_state_dict(state)
        assert await train(stream, running, 10, curriculum) == rest


async def test_a_load_undoes_the_reweights_of_another_run_with_a_warning(caplog):
    async with tqasync.open() as tq, feed(tq) as running:
        stream = tq.stream("p", **READ)
        await train(stream, running, 5)
        state = stream.state_dict()
    async with tqasync.open() as tq, feed(tq) as running:
        running.reweight([1, 9])
        stream = tq.stream("p", **READ)
        await stream.load_state_dict(state)
        assert flat(await train(stream, running)) == expected(blend())[5 * STEP :]
    (warning,) = caplog.messages
    assert "has undone the reweight of the feed of partition 'p' to [0.1, 0.9]" in warning


async def test_a_state_of_the_first_release_undoes_a_reweight_within_its_epoch(tq, caplog):
    async with tqasync.open() as first, feed(first, epochs=2):
        stream = first.stream("p", **READ)
        await anext(stream)
        state = stream.state_dict()
    state["sampler"] = state["sampler"].partition("\n")[0]  # as that release saved it
    async with feed(tq, epochs=2) as running:
        running.reweight([0, 1])
        stream = tq.stream("p", **READ)
        await stream.load_state_dict(state)
        assert flat(await train(stream, running, curriculum={})) == (2 * column(blend()))[STEP:]
    assert "has undone the reweight" in caplog.text


@pytest.mark.parametrize("load_first", [True, False])
@pytest.mark.parametrize("epoch", [0, 1])
def test_a_state_from_the_start_of_an_epoch_repeats_the_reweights(epoch, load_first):
    def open_both(tq):
        dataset = tqasync.StreamingDataset(tq.address, "p", **READ)
        return feed(tq, tasks=None), tqasync.StreamingDataLoader(dataset)

    def read(loader):
        return flat(batch["n"].tolist() for batch, _ in loader)

    with tqasync.sync.open() as tq:
        running, loader = open_both(tq)
        with running, loader:
            running.reweight([0, 1])
            if epoch:
                read(loader)
                loader.set_epoch(epoch)
            state, rows = loader.state_dict(), read(loader)
    assert (state["epoch"], state["step"]) == (epoch, 0)
    assert min(rows[AHEAD:]) >= 100
    with tqasync.sync.open() as tq:
        running, loader = open_both(tq)
        if load_first:
            loader.load_state_dict(state)
        with running, loader:
            if not load_first:
                loader.load_state_dict(state)
            assert read(loader) == rows


async def test_a_state_that_lacks_a_reweight_says_so(caplog):
    async with tqasync.open() as tq, feed(tq) as running, tq.stream("p", **READ) as stream:
        running.reweight([0, 1])
        running.state_dict()
        await anext(stream)
        running.reweight([1, 0])
    stream.state_dict()
    before_any_step, after_closing = caplog.messages
    assert "lacks its reweights, as no step was taken" in before_any_step
    assert "take it while the queue is open" in after_closing


@pytest.mark.parametrize("steps", [0, 1])
async def test_a_state_has_a_reweight_that_another_process_has_just_made(tq, steps):
    options = {"ahead": None, "epochs": None, "key": "k", "workers": Processes(1, buffer_size=64)}
    async with feed(tq, **options), tq.stream("p", **READ) as stream:
        for _ in range(steps):
            await anext(stream)
        with child(reweight_once, tq.address, options) as other:
            assert await asyncio.to_thread(other.hear) == "reweighted"
            assert '"weights":[0.0,1.0]' in stream.state_dict()["sampler"]


def reweight_once(pipe, address, options):
    with tqasync.sync.connect(address) as tq, feed(tq, **options) as running:
        running.reweight([0, 1])
        pipe.send("reweighted")
        pipe.recv()


def test_a_loaders_first_state_needs_no_address(monkeypatch):
    with tqasync.sync.open() as tq:
        monkeypatch.setenv("TQASYNC_ADDRESS", tq.address)
        loader = tqasync.StreamingDataLoader(tqasync.StreamingDataset(None, "p", **READ))
        state = loader.state_dict()
        with monkeypatch.context() as another_release:
            another_release.setattr("tqasync._wire.VERSION", 0)
            assert loader.state_dict() == state
        monkeypatch.delenv("TQASYNC_ADDRESS")
        assert loader.state_dict() == state


def test_a_state_can_be_taken_at_exit_when_no_name_can_be_looked_up(monkeypatch):
    with tqasync.sync.open() as tq:
        address = tq.address.replace("127.0.0.1", "localhost")
    dataset = tqasync.StreamingDataset(address, "p", **READ)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # as for `atexit` handlers
    assert tqasync.StreamingDataLoader(dataset).state_dict()["step"] == 0


async def test_only_the_state_of_a_blends_feed_asks_a_controller(tmp_path):
    with restartable(tmp_path) as controller:
        async with (
            tqasync.connect(controller.address, connect_timeout=3600) as tq,  # so a request hangs
            feed(tq, numbered(40)),
            tq.stream("p", **READ) as stream,
        ):
            await anext(stream)
            controller.freeze()
            assert stream.state_dict()["step"] == 1
            controller.thaw()


async def test_a_reweight_just_after_a_load_leaves_the_rows_that_it_counts(tq):
    async with tqasync.open() as first, feed(first) as running:
        stream = first.stream("p", **READ)
        trained = flat(await train(stream, running, 5))
        state = stream.state_dict()
    async with feed(tq) as running:
        stream = tq.stream("p", **READ)
        await stream.load_state_dict(state)
        await running.reweight([0, 1])
        rows = flat(await train(stream, running, curriculum={}))
    assert len(set(trained + rows)) == 60
    assert min(rows[AHEAD:]) >= 100


async def test_a_late_rank_that_loads_after_a_reweight_evicts_no_peer(tq):
    def ranks(queue):
        return [queue.stream("p", **READ | {"batch_size": 2, "rank": Rank(n, 2)}) for n in (0, 1)]

    async with tqasync.open() as first, feed(first):
        streams = ranks(first)
        for stream in streams * 3:
            await anext(stream)
        state = streams[0].state_dict()
    async with feed(tq) as running:
        early, late = ranks(tq)
        await early.load_state_dict(state)
        await anext(early)
        await running.reweight([0, 1])
        await late.load_state_dict(state)
        assert [(await anext(each))[1].step for each in (late, early, late)] == [3, 4, 4]
        assert early.state_dict() == late.state_dict()


@pytest.mark.parametrize("with_state", [True, False])
async def test_a_checkpoint_repeats_the_reweights(tmp_path, with_state):
    async with tqasync.open() as tq, feed(tq) as running:
        stream = tq.stream("p", **READ)
        await train(stream, running, 3)
        state = stream.state_dict()
        await tq.checkpoint(tmp_path / "queue")
    async with tqasync.open(restore=tmp_path / "queue") as tq, feed(tq) as running:
        stream = tq.stream("p", **READ)
        if with_state:
            await stream.load_state_dict(state)
        rows = flat(await train(stream, running, curriculum={7: CURRICULUM[7]}))
    assert rows == expected(blend())[(3 if with_state else 2) * STEP :]


async def test_a_journal_keeps_the_reweights_for_a_running_feed_and_for_the_next(tmp_path):
    with restartable(tmp_path) as controller:
        async with (
            tqasync.connect(controller.address) as tq,
            feed(tq, key="k") as running,
            tq.stream("p", **READ) as stream,
        ):
            steps = await train(stream, running, 2)
            controller.restart()
            steps += await train(stream, running, 7)
        controller.restart()
        async with tqasync.connect(controller.address) as tq, feed(tq, key="k") as running:
            steps += await train(tq.stream("p", **READ), running)
    assert flat(steps) == expected(blend())


async def test_any_caller_that_shares_the_feed_may_reweight_it(tq):
    async with (
        feed(tq, key="k") as owner,
        tqasync.connect(tq.address) as other,
        feed(other, key="k") as sharer,
    ):
        stream = tq.stream("p", **READ)
        steps = await train(stream, sharer, 3)
        await anext(stream)
        await owner.reweight(CURRICULUM[3])  # which the feed has already
        steps += await train(stream, sharer)
    rows = expected(blend())
    assert flat(steps) == rows[:12] + rows[16:]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_loader_saves_a_blocking_feeds_reweight_at_once(num_workers):
    def run(state=None):
        with tqasync.sync.open() as tq, feed(tq) as running:
            dataset = tqasync.StreamingDataset(tq.address, "p", **READ)
            with tqasync.StreamingDataLoader(dataset, num_workers=num_workers) as loader:
                if state:
                    loader.load_state_dict(state)
                steps = []
                for batch, meta in loader:
                    steps.append(batch["n"].tolist())
                    if meta.step == 2:
                        running.reweight([0, 1])
                        state = loader.state_dict()
        assert loader.state_dict()["step"] == 15  # with no controller left to ask
        return steps, state

    steps, state = run()
    assert min(flat(steps[4:])) >= 100
    assert run(state)[0] == steps[3:]


async def test_without_ahead_a_reweight_warns_that_it_comes_late(tq, caplog):
    async with feed(tq, ahead=None, epochs=None, workers=Processes(1, buffer_size=64)) as running:
        rows = flat(await train(tq.stream("p", **READ), running, 70, {1: [0, 1]}))
    assert min(rows[63 * STEP : 64 * STEP]) < 100 <= min(rows[64 * STEP :])
    (warning,) = caplog.messages
    assert "from its batch 64" in warning
    assert "`ahead=`" in warning


async def test_an_epoch_in_the_first_releases_order_is_refused_and_the_next_is_not(tq):
    async with tqasync.open() as first, feed(first, epochs=2):
        stream = first.stream("p", **READ)
        await anext(stream)
        state = stream.state_dict()
    state["sampler"] = state["sampler"].partition("\n")[0]  # as that release saved it
    async with feed(tq, epochs=2) as running:
        stream = tq.stream("p", **READ)
        await stream.load_state_dict(state)
        with pytest.raises(ConfigError, match="wait for its next epoch"):
            running.reweight([0, 1])
        curriculum = {16: [0, 1]}
        rows = flat(await train(stream, running, curriculum=curriculum))
    assert rows == column(blend())[STEP:] + expected(blend(), {1: curriculum[16]})


async def test_a_feed_without_ahead_that_has_put_all_its_rows_is_refused(tq):
    async with feed(tq, ahead=None) as running:
        await running.wait()
        with pytest.raises(ConfigError, match="has put all its rows: give the feed `ahead=`"):
            running.reweight([1, 0])


@pytest.mark.parametrize(
    ("source", "weights", "message"),
    [
        (numbered(9), [1], "its source, the list, is not a Blend"),
        (iter(numbered(9)), [1], "is not a Blend"),
        (tqasync.split(blend(), "9,1").train, [1, 1], "split each source first"),
        (blend(), [1, 1, 1], "2 sources needs as many weights, not 3"),
        (blend(), [1, -1], "negative"),
        (blend(), [0, 0], "all zero"),
        (Blend([numbered(9), []], [1, 0]), [1, 1], "source 1 .* has a weight but no rows"),
    ],
)
async def test_what_cannot_be_reweighted_is_refused_and_the_feed_goes_on(
    tq, source, weights, message
):
    running = feed(tq, source)
    with pytest.raises(ConfigError, match="has not started"):
        running.reweight(weights)
    async with running:
        with pytest.raises(ConfigError, match=message):
            running.reweight(weights)
        assert len(flat(await train(tq.stream("p", **READ), running, 2, {}))) == 8

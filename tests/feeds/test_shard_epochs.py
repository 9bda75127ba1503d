"""Which pass a shard's iteration is: with `set_epoch`, after a look, and after a load."""

import asyncio
import itertools
import random
from contextlib import AsyncExitStack

import pytest

import tqasync
from tests.feeds.pieces import drain, numbers, real
from tqasync import DataConfig, DatasetManager, ExecutionOptions, Processes

ROWS = 24


def manage(tq, ranks=2, source=None, **options):
    options = ExecutionOptions(**{"batch_size": 3, "shuffle": True} | options)
    return DatasetManager(tq, {"d": source or numbers(ROWS)}, DataConfig("all", options), ranks)


async def shards_of(manager, ranks=2, **arguments):
    return [await manager.get_dataset_shard("d", rank, **arguments) for rank in range(ranks)]


async def in_lockstep(shards, stop=None):
    """The steps of one pass, of ranks that wait for each other after every step."""
    steps = []
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(aiter(shard)) for shard in shards]
        while len(steps) != stop:
            shares = await asyncio.gather(*[anext(stream, None) for stream in streams])
            if shares == [None] * len(shares):
                break
            steps.append([n for share in shares for n in real(*share)])
    return steps


async def run_epochs(shards, epochs=range(3)):
    steps = []
    for epoch in epochs:
        for shard in shards:
            shard.set_epoch(epoch)
        steps += await in_lockstep(shards)
    return steps


async def look_and_break(shard):
    async for _ in shard:
        break


async def look_in_a_block(shard):
    async with aiter(shard) as stream:
        await anext(stream)


async def look_and_keep(shard):
    stream = aiter(shard)
    await anext(stream)
    return stream


LOOKS = [look_and_break, look_in_a_block, look_and_keep]


@pytest.fixture
async def unbroken(tq):
    """The steps of three epochs, and the state after two steps of the second."""
    async with manage(tq) as manager:
        shards = await shards_of(manager)
        steps = await run_epochs(shards)
        for shard in shards:
            shard.set_epoch(1)
        await in_lockstep(shards, stop=2)
        return steps, shards[0].state_dict()


@pytest.mark.parametrize("look", LOOKS)
async def test_a_look_at_one_batch_changes_no_epoch(tq, unbroken, look, caplog):
    for lookers, epoch in [([0], None), ([1], 0), ([0], 2), ([0, 1], None), ([0, 1, 1], 0)]:
        async with manage(tq) as manager:
            shards, kept = await shards_of(manager, max_deliveries=1), []
            for rank in lookers:
                if epoch is not None:
                    shards[rank].set_epoch(epoch)
                kept.append(await look(shards[rank]))
            assert await run_epochs(shards) == unbroken[0]
            assert (await tq.status()).partitions == {}
            for stream in filter(None, kept):
                await stream.aclose()
    assert caplog.text == ""


@pytest.mark.parametrize("look", LOOKS)
async def test_a_rank_may_look_while_its_peer_is_in_the_epoch(tq, unbroken, look):
    async with manage(tq) as manager:
        early, late = await shards_of(manager)
        early.set_epoch(0)
        async with aiter(early) as stream:
            share = real(*await anext(stream)) + real(*await anext(stream))
            kept = await look(late)
            late.set_epoch(0)
            assert await drain(late) == [n for step in unbroken[0][:4] for n in step[3:]]
            assert share + await drain(stream) == [n for step in unbroken[0][:4] for n in step[:3]]
        if kept:
            await kept.aclose()
        assert (await tq.status()).partitions == {}


@pytest.mark.parametrize("steps", [2, 3, None])
@pytest.mark.parametrize("peer_is_in", [False, True])
async def test_a_long_look_before_set_epoch_leaves_the_ranks_in_one_pass(
    tq, steps, peer_is_in, caplog
):
    def reorder(columns):
        """Gives no two passes the same shares."""
        return {"n": generator.sample(list(columns["n"]), ROWS)}

    generator = random.Random(0)
    async with manage(tq, transform=reorder, batch_size=ROWS) as manager:
        looker, peer = await shards_of(manager, batch_size=3)
        peer.set_epoch(0)
        stream = aiter(peer)
        share = real(*await anext(stream)) if peer_is_in else []
        for _ in range(2):
            await in_lockstep([looker], stop=steps)
        looker.set_epoch(0)
        assert looker.state_dict()["step"] == looker.state_dict()["epoch"] == 0
        assert sorted(share + await drain(stream) + await drain(looker)) == list(range(ROWS))
        for epoch in (1, 2):
            later = await run_epochs([looker, peer], [epoch])
            assert sorted(itertools.chain(*later)) == list(range(ROWS))
        assert (await tq.status()).partitions == {}
    assert caplog.text == ""


@pytest.mark.parametrize(("epoch", "lookers"), [(None, 1), (None, 2), (1, 2)])
async def test_long_looks_do_not_use_a_loaded_state_up(tq, unbroken, epoch, lookers, caplog):
    steps, state = unbroken
    async with manage(tq) as manager:
        shards = await shards_of(manager, epoch=epoch)
        for shard in shards:
            shard.load_state_dict(state)
        for _ in range(2):
            assert len(await in_lockstep(shards[:lookers], stop=2)) == 2
        for shard in shards:
            shard.set_epoch(0)
            assert shard.state_dict() == state
        assert await run_epochs(shards) == steps[6:]
        assert (await tq.status()).partitions == {}
    assert caplog.text == ""


async def test_going_back_after_whole_passes_have_used_a_state_up_warns(tq, unbroken, caplog):
    steps, state = unbroken
    async with manage(tq) as manager:
        shards = await shards_of(manager)
        for shard in shards:
            shard.load_state_dict(state)
        assert await in_lockstep(shards) + await in_lockstep(shards) == steps[6:]
        assert await run_epochs(shards) == steps
    assert len(caplog.messages) == len(shards)
    assert all("have used up its state of epoch 1" in message for message in caplog.messages)


async def state_of_last_step(tq):
    async with manage(tq) as manager:
        shards = await shards_of(manager, epoch=1)
        await in_lockstep(shards, stop=4)
        return shards[0].state_dict()


@pytest.mark.parametrize("lookers", [1, 2])
@pytest.mark.parametrize("epoch", [None, 1])
async def test_a_look_keeps_a_state_of_an_epochs_last_step(tq, unbroken, epoch, lookers):
    state = await state_of_last_step(tq)
    async with manage(tq) as manager:
        shards = await shards_of(manager)
        for shard in shards:
            shard.load_state_dict(state)
            if epoch is not None:
                shard.set_epoch(epoch)
        for shard in shards[:lookers]:
            await look_and_break(shard)
        assert await run_epochs(shards) == unbroken[0][8:]


async def test_the_loaded_epoch_comes_whole_after_its_empty_rest_with_a_warning(
    tq, unbroken, caplog
):
    state = await state_of_last_step(tq)
    async with manage(tq) as manager:
        shards = await shards_of(manager)
        for shard in shards:
            shard.load_state_dict(state)
        assert await run_epochs(shards, [1, 1]) == unbroken[0][4:8]
    assert "gives epoch 1 again from its start" in caplog.text


async def test_a_state_that_is_not_used_is_warned_of(tq, unbroken, caplog):
    async with manage(tq) as manager:
        shard = await manager.get_dataset_shard("d", 0)
        shard.load_state_dict(unbroken[1])
        assert await run_epochs([shard], [0, 0]) == []
        assert caplog.text == ""
        await run_epochs([shard], [0, 0])
        await manager.get_dataset_shard("d", 0)
    repeated, replaced = caplog.messages
    assert "keeps giving no rows for epoch 0, since its loaded state is at epoch 1" in repeated
    assert "without the state that was loaded into the last one" in replaced


def test_a_look_after_a_load_keeps_a_plain_loaders_finished_epochs_empty():
    def run(state=None):
        with tqasync.sync.open() as tq:
            tq.put("p", {"n": list(range(4))})
            tq.seal("p")
            dataset = tqasync.StreamingDataset(
                tq.address, "p", task="t", fields=["n"], batch_size=2, rank=tqasync.Rank(0, 1)
            )
            loader = tqasync.StreamingDataLoader(dataset)
            if state:
                loader.load_state_dict(state)
                next(iter(loader), None)
            for epoch in range(3):
                loader.set_epoch(epoch)
                for batch, _ in loader:
                    yield epoch, batch["n"].tolist(), loader.state_dict()

    steps = list(run())
    for done in (3, 4):
        assert list(run(steps[done - 1][2])) == steps[done:]


async def test_a_look_with_other_arguments_decides_nothing(tq, unbroken):
    for arguments in ({"batch_size": 1}, {"task": "look"}, {"fields": ["n"]}):
        async with manage(tq) as manager:
            await look_in_a_block(await manager.get_dataset_shard("d", 0, **arguments))
            assert await run_epochs(await shards_of(manager), [0]) == unbroken[0][:4]


async def test_a_look_does_not_use_up_an_iterator(tq):
    async with manage(tq, 1, iter(numbers(7)), shuffle=False) as manager:
        (shard,) = await shards_of(manager, 1)
        await look_in_a_block(shard)
        shard.set_epoch(0)
        assert await drain(shard) == list(range(7))


async def test_an_epoch_that_is_iterated_again_is_whole_again(tq, unbroken):
    async with manage(tq) as manager:
        shards = await shards_of(manager, epoch=0)
        for stop in (2, None, None):
            assert await in_lockstep(shards, stop) == unbroken[0][:4][:stop]
        assert (await tq.status()).partitions == {}


@pytest.mark.parametrize("looks", ["never", "before", "after", "after set_epoch"])
@pytest.mark.parametrize("lookers", [1, 2])
async def test_a_loaded_shard_passes_over_finished_epochs(tq, unbroken, looks, lookers, caplog):
    steps, state = unbroken
    async with manage(tq) as manager:
        shards = await shards_of(manager)
        for rank, shard in enumerate(shards):
            if looks == "before" and rank < lookers:
                await look_in_a_block(shard)
            shard.load_state_dict(state)
            if looks == "after set_epoch":
                shard.set_epoch(1)
            if looks.startswith("after") and rank < lookers:
                await look_in_a_block(shard)
            shard.set_epoch(0)
            assert shard.state_dict() == state
        assert await run_epochs(shards) == steps[6:]
        assert await run_epochs(shards, [0, 1]) == steps[:8]
    assert caplog.text == ""


async def test_a_look_after_a_load_does_not_evict_a_peer(tq, unbroken):
    steps, state = unbroken
    async with manage(tq) as manager:
        early, late = await shards_of(manager, epoch=0)
        early.load_state_dict(state)
        late.load_state_dict(state)
        async with aiter(early) as stream:
            share = real(*await anext(stream))
            await look_and_break(late)
            assert await drain(late) == steps[6][3:] + steps[7][3:]
            assert share + await drain(stream) == steps[6][:3] + steps[7][:3]


def test_a_loader_and_a_plain_loop_pass_over_finished_epochs():
    def run(wrap, state=None):
        with (
            tqasync.sync.open() as tq,
            tqasync.sync.DatasetManager(tq, {"d": numbers(4)}) as manager,
        ):
            batches = wrap(manager.get_dataset_shard("d", 0, batch_size=2))
            if state:
                batches.load_state_dict(state)
            next(iter(batches))
            assert len(list(itertools.islice(batches, 2))) == 2
            for epoch in range(3):
                batches.set_epoch(epoch)
                for batch, _ in batches:
                    yield epoch, batch["n"].tolist(), batches.state_dict()

    for wrap in (tqasync.StreamingDataLoader, lambda shard: shard):
        steps = list(run(wrap))
        assert len(steps) == 6
        assert list(run(wrap, steps[2][2])) == steps[3:]


async def test_states_of_different_epochs_are_refused(tq, unbroken):
    async with manage(tq) as manager:
        first, second = await shards_of(manager)
        first.load_state_dict(unbroken[1])
        second.load_state_dict(unbroken[1] | {"epoch": 2})
        async with aiter(first):
            with pytest.raises(tqasync.ConfigError, match="load the same one on every rank"):
                await drain(second)


@pytest.mark.parametrize("cause", ["a look", "a whole pass", "set_epoch"])
async def test_ranks_on_different_passes_are_named_in_a_warning(tq, cause, caplog):
    async with manage(tq) as manager:
        shards = await shards_of(manager)
        if cause == "set_epoch":
            shards[0].set_epoch(1)
            shards[1].set_epoch(0)
        else:
            await (look_in_a_block if cause == "a look" else drain)(shards[0])
        await in_lockstep(shards)
        await in_lockstep(shards)
    (warning,) = set(caplog.messages)
    assert len(caplog.messages) == 2  # one for each rank
    assert "dataset 'd' work on different passes at once" in warning
    assert "dp_rank 0 on pass " in warning
    assert "dp_rank 1 on pass " in warning


async def test_a_rank_that_is_a_few_steps_ahead_causes_no_warning(tq, caplog):
    async with manage(tq) as manager:
        ahead, behind = await shards_of(manager)
        async with aiter(behind) as stream:
            for _ in range(3):
                await anext(stream)
            await drain(ahead)
            await in_lockstep([ahead], stop=2)
            await drain(stream)
    assert caplog.text == ""


async def test_with_set_epoch_a_rank_may_be_a_whole_pass_ahead(tq, caplog):
    async with manage(tq) as manager:
        ahead, behind = await shards_of(manager, epoch=0)
        await drain(ahead)
        ahead.set_epoch(1)
        assert len(await in_lockstep([ahead, behind])) == 4
    assert caplog.text == ""


async def test_a_rank_that_comes_back_after_the_others_have_gone_on_gets_its_share(caplog):
    rows, workers = numbers(80, 1000), Processes(1, buffer_size=8000)
    async with tqasync.open(capacity=40_000) as tq, manage(tq, 2, rows, workers=workers) as manager:
        looker, other = await shards_of(manager, epoch=0)
        await look_in_a_block(looker)
        assert sorted(await drain(other) + await drain(looker)) == list(range(80))
        assert (await tq.status()).partitions == {}
    assert "without dp_rank 0, so the dataset is read again for it" in caplog.text


async def test_a_longer_look_on_one_rank_is_warned_of_and_never_fills_the_queue(caplog):
    rows, workers = numbers(80, 1000), Processes(1, buffer_size=8000)
    async with tqasync.open(capacity=50_000) as tq, manage(tq, 2, rows, workers=workers) as manager:
        shards = await shards_of(manager, epoch=0)
        await in_lockstep(shards[:1], stop=2)
        for epoch in range(2):
            steps = await run_epochs(shards, [epoch])
            assert sorted(n for step in steps for n in step) == list(range(80))
        assert (await tq.status()).partitions == {}
    assert "different passes at once" in caplog.text


async def test_ranks_may_take_the_epochs_in_different_orders(tq, unbroken):
    async with manage(tq) as manager:
        first, second = await shards_of(manager)
        own, other = await run_epochs([first], [0, 1]), await run_epochs([second], [1, 0])
    assert [a + b for a, b in zip(own, other[4:] + other[:4], strict=True)] == unbroken[0][:8]


async def test_passes_are_freed_if_only_one_rank_sets_its_epochs(tq, unbroken):
    async with manage(tq) as manager:
        shards, steps = await shards_of(manager), []
        for epoch in range(3):
            shards[0].set_epoch(epoch)
            steps += await in_lockstep(shards)
            assert len((await tq.status()).partitions) <= 2
    assert steps == unbroken[0]

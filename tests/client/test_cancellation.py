"""A call that is cancelled at any of its awaits has happened whole or not at all."""

import asyncio
import itertools
import threading

import anyio
import pytest
import torch

import tqasync

ROWS = 4


class CancelledAt:
    """Awaits a call, and cancels it when it suspends for the nth time.

    Cancellation comes either at once, or `late`: when what the call waits for has just happened.
    """

    def __init__(self, call, nth, late, cancel):
        self._call, self._nth, self._late, self._cancel = call, nth, late, cancel

    def __await__(self):
        steps = self._call.__await__()
        resume, value = steps.send, None
        for count in itertools.count():
            try:
                future = resume(value)
            except StopIteration as stop:
                return stop.value
            if count == self._nth:
                if self._late and future is not None:
                    future.add_done_callback(lambda _: self._cancel())
                else:
                    self._cancel()
            try:
                resume, value = steps.send, (yield future)
            except BaseException as error:  # noqa: BLE001
                resume, value = steps.throw, error


async def by_asyncio(call, nth, late):
    async def run():
        await CancelledAt(call, nth, late, asyncio.current_task().cancel)

    task = asyncio.create_task(run())
    await asyncio.wait([task])
    return task.cancelled() or task.result()


async def by_anyio(call, nth, late):
    with anyio.CancelScope() as scope:
        await CancelledAt(call, nth, late, scope.cancel)
    return scope.cancel_called


async def at_every_await(make_call):
    """Yields after each cancelled call, and after those that had no such await left."""
    for cancel, late in ((by_asyncio, False), (by_asyncio, True), (by_anyio, False)):
        for nth in itertools.count():
            cancelled = await cancel(make_call(), nth, late)
            yield
            if not cancelled:
                assert nth > 0
                break


@pytest.fixture(params=[8, 300_000], ids=["small", "large"])
def width(request):
    return request.param


@pytest.fixture
async def tq(shared_memory, width):
    async with tqasync.open(capacity=2 * ROWS * width, shared_memory=shared_memory) as queue:
        yield queue


def filled(width, value, rows=ROWS):
    return torch.full((rows, width), value, dtype=torch.uint8)


async def assert_no_room_is_held(tq, width):
    for partition in (await tq.status()).partitions:
        await tq.clear(partition)
    await tq.put("all", {"x": filled(width, 0, 2 * ROWS)}, timeout=0)
    await tq.clear("all")


async def assert_storage_empties(tq):
    """Deleting is done in the background, so this asks until it is over."""
    while await tq._client._storage.list():
        await tq.status()


async def test_a_cancelled_put_adds_all_its_rows_or_none(tq, width):
    outcomes = set()
    data = {"x": filled(width, 1), "y": filled(width, 2)}
    async for _ in at_every_await(lambda: tq.put("p", data)):
        meta = await tq.find("p")
        outcomes.add(len(meta))
        if meta:
            batch = await tq.get(meta)
            assert all(torch.equal(batch[name], data[name]) for name in data)
        await assert_no_room_is_held(tq, width)
    assert outcomes <= {0, ROWS}
    assert ROWS in outcomes
    await assert_storage_empties(tq)


async def test_a_cancelled_update_changes_all_its_rows_or_none(tq, width):
    meta = await tq.put("p", {"x": filled(width, 0)})
    versions = itertools.count(1)

    def update():
        version = next(versions)
        return tq.update(meta, {"x": filled(width, version)}, tags=[{"v": version}] * ROWS)

    async for _ in at_every_await(update):
        (version,) = {tags.get("v", 0) for tags in (await tq.find("p")).tags}
        assert torch.equal((await tq.get(meta))["x"], filled(width, version))
    assert version == next(versions) - 1
    await assert_no_room_is_held(tq, width)
    await assert_storage_empties(tq)


async def test_a_cancelled_get_keeps_nothing_from_being_freed(tq, width):
    meta = await tq.put("p", {"x": filled(width, 1)})
    async for _ in at_every_await(lambda: tq.get(meta)):
        assert torch.equal((await tq.get(meta))["x"], filled(width, 1))
    await assert_no_room_is_held(tq, width)


async def test_a_cancelled_stage_acks_its_input_exactly_when_it_writes(tq, width):
    await tq.put("in", tags=[{}] * 200)
    stream = tq.stream("in", task="t", fields=[], batch_size=1, ack="manual")
    _, meta = await anext(stream)
    written = 0

    def put():
        return tq.put("out", {"x": filled(width, 1)}, consumes=meta)

    async for _ in at_every_await(put):
        if await tq.find("out"):
            written += 1
            await tq.clear("out")
            _, meta = await anext(stream)
        assert (await tq.status()).partitions["in"].tasks["t"].done == written
    assert written


async def test_a_cancelled_open_or_close_leaves_no_thread_or_task():
    def running():
        threads = {thread for thread in threading.enumerate() if thread.name.startswith("tqasync")}
        return threads | asyncio.all_tasks()

    async def visit():
        async with tqasync.open(capacity="1MB"):
            pass

    before = running()
    async for _ in at_every_await(visit):
        assert running() <= before

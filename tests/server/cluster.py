"""A queue across test hosts, and what must hold when their links fail.

`test_links.py` plays these with short timeouts, and `real_time.py` with the default ones.
"""

import asyncio
import os
import signal
import time
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import tqasync
import tqasync._api.connect  # with torch, which each forked node would otherwise import
from tests.backends.rows import numbers_in, rows
from tests.client.forked import child
from tests.server.hosts import wired_hosts
from tqasync._net.address import Address
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings

MANY_KEYS = 10_000  # an offer of these overfills a socket
LARGE = 1 << 20  # a row's width, for a transfer that outlasts the sockets' buffers


class Node:
    """A process on a host, which runs each `async def work(state, ...)` that it is sent."""

    def __init__(self, stack, host):
        self._child = stack.enter_context(child(_run_node, host))
        self.pid = self._child.process.pid

    def begin(self, work, *arguments):
        self._child.pipe.send((work, arguments))

    def result(self):
        if isinstance(outcome := self._child.hear(), Exception):
            raise outcome
        return outcome

    def call(self, work, *arguments):
        self.begin(work, *arguments)
        return self.result()


def _run_node(pipe, host):
    async def main():
        state = SimpleNamespace(stack=AsyncExitStack(), streams={})
        while True:
            work, arguments = await asyncio.to_thread(pipe.recv)
            try:
                pipe.send(await work(state, *arguments))
            except Exception as error:  # noqa: BLE001 - the test raises it
                pipe.send(error)

    host.enter()
    asyncio.run(main())


async def open_queue(state, ip):
    state.tq = await tqasync.open(host=ip, capacity="64MB")
    return state.tq.address


async def connect(state, address):
    state.tq = await tqasync.connect(address)


async def attach_unit(state, address):
    unit = run_unit(Address.parse(address), Settings.load(capacity="64MB"))
    state.attachment = await state.stack.enter_async_context(unit)


async def put(state, partition, number, width=1):
    await state.tq.put(partition, rows([number], width))


async def get(state, partition):
    return numbers_in(await state.tq.get(await state.tq.find(partition)))


async def take(state, partition):
    """Ack the last row of this node's stream, and return the next."""
    if partition not in state.streams:
        how = {"task": "t", "fields": ["n", "x"], "batch_size": 1}
        state.streams[partition] = state.tq.stream(partition, **how)
    batch, _ = await anext(state.streams[partition])
    return numbers_in(batch)


async def take_on_a_new_connection(state, partition):
    how = {"task": "t", "fields": ["n", "x"], "batch_size": 1}
    async with tqasync.stream(state.tq.address, partition, **how) as stream:
        return numbers_in((await anext(stream))[0])


async def put_many_keys(state):
    keys = [f"{n:0200}" for n in range(MANY_KEYS)]
    await state.tq.put("keys", rows(range(len(keys)), 1), keys=keys)


async def wait_for_many_keys(state):
    """Have a stream wait for the rows of `put_many_keys`."""
    await state.tq.declare("keys")
    stream = state.tq.stream("keys", task="t", fields=["n"], batch_size=MANY_KEYS)
    state.step = asyncio.create_task(anext(stream))
    while not (await state.tq.status()).partitions["keys"].tasks:  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def count_keys(state):
    _, meta = await state.step
    return len(meta.keys)


async def until_units(state, count):
    while len((await state.tq.status()).units) != count:  # noqa: ASYNC110 - nothing announces it
        await asyncio.sleep(0.05)


async def until_the_unit_ends(state):
    return await state.attachment.ended


async def is_attached(state):
    return not state.attachment.ended.done()


async def progress(state, partition):
    task = (await state.tq.status()).partitions[partition].tasks["t"]
    return task.done, task.leased


@contextmanager
def running_queue(count):
    """Yield some hosts, and a function that starts a node on one. The first has the controller."""
    with wired_hosts(count) as hosts, ExitStack() as stack:
        head = Node(stack, hosts[0])
        address = head.call(open_queue, hosts[0].ip)

        def node_on(host, role=connect):
            node = Node(stack, host)
            node.call(role, address)
            return node

        yield hosts, head, node_on


def unsent_bytes(host):
    """The most that any socket of a host has yet to deliver."""
    _, *sockets = Path(f"/proc/{host.pid}/net/tcp").read_text().splitlines()
    return max(int(line.split()[4].partition(":")[0], 16) for line in sockets)


def lose_a_host():
    """Silence a host with something in flight on each kind of socket, beside a paused process.

    Returns the seconds after which every loss had been noticed.
    """
    with running_queue(3) as ((near, far, other), head, node_on):
        for partition in ("quiet", "busy", "paused"):
            head.call(put, partition, 0)
        head.call(put, "large", 0, LARGE)
        unit = node_on(far, attach_unit)  # first, so that each client knows of it
        quiet, busy, uploader, downloader = (node_on(far) for _ in range(4))
        paused, reader = node_on(other), node_on(near)
        for node, partition in ((quiet, "quiet"), (busy, "busy"), (paused, "paused")):
            assert node.call(take, partition) == [0]
        downloader.call(get, "large")
        uploader.call(put, "on the unit", 7, LARGE)
        assert reader.call(get, "on the unit") == [7]
        paused.call(wait_for_many_keys)
        os.kill(paused.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, paused.pid, os.WSTOPPED)
        head.call(put_many_keys)

        far.silence()
        start = time.monotonic()
        head.call(put, "busy", 1)  # which the controller offers to the silent consumer
        reader.begin(get, "on the unit")
        uploader.begin(put, "never", 0, LARGE)
        downloader.begin(get, "large")
        unit.begin(until_the_unit_ends)
        assert head.call(take, "quiet") == [0]
        assert sorted(head.call(take, "busy") + head.call(take, "busy")) == [0, 1]
        with pytest.raises(tqasync.DataLost):
            reader.result()
        for node in (uploader, downloader):
            with pytest.raises(tqasync.Disconnected):
                node.result()
        assert unit.result() is None
        seconds = time.monotonic() - start

        assert unsent_bytes(near) > 100_000  # for the paused process
        os.kill(paused.pid, signal.SIGCONT)
        assert paused.call(count_keys) == MANY_KEYS
        head.call(put, "paused", 1)
        assert paused.call(take, "paused") == [1]
        assert head.call(progress, "paused") == (1, 1)
        return seconds


def ride_out(fault, seconds):
    """Cut a host off for a while, in the midst of calls and transfers in both directions."""
    with running_queue(2) as ((near, far), head, node_on):
        head.call(put, "leased", 0)
        head.call(put, "later", 3)
        head.call(put, "large", 5, LARGE)
        unit = node_on(far, attach_unit)  # first, so that each client knows of it
        consumer, uploader, downloader, newcomer = (node_on(far) for _ in range(4))
        reader, writer = node_on(near), node_on(near)
        assert consumer.call(take, "leased") == [0]
        head.call(put, "leased", 1)
        uploader.call(put, "on the unit", 7, LARGE)
        assert reader.call(get, "on the unit") == [7]

        fault(far)
        consumer.begin(take, "leased")
        uploader.begin(put, "uploaded", 8, LARGE)
        downloader.begin(get, "large")
        newcomer.begin(take_on_a_new_connection, "later")
        reader.begin(get, "on the unit")
        writer.begin(put, "leased", 2)
        time.sleep(seconds)
        far.restore()

        outcomes = [each.result() for each in (consumer, downloader, newcomer, reader)]
        assert outcomes == [[1], [5], [3], [7]]
        uploader.result()
        writer.result()
        assert head.call(get, "uploaded") == [8]
        assert consumer.call(take, "leased") == [2]
        assert head.call(progress, "leased") == (2, 1)
        assert unit.call(is_attached)

"""Runs one chaos test: starts the pipeline, injects faults, drains it, and looks for leftovers.

A later fault could cure a hang, so after each burst every call that it caught must end, and every
stage must work again. The seed decides the faults and the data; timing decides the rest.
"""

import asyncio
import signal
import socket
from contextlib import AsyncExitStack, suppress
from random import Random

import tqasync
from tests.chaos import pipeline
from tests.chaos.faults import GRACE, STAGES, Faults
from tests.chaos.supervisor import Child, Supervisor
from tests.proxy import proxy_to
from tests.servers.redis import RedisServer
from tqasync._controller import journal_writer
from tqasync._net.address import Address

BACKENDS = ("files", "redis")
_ROLES = {  # for each: how many processes, what they run, and the call that shows progress
    "producer": (2, pipeline.produce, "put"),
    "roller": (2, pipeline.roll, "roll"),
    "scorer": (2, pipeline.score, "update"),
    "trainer": (pipeline.RANKS, pipeline.train, "samples"),
}
_REDIS_FLAGS = "--appendonly yes --appendfsync always --auto-aof-rewrite-min-size 8mb"
_TOKEN = "chaos"
_EMPTY_STATE = {"lock": 0, "journal.sqlite": 64 << 10}  # the files that stay, and their bounds


async def run(
    folder,
    backend,
    seed,
    faults,
    *,
    timeout=60,
    gc_timeout=None,
    only=None,
    bug=None,
    progress=None,
):
    """Run the pipeline under `faults` faults, and return the `History`.

    A wait of `timeout` seconds is a hang, and orphan blobs must go within `gc_timeout`. `only`
    names the faults to choose from, and `bug` is called in each controller as it starts.
    """

    def prepare(role):
        journal_writer._WORTH_COMPACTING = 16 << 10  # several times a second
        if bug and role == "controller":
            bug()

    (folder / "tmp").mkdir(parents=True)
    async with AsyncExitStack() as stack:
        chaos = _Run(folder, Random(seed), timeout, gc_timeout or timeout, stack)
        await chaos.set_up(backend, seed, prepare)
        await chaos.run_until_crash(chaos.inject_faults(faults, only, progress or (lambda _: None)))
    return chaos.supervisor.history


class _Run:
    """The processes, proxies and phases of one run."""

    def __init__(self, folder, random, timeout, gc_timeout, stack):
        self._folder = folder
        self._random = random
        self._timeout = timeout
        self._gc_timeout = gc_timeout
        self._stack = stack
        self._redis = self._redis_proxy = None

    async def set_up(self, backend, seed, prepare):
        storage = await self._start_redis() if backend == "redis" else str(self._folder / "blobs")
        await pipeline.warm_up(storage)
        port = self._reserve(0)
        self._address = f"tq://{_TOKEN}@127.0.0.1:{port}"
        common = {"warn_after": self._timeout / 3}
        self._client = common | {"reconnect_timeout": self._timeout}
        settings = common | {
            "state_dir": self._folder / "state", "storage": storage, "port": port, "token": _TOKEN,
            "storage_options": {"patience": self._timeout} if self._redis else {},
            "capacity": "16MB", "grace": GRACE, "reconnect_timeout": 1,
        }  # fmt: skip
        children = [Child("controller", 0, pipeline.serve_controller, settings)]
        for role, (count, work, _) in _ROLES.items():
            for index in range(count):
                proxy = await self._stack.enter_async_context(proxy_to(self._address))
                settings = self._client | {"address": proxy.address}
                children.append(Child(role, index, work, settings, proxy))
        self.supervisor = Supervisor(self._folder, seed, prepare)
        self.supervisor.children = children
        self._controller = children[0]
        self._stack.push_async_callback(self.supervisor.stop_all, self._timeout)

    async def _start_redis(self):
        self._redis = RedisServer(self._folder, *_REDIS_FLAGS.split())
        self._reserve(self._redis.port)
        self._stack.enter_context(self._redis)
        proxy = proxy_to(f"tq://{_TOKEN}@127.0.0.1:{self._redis.port}")
        self._redis_proxy = await self._stack.enter_async_context(proxy)
        return f"redis://127.0.0.1:{Address.parse(self._redis_proxy.address).port}"

    def _reserve(self, port):
        """Keep a server's port from being given to another process while the server is down."""
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", port))
        return holder.getsockname()[1]

    async def run_until_crash(self, work):
        tasks = [asyncio.create_task(job) for job in (work, self.supervisor.crashed.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not tasks[0].cancelled():
            with suppress(_Hang):
                tasks[0].result()

    async def inject_faults(self, count, only, progress):
        supervisor, random = self.supervisor, self._random
        choices = Faults(supervisor, self._redis, self._redis_proxy).choices()
        weights = {name: choices[name][0] for name in only or choices}
        names = random.choices(list(weights), list(weights.values()), k=count)

        supervisor.start(self._controller)
        await self._call_controller(pipeline.declare)
        for child in supervisor.with_role(*STAGES):
            supervisor.start(child)
        await self._wait_for("the pipeline to start", self._recovered())
        while names:
            size = random.randint(1, 10)
            burst, names = names[:size], names[size:]
            work = [self._inject(name, choices[name][1], Random(random.random())) for name in burst]
            await self._wait_for(f"the faults {burst} to land", asyncio.gather(*work))
            await self._wait_for(f"the pipeline to recover from {burst}", self._recovered())
            progress(count - len(names))
        await self._drain()
        await self._inspect()

    async def _inject(self, name, fault, random):
        await asyncio.sleep(random.uniform(0, GRACE))
        self.supervisor.note("fault", name=name)
        await fault(random)

    async def _recovered(self):
        """Wait until every call that is now in flight has ended, and every stage has worked."""
        history = self.supervisor.history
        now = history.length

        def has_worked(child):
            call = history.latest.get((child.who, _ROLES[child.role][2]))
            return call and call.ended > now

        await self.supervisor.wait_until(
            lambda: (
                all(call.began > now for call in history.in_flight.values())
                and all(map(has_worked, self.supervisor.with_role(*STAGES)))
            )
        )

    async def _drain(self):
        """End stage after stage. Each seal is followed by the controller's death."""
        supervisor = self.supervisor
        supervisor.closing.value = True
        await self._wait_for_exit("the producers to stop", "producer")
        for partition, roles in [("prompts", ["roller"]), ("train", ["scorer", "trainer"])]:
            await self._call_controller(lambda tq, partition=partition: tq.seal(partition))
            await supervisor.kill(self._controller)
            supervisor.start(self._controller)
            await self._wait_for_exit(f"the end of {partition!r}", *roles)
        # A rank that is lost after the other has ended voids its acks, and the job starts again.
        for child in supervisor.with_role("trainer"):
            supervisor.start(child)
        await self._wait_for_exit("the ranks to end again", "trainer")

    async def _inspect(self):
        supervisor = self.supervisor
        status = await self._call_controller(lambda tq: tq.status())
        for name, held in status.partitions.items():
            done = {task: counts.done for task, counts in held.tasks.items()}
            supervisor.note("status", partition=name, rows=held.rows, bytes=held.bytes, done=done)
        # Before the controller closes, since it then deletes whatever it has lost track of.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._gc_timeout):
                while self._blobs():  # noqa: ASYNC110 - nothing announces a collection
                    await asyncio.sleep(0.02)
        self._report("blobs", self._blobs())
        supervisor.signal(self._controller, signal.SIGTERM)
        await self._wait_for_exit("the controller to stop", "controller")
        sizes = {path.name: path.stat().st_size for path in (self._folder / "state").iterdir()}
        large = [(name, size) for name, size in sizes.items() if size > _EMPTY_STATE.get(name, -1)]
        self._report("state", large)
        self._report("temporary files", [path.name for path in (self._folder / "tmp").iterdir()])
        supervisor.note("finished")

    def _blobs(self):
        if self._redis:
            return [key.decode() for key in self._redis.command("KEYS", "*")]
        return [path.name for path in self._folder.glob("blobs/*/*") if path.name != "owner"]

    def _report(self, kind, things):
        if things:
            self.supervisor.note("left", kind=kind, things=things)

    async def _call_controller(self, call):
        supervisor = self.supervisor

        async def connect_and_call():
            await supervisor.wait_until(
                lambda: (self._controller.who, "serve") in supervisor.history.latest
            )
            async with tqasync.connect(self._address, **self._client) as tq:
                return await call(tq)

        return await self._wait_for("the controller to answer", connect_and_call())

    async def _wait_for_exit(self, what, *roles):
        await self._wait_for(what, self.supervisor.wait_exited(*self.supervisor.with_role(*roles)))

    async def _wait_for(self, what, work):
        try:
            async with asyncio.timeout(self._timeout):
                return await work
        except TimeoutError:
            calls = list(map(str, self.supervisor.history.in_flight.values()))
            self.supervisor.note("hang", text=f"waited {self._timeout} s for {what}", calls=calls)
            raise _Hang from None


class _Hang(Exception):
    pass

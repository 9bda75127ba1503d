"""One run: start the pipeline, send bursts of faults, drain it, and look at what is left.

A later fault could cure a hang, so after each burst every call that it caught must end, and every
stage must work again. The seed decides the faults and the data; the scheduler decides the rest.
"""

import asyncio
import signal
import socket
from contextlib import AsyncExitStack, suppress
from random import Random

import tqasync
from tests.chaos import pipeline
from tests.chaos.crew import Crew, Member
from tests.chaos.faults import GRACE, STAGES, Faults
from tests.proxy import proxy_to
from tests.servers.redis import RedisServer
from tqasync._controller import journal_writer
from tqasync._net.address import Address

BACKENDS = ("files", "redis")
_WORK = {  # how many play each role, what they run, and the call that shows them at work
    "producer": (2, pipeline.produce, "put"),
    "roller": (2, pipeline.roll, "roll"),
    "scorer": (2, pipeline.score, "update"),
    "trainer": (pipeline.RANKS, pipeline.train, "samples"),
}
_REDIS_FLAGS = "--appendonly yes --appendfsync always --auto-aof-rewrite-min-size 8mb"
_TOKEN = "chaos"
_EMPTY_STATE = {"lock": 0, "journal.sqlite": 64 << 10}  # the files that stay, and their bounds


async def run(
    folder, backend, seed, faults, *, patience=60, sweeping=None, only=None, bug=None, progress=None
):
    """Returns the `History`. A wait of `patience` seconds is a hang, and blobs get `sweeping`.

    `only` names the faults to choose from, and `bug` is called in each controller as it starts.
    """

    def prepare(role):
        journal_writer._WORTH_COMPACTING = 16 << 10  # several times a second
        if bug and role == "controller":
            bug()

    (folder / "tmp").mkdir(parents=True)
    async with AsyncExitStack() as stack:
        it = _Run(folder, Random(seed), patience, sweeping or patience, stack)
        await it.set_up(backend, seed, prepare)
        await it.unless_it_crashes(it.play(faults, only, progress or (lambda count: None)))
    return it.crew.history


class _Run:
    def __init__(self, folder, random, patience, sweeping, stack):
        self._folder = folder
        self._random = random
        self._patience = patience
        self._sweeping = sweeping
        self._stack = stack
        self._redis = self._redis_proxy = None

    async def set_up(self, backend, seed, prepare):
        storage = await self._start_redis() if backend == "redis" else str(self._folder / "blobs")
        await pipeline.warm_up(storage)
        port = self._reserve(0)
        self._address = f"tq://{_TOKEN}@127.0.0.1:{port}"
        common = {"warn_after": self._patience / 3}
        self._client = common | {"reconnect_timeout": self._patience}
        settings = common | {
            "state_dir": self._folder / "state", "storage": storage, "port": port, "token": _TOKEN,
            "storage_options": {"patience": self._patience} if self._redis else {},
            "capacity": "16MB", "grace": GRACE, "reconnect_timeout": 1,
        }  # fmt: skip
        members = [Member("controller", 0, pipeline.control, settings)]
        for role, (count, work, _) in _WORK.items():
            for index in range(count):
                proxy = await self._stack.enter_async_context(proxy_to(self._address))
                settings = self._client | {"address": proxy.address}
                members.append(Member(role, index, work, settings, proxy))
        self.crew = Crew(self._folder, seed, prepare)
        self.crew.members = members
        self._controller = members[0]
        self._stack.push_async_callback(self.crew.dismiss, self._patience)

    async def _start_redis(self):
        self._redis = RedisServer(self._folder, *_REDIS_FLAGS.split())
        self._reserve(self._redis.port)
        self._stack.enter_context(self._redis)
        proxy = proxy_to(f"tq://{_TOKEN}@127.0.0.1:{self._redis.port}")
        self._redis_proxy = await self._stack.enter_async_context(proxy)
        return f"redis://127.0.0.1:{Address.parse(self._redis_proxy.address).port}"

    def _reserve(self, port):
        """Keep the system from giving a server's port to a stranger while the server is down."""
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", port))
        return holder.getsockname()[1]

    async def unless_it_crashes(self, work):
        tasks = [asyncio.create_task(it) for it in (work, self.crew.crashed.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not tasks[0].cancelled():
            with suppress(_Hang):
                tasks[0].result()

    async def play(self, count, only, progress):
        crew, random = self.crew, self._random
        menu = Faults(crew, self._redis, self._redis_proxy).menu()
        weights = {name: menu[name][0] for name in only or menu}
        names = random.choices(list(weights), list(weights.values()), k=count)

        crew.start(self._controller)
        await self._ask(pipeline.declare)
        for member in crew.playing(*STAGES):
            crew.start(member)
        await self._within("the pipeline to start", self._recovery())
        while names:
            size = random.randint(1, 10)
            burst, names = names[:size], names[size:]
            work = [self._strike(it, menu[it][1], Random(random.random())) for it in burst]
            await self._within(f"the faults {burst} to land", asyncio.gather(*work))
            await self._within(f"the pipeline to recover from {burst}", self._recovery())
            progress(count - len(names))
        await self._drain()
        await self._inspect()

    async def _strike(self, name, fault, random):
        await asyncio.sleep(random.uniform(0, GRACE))
        self.crew.note("fault", name=name)
        await fault(random)

    async def _recovery(self):
        history = self.crew.history
        now = history.length

        def works(member):
            call = history.latest.get((member.who, _WORK[member.role][2]))
            return call and call.ended > now

        await self.crew.until(
            lambda: (
                all(call.began > now for call in history.under_way.values())
                and all(map(works, self.crew.playing(*STAGES)))
            )
        )

    async def _drain(self):
        """End stage after stage. Each seal is followed by the controller's death."""
        crew = self.crew
        crew.closing.value = True
        await self._within("the producers to stop", crew.gone(*crew.playing("producer")))
        for partition, roles in [("prompts", ["roller"]), ("train", ["scorer", "trainer"])]:
            await self._ask(lambda tq, partition=partition: tq.seal(partition))
            await crew.kill(self._controller)
            crew.start(self._controller)
            await self._within(f"the end of {partition!r}", crew.gone(*crew.playing(*roles)))
        # A rank that is lost after the other has ended voids its acks, and the job starts again.
        for member in crew.playing("trainer"):
            crew.start(member)
        await self._within("the ranks to end again", crew.gone(*crew.playing("trainer")))

    async def _inspect(self):
        crew = self.crew
        status = await self._ask(lambda tq: tq.status())
        for name, it in status.partitions.items():
            done = {task: its.done for task, its in it.tasks.items()}
            crew.note("status", partition=name, rows=it.rows, bytes=it.bytes, done=done)
        # Before the controller closes, since it then deletes whatever it has lost track of.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._sweeping):
                while self._blobs():  # noqa: ASYNC110 - nothing announces a sweep
                    await asyncio.sleep(0.02)
        self._report("blobs", self._blobs())
        crew.signal(self._controller, signal.SIGTERM)
        await self._within("the controller to stop", crew.gone(self._controller))
        sizes = {it.name: it.stat().st_size for it in (self._folder / "state").iterdir()}
        self._report("state", [it for it in sizes.items() if it[1] > _EMPTY_STATE.get(it[0], -1)])
        self._report("temporary files", [it.name for it in (self._folder / "tmp").iterdir()])
        crew.note("finished")

    def _blobs(self):
        if self._redis:
            return [key.decode() for key in self._redis.command("KEYS", "*")]
        return [it.name for it in self._folder.glob("blobs/*/*") if it.name != "owner"]

    def _report(self, kind, things):
        if things:
            self.crew.note("left", kind=kind, things=things)

    async def _ask(self, call):
        crew = self.crew

        async def ask():
            await crew.until(lambda: (self._controller.who, "serve") in crew.history.latest)
            async with tqasync.connect(self._address, **self._client) as tq:
                return await call(tq)

        return await self._within("the controller to answer", ask())

    async def _within(self, what, work):
        try:
            async with asyncio.timeout(self._patience):
                return await work
        except TimeoutError:
            calls = list(map(str, self.crew.history.under_way.values()))
            self.crew.note("hang", text=f"waited {self._patience} s for {what}", calls=calls)
            raise _Hang from None


class _Hang(Exception):
    pass

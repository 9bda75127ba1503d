"""Runs one scenario: starts its job, injects faults, drains it, and looks for leftovers.

A later fault could cure a hang, so after each burst every call that it caught must end, and every
stage must work again. The seed decides the faults and the data; timing decides the rest.
"""

import asyncio
import signal
import socket
from contextlib import AsyncExitStack, suppress
from functools import partial
from random import Random

from tests.chaos.faults import LOST_WITHIN, LongPauses, QuickFaults, Silences
from tests.chaos.jobs import common
from tests.chaos.scenarios import GRACE
from tests.chaos.supervisor import Child, Supervisor
from tests.proxy import proxy_to
from tests.server.hosts import wired_hosts
from tests.servers.redis import RedisServer
from tqasync._controller import journal_writer
from tqasync._net.address import Address
from tqasync.backends.memory import _unit

_REDIS_FLAGS = "--appendonly yes --appendfsync always --auto-aof-rewrite-min-size 8mb"
_TOKEN = "chaos"
_EMPTY_STATE = {"lock": 0, "journal.sqlite": 64 << 10}  # the files that stay, and their bounds


async def run(
    folder,
    scenario,
    seed,
    faults,
    *,
    timeout=60,
    gc_timeout=None,
    only=None,
    bug=None,
):
    """Run a scenario under `faults` faults, and return the `History`.

    A wait of `timeout` seconds is a hang, and orphan blobs must go within `gc_timeout`. `only`
    names the faults to choose from, and `bug` is called in each process as it starts.
    """

    def prepare():
        journal_writer._WORTH_COMPACTING = 16 << 10  # several times a second
        _unit.RETENTION = 0.02  # so that blobs move and pages are released under the readers
        if bug:
            bug()

    (folder / "tmp").mkdir(parents=True)
    async with AsyncExitStack() as stack:
        chaos = _Run(folder, scenario, Random(seed), timeout, gc_timeout or timeout, stack)
        await chaos.set_up(seed, prepare)
        await chaos.run_until_crash(chaos.inject_faults(faults, only))
    return chaos.supervisor.history


class _Run:
    """The processes, proxies and phases of one run."""

    def __init__(self, folder, scenario, random, timeout, gc_timeout, stack):
        self._folder = folder
        self._scenario, self._job = scenario, scenario.job
        self._random = random
        self._timeout = timeout
        self._gc_timeout = gc_timeout
        self._stack = stack
        self._redis = self._redis_proxy = None
        self._hosts = [None, None]
        """Where the first and the second process of each role run. None is this host."""

    async def set_up(self, seed, prepare):
        scenario = self._scenario
        storage = await self._start_storage()
        await common.warm_up(storage, self._folder)
        if scenario.faults == "silences":
            self._hosts = self._stack.enter_context(wired_hosts(2))
        near = self._hosts[0]
        host, port = near.ip if near else "127.0.0.1", self._reserve(0)
        self._address = f"tq://{_TOKEN}@{host}:{port}"
        self._client = {"warn_after": self._timeout / 3}
        settings = self._client | {
            "state_dir": self._folder / "state", "storage": storage, "capacity": "32MB",
            "storage_options": {"patience": self._timeout} if self._redis else {},
            "host": host, "port": port, "token": _TOKEN,
        }  # fmt: skip
        if scenario.grace:
            self._client["reconnect_timeout"] = self._timeout
            # A restarted controller must not give up on the first unit.
            restart_timeout = 15 if scenario.backend == "memory" else 1
            settings |= {"grace": scenario.grace, "reconnect_timeout": restart_timeout}
        self._controller = Child("controller", 0, common.serve_controller, settings, host=near)
        self._operator = Child("operator", 0, None, self._client | {"address": self._address})
        self._operator.host = near
        children = [self._controller, self._operator]
        for index in range(2 if scenario.backend == "memory" else 0):
            children.append(await self._child("unit", index, common.serve_unit, capacity="64MB"))
        for name, role in self._job.roles.items():
            for index in range(role.count):
                over_http = {"shared_memory": False} if index and not near else {}
                children.append(await self._child(name, index, role.work, **over_http))
        self.supervisor = Supervisor(self._folder, seed, prepare, scenario.load)
        self.supervisor.children = children
        self._stack.push_async_callback(self.supervisor.stop_all, self._timeout)

    async def _child(self, role, index, work, **settings):
        """A child that reaches the controller through a proxy, if its connection is to be cut."""
        proxy = None
        if self._scenario.faults == "quick":
            proxy = await self._stack.enter_async_context(proxy_to(self._address))
        settings |= self._client | {"address": proxy.address if proxy else self._address}
        return Child(role, index, work, settings, proxy, self._hosts[index])

    async def _start_storage(self):
        """Start the scenario's backend if it is a server, and return its URL."""
        if self._scenario.backend != "redis":
            return "memory://" if self._scenario.backend == "memory" else self._folder / "blobs"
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

    def _faults(self):
        scenario, supervisor = self._scenario, self.supervisor
        if scenario.faults == "pauses":
            return LongPauses(supervisor, self._job, scenario.time_scale)
        if scenario.faults == "silences":
            at_deadline = partial(self._operate, _note_deadline)
            return Silences(supervisor, self._hosts[1], at_deadline, scenario.time_scale)
        return QuickFaults(supervisor, self._job, self._redis, self._redis_proxy)

    async def inject_faults(self, count, only):
        supervisor, random, faults = self.supervisor, self._random, self._faults()
        choices = faults.choices()
        weights = {name: choices[name].weight for name in only or choices}
        names = random.choices(list(weights), list(weights.values()), k=count)

        supervisor.start(self._controller)
        await self._operate(self._job.declare)
        for unit in supervisor.with_role("unit"):
            supervisor.start(unit)
        await self._wait_for("the units to attach", supervisor.wait_until(self._has_all_units))
        for child in supervisor.with_role(*self._job.roles):
            supervisor.start(child)
        await self._wait_for("the job to start", self._recovered())
        while names:
            size = random.randint(1, faults.most_at_once)
            burst, names = names[:size], names[size:]
            work = [self._inject(name, choices[name], Random(random.random())) for name in burst]
            await self._wait_for(f"{burst} to land", asyncio.gather(*work), faults.longest)
            await self._wait_for(f"the job to recover from {burst}", self._recovered())
        await self._drain()
        await self._inspect()

    async def _inject(self, name, fault, random):
        await asyncio.sleep(random.uniform(0, GRACE))
        self.supervisor.note(
            "fault", name=name, harmless=fault.harmless and not self._scenario.grace
        )
        await fault.inject(random)

    def _has_all_units(self):
        history = self.supervisor.history
        lost = {note["who"]: note["index"] for note in history.noted("unit lost")}
        return all(
            (call := history.latest.get((unit.who, "attach")))
            and call.ended > lost.get(unit.who, 0)
            for unit in self.supervisor.with_role("unit")
        )

    async def _recovered(self):
        """Wait until every call that is now in flight has ended, and every stage has worked."""
        history, roles = self.supervisor.history, self._job.roles
        now = history.length

        def has_worked(child):
            call = history.latest.get((child.who, roles[child.role].progress))
            return call and call.began > now

        await self.supervisor.wait_until(
            lambda: (
                all(call.began > now for call in history.in_flight.values())
                and all(map(has_worked, self.supervisor.with_role(*roles)))
                and self._has_all_units()
            )
        )
        self.supervisor.note("recovered")

    async def _drain(self):
        """End stage after stage. Each ending is followed by the controller's death."""
        supervisor = self.supervisor
        supervisor.closing.value = True
        await self._wait_for_exit(*self._job.stopping)
        for action, roles in self._job.endings:
            await self._operate(action)
            await supervisor.kill(self._controller)
            supervisor.start(self._controller)
            await self._wait_for_exit(*roles)
        for child in supervisor.with_role(*self._job.lockstep):
            supervisor.start(child)
        await self._wait_for_exit(*self._job.lockstep)

    async def _inspect(self):
        supervisor = self.supervisor
        await self._operate(_note_status)
        # Before the controller closes, since it then deletes whatever it has lost track of.
        await self._operate(self._note_blobs, self._gc_timeout)
        supervisor.signal(self._controller, signal.SIGTERM)
        await self._wait_for_exit("controller", "unit")
        sizes = {path.name: path.stat().st_size for path in (self._folder / "state").iterdir()}
        large = [(name, size) for name, size in sizes.items() if size > _EMPTY_STATE.get(name, -1)]
        self._report("state", large)
        self._report("temporary files", [path.name for path in (self._folder / "tmp").iterdir()])
        supervisor.note("finished")

    async def _note_blobs(self, context, tq):
        async def blobs():
            if self._scenario.backend == "memory":
                return await tq._client.checkpoints.storage._storage.list()
            if self._redis:
                return [key.decode() for key in self._redis.command("KEYS", "*")]
            return [path.name for path in self._folder.glob("blobs/*/*") if path.name != "owner"]

        with suppress(TimeoutError):
            async with asyncio.timeout(self._gc_timeout):
                while await blobs():  # noqa: ASYNC110 - nothing announces a collection
                    await asyncio.sleep(0.02)
        if left := await blobs():
            context.recorder.note("left", kind="blobs", things=left[:20])

    def _report(self, kind, things):
        if things:
            self.supervisor.note("left", kind=kind, things=things)

    async def _operate(self, action, takes=0):
        """Run an action in a process on the controller's host, once the controller serves."""
        supervisor = self.supervisor

        async def operate():
            latest = supervisor.history.latest
            await supervisor.wait_until(lambda: (self._controller.who, "serve") in latest)
            self._operator.work = common.operator(action)
            supervisor.start(self._operator)
            await supervisor.wait_exited(self._operator)

        await self._wait_for("the controller to answer", operate(), takes)

    async def _wait_for_exit(self, *roles):
        exits = self.supervisor.wait_exited(*self.supervisor.with_role(*roles))
        await self._wait_for(f"each {' and '.join(roles)} to end", exits)

    async def _wait_for(self, what, work, takes=0):
        """Wait for work that may rightly take `takes` seconds. Much longer is a hang."""
        seconds = self._timeout + takes
        try:
            async with asyncio.timeout(seconds):
                return await work
        except TimeoutError:
            calls = list(map(str, self.supervisor.history.in_flight.values()))
            self.supervisor.note("hang", text=f"waited {seconds} s for {what}", calls=calls)
            raise _Hang from None


async def _note_status(context, tq):
    for name, held in (await tq.status()).partitions.items():
        context.recorder.note(
            "status", partition=name, rows=held.rows, bytes=held.bytes, version=held.version,
            done={task: counts.done for task, counts in held.tasks.items()},
            stale={task: counts.dropped.get("stale", 0) for task, counts in held.tasks.items()},
        )  # fmt: skip


async def _note_deadline(context, tq):
    """Note who is left of two hosts, of which this one has a unit and the controller's own."""
    status = await tq.status()
    tasks = (item for held in status.partitions.values() for item in held.tasks.items())
    consumers = {task: counts.consumers for task, counts in tasks}
    context.recorder.note(
        "deadline", seconds=LOST_WITHIN, consumers=consumers, units=len(status.units), other_units=2
    )


class _Hang(Exception):
    pass

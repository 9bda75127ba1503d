"""The faults that a run injects. Each repairs what it has broken before it returns."""

import asyncio
import signal
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.chaos import traps
from tests.chaos.scenarios import GRACE

LOST_WITHIN = 40
"""Seconds after which a silent host must have been lost."""

RIDDEN_OUT = 20
"""Seconds of silence that must lose nobody."""


class Fault(NamedTuple):
    weight: int
    inject: Callable
    """Takes a `Random`, and brings the fault about."""

    harmless: bool = True
    """Whether default timeouts ride it out."""


class QuickFaults:
    """Kills, pauses and disconnects the supervisor's children, and Redis if there is one."""

    most_at_once, longest = 10, 0

    def __init__(self, supervisor, job, redis, redis_proxy):
        self._supervisor = supervisor
        self._job = job
        self._redis, self._redis_proxy = redis, redis_proxy
        self._redis_lock = asyncio.Lock()

    def choices(self):
        """The faults, by name."""
        choices, with_role = {}, self._supervisor.with_role
        clients, controller = with_role(*self._job.roles), with_role("controller")

        def add(name, weight, fault, children, *arguments, harmless=True):
            inject = partial(_inject_into_one, children, fault, arguments)
            choices[name] = Fault(weight, inject, harmless)

        for name, role in self._job.roles.items():
            children = with_role(name)
            add(f"kill a {name}", 6, self._kill, children, harmless=False)
            add(f"pause a {name}", 2, self._pause, children)
            if role.has_workers:
                add(f"kill a worker of a {name}", 6, self._kill_worker, children, harmless=False)
                add(f"pause a worker of a {name}", 2, self._pause_worker, children)
            for trap in role.traps:
                add(f"kill a {name} {trap}", 2, self._trap, children, trap, harmless=False)
        add("kill a controller", 6, self._kill, controller)
        add("pause a controller", 2, self._pause, controller)
        for trap in traps.in_controller(self._job.traps):
            add(f"kill a controller {trap}", 2, self._trap, controller, trap)
        for trap in traps.STARTING:
            add(f"kill a controller, and the next {trap}", 2, self._kill_next, controller, trap)
        add("pause a controller, and then kill it", 3, self._pause_and_kill, controller)
        add("cut a connection", 4, self._cut, clients, None)
        for losing in ("requests", "replies"):
            add(f"lose {losing}, and then cut", 5, self._cut, clients, losing)
        add("cut a client off", 5, self._cut_off, clients)
        if units := with_role("unit"):  # the first stays, so that no row goes to the controller
            add("pause a unit", 4, self._pause, units)
            add("kill a unit", 3, self._kill, units[1:], harmless=False)
            add("cut a unit's connection", 3, self._cut, units[1:], None)
            add("cut a unit off", 2, self._cut_off, units[1:])
        if self._redis:
            choices["restart Redis"] = Fault(10, self._restart_redis)
            choices["pause Redis"] = Fault(3, self._pause_redis)
            choices["cut the connections to Redis"] = Fault(4, self._cut_redis)
        return choices

    async def _kill(self, child, random):
        await self._supervisor.kill(child)
        await self._replace(child, random)

    async def _trap(self, child, random, trap):
        self._supervisor.set_trap(child, trap)
        await self._supervisor.wait_exited(child)
        await self._replace(child, random)

    async def _kill_next(self, child, random, trap):
        await self._supervisor.kill(child)
        self._supervisor.start(child, trap)
        await self._supervisor.wait_exited(child)
        await self._replace(child, random)

    async def _replace(self, child, random):
        await asyncio.sleep(random.choice([0, 0, _long_delay(random)]))
        self._supervisor.start(child)

    async def _pause(self, child, random):
        self._supervisor.signal(child, signal.SIGSTOP)
        await asyncio.sleep(_long_delay(random))
        self._supervisor.signal(child, signal.SIGCONT)

    async def _pause_and_kill(self, child, random):
        self._supervisor.signal(child, signal.SIGSTOP)
        await asyncio.sleep(_short_delay(random))
        await self._kill(child, random)

    async def _kill_worker(self, child, random):
        await self._supervisor.signal_worker(child, random.choice, signal.SIGKILL)

    async def _pause_worker(self, child, random):
        send_signal = await self._supervisor.signal_worker(child, random.choice, signal.SIGSTOP)
        try:
            await asyncio.sleep(_long_delay(random))
        finally:
            send_signal(signal.SIGCONT)

    async def _cut(self, child, random, losing):
        child.proxy.losing = losing
        await asyncio.sleep(_long_delay(random) if losing else 0)
        child.proxy.cut()

    async def _cut_off(self, child, random):
        child.proxy.refusing = True
        child.proxy.cut()
        await asyncio.sleep(_long_delay(random))
        child.proxy.refusing = False

    async def _restart_redis(self, random):
        async with self._redis_lock:
            self._redis.process.kill()
            await asyncio.sleep(_long_delay(random))
            self._redis.start()

    async def _pause_redis(self, random):
        async with self._redis_lock:
            with self._redis.process.frozen():
                await asyncio.sleep(_long_delay(random))

    async def _cut_redis(self, random):
        async with self._redis_lock:
            self._redis_proxy.losing = random.choice(["requests", "replies"])
            await asyncio.sleep(_short_delay(random))
            self._redis_proxy.cut()


class LongPauses:
    """Stops processes for longer than a silent host is waited for. None may lose anything."""

    most_at_once, longest = 8, LOST_WITHIN + 5

    def __init__(self, supervisor, job, time_scale):
        self._supervisor = supervisor
        self._roles = (*job.roles, "unit", "controller")
        self._time_scale = time_scale

    def choices(self):
        return {
            f"pause a {role} for long": Fault(1, partial(self._pause, role)) for role in self._roles
        }

    async def _pause(self, role, random):
        """Pause a process of this role that is running; if none is, then any other."""
        supervisor = self._supervisor
        running = [each for each in supervisor.with_role(*self._roles) if not each.lock.locked()]
        child = random.choice([each for each in running if each.role == role] or running)
        async with child.lock:
            supervisor.signal(child, signal.SIGSTOP)
            await asyncio.sleep(random.uniform(LOST_WITHIN - 5, self.longest) * self._time_scale)
            supervisor.signal(child, signal.SIGCONT)


class Silences:
    """Loses every packet between the controller's host and another, with no error to either."""

    most_at_once, longest = 1, LOST_WITHIN + 5

    def __init__(self, supervisor, host, at_deadline, time_scale):
        self._supervisor = supervisor
        self._host = host
        self._at_deadline = at_deadline
        self._time_scale = time_scale

    def choices(self):
        return {
            "silence a host briefly": Fault(4, self._silence_briefly),
            "silence a host until it is lost": Fault(1, self._lose_host, harmless=False),
        }

    async def _silence_briefly(self, random):
        self._host.silence()
        await asyncio.sleep(min(random.uniform(1, RIDDEN_OUT + 4), RIDDEN_OUT) * self._time_scale)
        self._host.restore()

    async def _lose_host(self, random):
        supervisor = self._supervisor
        losses = len(supervisor.history.noted("unit lost"))
        self._host.silence()
        await asyncio.sleep(LOST_WITHIN)
        await self._at_deadline()
        self._host.restore()
        await supervisor.wait_until(lambda: len(supervisor.history.noted("unit lost")) > losses)


async def _inject_into_one(children, fault, arguments, random):
    child = random.choice(children)
    async with child.lock:
        await fault(child, random, *arguments)


def _short_delay(random):
    return random.uniform(0, 0.05)


def _long_delay(random):
    """A delay that is as often beyond the grace as within it."""
    return random.uniform(0, 2 * GRACE)

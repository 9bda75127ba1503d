"""The faults that a run injects. Each repairs what it has broken before it returns."""

import asyncio
import signal
from functools import partial

from tests.chaos import traps

GRACE = 0.15
STAGES = ("producer", "roller", "scorer", "trainer")


class Faults:
    """Kills, pauses and disconnects the supervisor's children, and Redis if there is one."""

    def __init__(self, supervisor, redis, redis_proxy):
        self._supervisor = supervisor
        self._redis, self._redis_proxy = redis, redis_proxy
        self._redis_lock = asyncio.Lock()

    def choices(self):
        """By name, each fault's weight, and a function of a `Random` that brings it about."""
        choices = {}

        def add(name, weight, fault, roles, *arguments):
            choices[name] = weight, partial(self._inject_into_one, roles, fault, arguments)

        for role in (*STAGES, "controller"):
            add(f"kill a {role}", 6, self._kill, [role])
            add(f"pause a {role}", 2, self._pause, [role])
        add("kill a loader worker", 6, self._kill_worker, ["trainer"])
        add("pause a loader worker", 2, self._pause_worker, ["trainer"])
        for trap in traps.WRITING:
            add(f"kill a writer {trap}", 6, self._trap, STAGES[:3], trap)
        for trap in traps.RUNNING:
            add(f"kill a controller {trap}", 2, self._trap, ["controller"], trap)
        for trap in traps.STARTING:
            add(f"kill a controller, and the next {trap}", 2, self._kill_next, ["controller"], trap)
        add("pause a controller, and then kill it", 3, self._pause_and_kill, ["controller"])
        add("cut a connection", 4, self._cut, STAGES, None)
        for losing in ("requests", "replies"):
            add(f"lose {losing}, and then cut", 5, self._cut, STAGES, losing)
        add("cut a client off", 5, self._cut_off, STAGES)
        if self._redis:
            choices["restart Redis"] = 10, self._restart_redis
            choices["pause Redis"] = 3, self._pause_redis
            choices["cut the connections to Redis"] = 4, self._cut_redis
        return choices

    async def _inject_into_one(self, roles, fault, arguments, random):
        child = random.choice(self._supervisor.with_role(*roles))
        async with child.lock:
            await fault(child, random, *arguments)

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


def _short_delay(random):
    return random.uniform(0, 0.05)


def _long_delay(random):
    """A delay that is as often beyond the grace as within it."""
    return random.uniform(0, 2 * GRACE)

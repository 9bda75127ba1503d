"""The things that go wrong. Each mends what it has broken before it returns."""

import asyncio
import signal
from functools import partial

from tests.chaos import traps

GRACE = 0.15
STAGES = ("producer", "roller", "scorer", "trainer")


class Faults:
    def __init__(self, crew, redis, redis_proxy):
        self._crew = crew
        self._redis, self._redis_proxy = redis, redis_proxy
        self._redis_is_busy = asyncio.Lock()

    def menu(self):
        """By name, each fault's weight, and a function of a `Random` that brings it about."""
        menu = {}

        def offer(name, weight, fault, roles, *arguments):
            menu[name] = weight, partial(self._befall, roles, fault, arguments)

        for role in (*STAGES, "controller"):
            offer(f"kill a {role}", 6, self._kill, [role])
            offer(f"pause a {role}", 2, self._pause, [role])
        offer("kill a loader worker", 6, self._kill_worker, ["trainer"])
        offer("pause a loader worker", 2, self._pause_worker, ["trainer"])
        for place in traps.WRITING:
            offer(f"kill a writer {place}", 6, self._trap, STAGES[:3], place)
        for place in traps.RUNNING:
            offer(f"kill a controller {place}", 2, self._trap, ["controller"], place)
        for place in traps.STARTING:
            offer(f"kill a controller, and the next {place}", 2, self._twice, ["controller"], place)
        offer("pause a controller, and then kill it", 3, self._pause_and_kill, ["controller"])
        offer("cut a connection", 4, self._cut, STAGES, None)
        for losing in ("requests", "replies"):
            offer(f"lose {losing}, and then cut", 5, self._cut, STAGES, losing)
        offer("cut a client off", 5, self._cut_off, STAGES)
        if self._redis:
            menu["restart Redis"] = 10, self._restart_redis
            menu["pause Redis"] = 3, self._pause_redis
            menu["cut the connections to Redis"] = 4, self._cut_redis
        return menu

    async def _befall(self, roles, fault, arguments, random):
        member = random.choice(self._crew.playing(*roles))
        async with member.busy:
            await fault(member, random, *arguments)

    async def _kill(self, member, random):
        await self._crew.kill(member)
        await self._replace(member, random)

    async def _trap(self, member, random, place):
        self._crew.set_trap(member, place)
        await self._crew.gone(member)
        await self._replace(member, random)

    async def _twice(self, member, random, place):
        await self._crew.kill(member)
        self._crew.start(member, place)
        await self._crew.gone(member)
        await self._replace(member, random)

    async def _replace(self, member, random):
        await asyncio.sleep(random.choice([0, 0, _a_while(random)]))
        self._crew.start(member)

    async def _pause(self, member, random):
        self._crew.signal(member, signal.SIGSTOP)
        await asyncio.sleep(_a_while(random))
        self._crew.signal(member, signal.SIGCONT)

    async def _pause_and_kill(self, member, random):
        self._crew.signal(member, signal.SIGSTOP)
        await asyncio.sleep(_a_moment(random))
        await self._kill(member, random)

    async def _kill_worker(self, member, random):
        await self._crew.signal_worker(member, random.choice, signal.SIGKILL)

    async def _pause_worker(self, member, random):
        again = await self._crew.signal_worker(member, random.choice, signal.SIGSTOP)
        try:
            await asyncio.sleep(_a_while(random))
        finally:
            again(signal.SIGCONT)

    async def _cut(self, member, random, losing):
        member.proxy.losing = losing
        await asyncio.sleep(_a_while(random) if losing else 0)
        member.proxy.cut()

    async def _cut_off(self, member, random):
        member.proxy.refusing = True
        member.proxy.cut()
        await asyncio.sleep(_a_while(random))
        member.proxy.refusing = False

    async def _restart_redis(self, random):
        async with self._redis_is_busy:
            self._redis.process.kill()
            await asyncio.sleep(_a_while(random))
            self._redis.start()

    async def _pause_redis(self, random):
        async with self._redis_is_busy:
            with self._redis.process.frozen():
                await asyncio.sleep(_a_while(random))

    async def _cut_redis(self, random):
        async with self._redis_is_busy:
            self._redis_proxy.losing = random.choice(["requests", "replies"])
            await asyncio.sleep(_a_moment(random))
            self._redis_proxy.cut()


def _a_moment(random):
    return random.uniform(0, 0.05)


def _a_while(random):
    """As often beyond the grace as within it."""
    return random.uniform(0, 2 * GRACE)

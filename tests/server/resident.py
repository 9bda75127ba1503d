"""A client on one host, which does as each line of its input says and answers in a line."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack

import tqasync
from tests.backends.rows import numbers_in, rows


class Resident:
    def __init__(self, tq, stack):
        self._tq = tq
        self._stack = stack
        self._streams = {}

    async def declare(self, tasks):
        await self._tq.declare("p", tasks=tasks)

    async def put(self, numbers, width):
        await self._tq.put("p", rows(numbers, width))

    async def take(self, task, batch_size, rank=None):
        if task not in self._streams:
            how = {"batch_size": batch_size, "rank": rank and tqasync.Rank(*rank), "prefetch": 0}
            stream = self._tq.stream("p", task=task, fields=["n", "x"], **how)
            self._streams[task] = await self._stack.enter_async_context(stream)
        batch, _ = await anext(self._streams[task])
        return numbers_in(batch)


async def main(address):
    async with tqasync.connect(address) as tq, AsyncExitStack() as stack:
        resident = Resident(tq, stack)
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, *arguments = json.loads(line)
            print(json.dumps(await getattr(resident, name)(*arguments)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))

"""Measure what watching a queue costs its controller, against its targets."""

import argparse
import asyncio
import sys
import time
from contextlib import AsyncExitStack
from statistics import median

import aiohttp
import psutil
import torch

import tqasync
from benchmarks.controller import Controller, serve
from benchmarks.findings import Finding, report
from tqasync._net.address import Address

FEW = 10_000
ROWS_PER_PUT = 100_000
CALLS = 300
PARTITIONS = 4
RANKS = 16


async def fill(tq: tqasync.Queue, stack: AsyncExitStack, partition: str, rows: int) -> None:
    """Put rows that are ready for a scorer, and that a trainer's ranks are waiting for."""
    await tq.declare(partition, tasks=["score", "update"])
    for start in range(0, rows, ROWS_PER_PUT):
        await tq.put(partition, {"ids": torch.arange(start, min(start + ROWS_PER_PUT, rows))})
    scorer = tq.stream(partition, task="score", fields=["ids"], batch_size=1)
    _, meta = await anext(await stack.enter_async_context(scorer))
    await tq.update(meta, {"reward": [1.0]})
    for rank in range(RANKS):
        options = {"fields": ["ids", "reward"], "batch_size": 4, "rank": tqasync.Rank(rank, RANKS)}
        waiting = asyncio.create_task(anext(tq.stream(partition, task="update", **options)))
        stack.callback(waiting.cancel)


async def status_against_backlog(controllers: tuple[Controller, ...], many: int) -> Finding:
    """Time `status()` with many rows and with few, interleaved so that load affects both alike."""
    async with AsyncExitStack() as stack:
        times: dict[tqasync.Queue, list[float]] = {}
        for controller, rows in zip(controllers, (FEW, many), strict=True):
            tq = await stack.enter_async_context(tqasync.connect(controller.address))
            await fill(tq, stack, "train", rows)
            times[tq] = []
        for _ in range(CALLS):
            for tq, taken in times.items():
                started = time.perf_counter()
                await tq.status()
                taken.append(time.perf_counter() - started)
    small, large = (1000 * median(taken) for taken in times.values())
    detail = f"{large:.2f} ms against {small:.2f} ms"
    what = f"status() with {many:,} rows, against {FEW:,}"
    return Finding(what, large / small, "x", detail, at_most=1.5)


async def cost_of_polling(controller: Controller, rows: int, warm_up: int, seconds: int) -> Finding:
    """The controller's CPU while the page and a scraper each poll it once a second."""
    address, process = Address.parse(controller.address), psutil.Process(controller.pid)
    async with AsyncExitStack() as stack:
        tq = await stack.enter_async_context(tqasync.connect(controller.address))
        browser = await stack.enter_async_context(aiohttp.ClientSession(headers=address.headers))
        partitions = [f"train{number}" for number in range(PARTITIONS)]
        for partition in partitions:
            await fill(tq, stack, partition, rows // PARTITIONS)

        async def poll() -> None:
            for path in ("/status?history", "/metrics"):
                async with browser.get(address.url(path), raise_for_status=True) as response:
                    await response.read()

        await poll()
        for _ in range(warm_up):  # gives the page a whole history to ask for
            puts = (tq.put(name, {"ids": [0]}) for name in partitions)
            await asyncio.gather(*puts, asyncio.sleep(1))
        started, before = time.perf_counter(), sum(process.cpu_times()[:2])
        for _ in range(seconds):
            await asyncio.gather(poll(), asyncio.sleep(1))
        share = (sum(process.cpu_times()[:2]) - before) / (time.perf_counter() - started)
    detail = f"{PARTITIONS} partitions, {PARTITIONS * RANKS} ranks, {rows:,} rows"
    what = "the page and a scrape, every second"
    return Finding(what, 100 * share, "% of a core", detail, at_most=3)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.monitoring", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows that wait")
    parser.add_argument("--warm-up", type=int, default=120, help="seconds of history to gather")
    parser.add_argument("--seconds", type=int, default=30, help="for how long to watch")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()

    quiet = ("--warn-after", "3600")
    with serve(*quiet) as small, serve(*quiet) as large:
        findings = [asyncio.run(status_against_backlog((small, large), options.rows))]
    with serve(*quiet) as controller:
        polling = cost_of_polling(controller, options.rows, options.warm_up, options.seconds)
        findings.append(asyncio.run(polling))
    return report(findings, check=options.check)


if __name__ == "__main__":
    sys.exit(main())

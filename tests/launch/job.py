"""A job for torchrun, in which each rank prints its rows. Given a new path, it crashes once."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import tqasync

READ = {"task": "t", "fields": ["n"], "batch_size": 2}


def fill(tq):
    if os.environ["RANK"] == "0":
        tq.put("p", {"n": list(range(8))})
        tq.seal("p")


def share(tq):
    stream = tq.stream("p", rank=tqasync.Rank.from_env(), **READ)
    return [n for batch, _ in stream for n in batch["n"].tolist()]


async def after_the_process_group():
    async with tqasync.rendezvous() as tq:
        if os.environ["RANK"] == "0":
            await tq.put("q", {"n": [7]})
        dist.barrier()
        return (await tq.get(await tq.find("q")))["n"].tolist()


def with_a_process_group():
    with tqasync.sync.rendezvous() as tq:
        dist.init_process_group("gloo")
        fill(tq)
        seen = share(tq)
    seen += asyncio.run(after_the_process_group())
    dist.destroy_process_group()
    return seen


def with_a_restart(marker):
    with tqasync.sync.rendezvous(token="chosen") as tq:
        if os.environ["RANK"] == "1" and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        fill(tq)
        return share(tq)


if __name__ == "__main__":
    seen = with_a_restart(Path(sys.argv[1])) if sys.argv[1:] else with_a_process_group()
    print(json.dumps([int(os.environ["RANK"]), seen]), flush=True)

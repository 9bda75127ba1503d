"""Sources and transforms that a worker anywhere can import."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def numbers(count, width=0):
    """Rows that know their place, with `width` bytes of ballast."""
    ballast = {"ballast": torch.zeros(width, dtype=torch.uint8)} if width else {}
    return [{"n": n, **ballast} for n in range(count)]


async def drain(stream, field="n"):
    """The values of a field, without padding."""
    return [value async for batch, meta in stream for value in real(batch, meta, field)]


def real(batch, meta, field="n"):
    return [
        value for value, pad in zip(batch[field].tolist(), meta.padding, strict=True) if not pad
    ]


def read(tq, partition="p", fields=("n",), **arguments):
    return tq.stream(partition, task="t", fields=fields, **{"batch_size": 7} | arguments)


def running():
    """The threads and child processes that feeds have started, and that are alive."""
    threads = [
        thread.name for thread in threading.enumerate() if thread.name.startswith("tqasync-feed")
    ]
    return threads + [child.pid for child in psutil.Process().children() if is_fork(child)]


def is_fork(child):
    with suppress(psutil.NoSuchProcess):
        return child.cmdline() == psutil.Process().cmdline()
    return False


class Stamp:
    """Keeps the even rows of a batch, says each twice, and tells who did."""

    def __init__(self, worker_id, device):
        self.worker, self.device = worker_id, str(device)
        self.built = f"{os.getpid()}/{id(self)}"

    def __call__(self, columns):
        kept = [n for n in columns["n"] if n % 2 == 0 and not 40 <= n < 60 for _ in range(2)]
        if not kept:
            return {}
        who = {"worker": self.worker, "device": self.device, "built": self.built}
        return {"n": kept, "pid": [os.getpid()] * len(kept), "who": [who] * len(kept)}


def with_pid(columns):
    return columns | {"pid": [os.getpid()] * len(columns["n"])}


def raise_at_10(columns):
    if 10 in columns["n"]:
        raise ZeroDivisionError("row 10 is bad")
    return columns


def die_at_10(columns):
    if 10 in columns["n"]:
        os.kill(os.getpid(), signal.SIGKILL)
    return columns


def die_once_at_10(marker, columns):
    if 10 in columns["n"] and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return with_pid(columns)


def hang_at_10(release, columns):
    if 10 in columns["n"]:
        (release or threading.Event()).wait()
    return columns

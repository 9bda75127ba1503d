"""Sources and transforms that a worker anywhere can import."""

import os
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# The first rows mislead about every column but `n`, and some keys come late or go early.
CHANGING = [
    {"n": n, "reward": n if n < 6 else n + 0.5, "ids": [n] * (n // 4), "id": n if n < 14 else 0.5}
    | ({"early": n} if n < 5 else {})
    | ({"late": [n]} if 10 <= n < 12 else {})
    | ({"id": 2**60 + 1} if n == 8 else {})
    for n in range(24)
]
CHANGING_AS_FED = [{"early": None, "late": None} | row for row in CHANGING]


def numbers(count, width=0):
    """Rows that know their place, with `width` bytes of ballast."""
    ballast = {"ballast": torch.zeros(width, dtype=torch.uint8)} if width else {}
    return [{"n": n, **ballast} for n in range(count)]


async def drain(stream, field="n"):
    """The values of a field, without padding."""
    return [value async for batch, meta in stream for value in real(batch, meta, field)]


def real(batch, meta, field="n"):
    values = batch.get(field).tolist()
    return [value for value, pad in zip(values, meta.padding, strict=True) if not pad]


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


class Dataset(torch.utils.data.Dataset):
    """A map-style dataset, which cannot be scanned as a list can."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def look_up(rows, columns):
    """Gives each number its row, with only the keys that the rows of this batch have."""
    chosen = [rows[n] for n in columns["n"]]
    return {key: [row.get(key) for row in chosen] for keys in chosen for key in keys}


def plain(value):
    """A value with Python's lists and numbers in place of tensors and arrays."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        return plain(list(value.unbind()))
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return list(map(plain, value)) if isinstance(value, list) else value


def rows_of(batch):
    columns = {key: plain(column) for key, column in batch.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


async def fed(tq, source, partition="p", **arguments):
    """All that a feed puts, as one batch."""
    async with tq.feed(partition, source, **arguments) as feed:
        await feed.wait()
    return await tq.get(await tq.find(partition))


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


def disconnect_once(marker, port, columns):
    """Cut this process's connections to a port, unless some process has done so already."""
    if not marker.exists():
        marker.touch()
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr and connection.raddr.port == port:
                with socket.fromfd(connection.fd, connection.family, connection.type) as own:
                    own.shutdown(socket.SHUT_RDWR)
    return columns


def hang_at_10(release, columns):
    if 10 in columns["n"]:
        (release or threading.Event()).wait()
    return columns

"""What the tests of records share: rows of every kind, and an exact comparison of batches."""

import copy

import numpy as np
import torch
from PIL import Image
from tensordict import NonTensorStack

import tqasync

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.float8_e5m2),
]


def any_bits(dtype, *shape, seed=0):
    """A tensor of arbitrary bit patterns, NaNs among them, that is the same in every release."""
    count = int(np.prod(shape)) * dtype.itemsize
    data = (np.arange(count, dtype=np.int64) + seed) ** 3 * 7919 % 257
    data = (data % 2 if dtype == torch.bool else data).astype(np.uint8)
    return torch.tensor(data).view(dtype).view(shape) if count else torch.empty(shape, dtype=dtype)


def every_kind(rows=6):
    """Columns of every kind of field."""
    picture = Image.frombytes("RGB", (3, 2), bytes(range(18)))
    objects = [None, {"a": (1, 2.5), 3: b"x"}, "12", 12, [picture], np.float32(2), "\ud800"]
    lengths = [row % 4 for row in range(rows)]
    return {
        **{str(dtype)[6:]: any_bits(dtype, rows, 2, 3) for dtype in DTYPES},
        "reward": torch.arange(rows) / 4,
        "ids": [torch.arange(length) for length in lengths],
        "logits": [any_bits(torch.bfloat16, length, 2, seed=length) for length in lengths],
        "rope": [any_bits(torch.int32, 3, length, 2, seed=length) for length in lengths],
        "nothing": torch.zeros(rows, 2, 0),
        "obs": {"rgb": any_bits(torch.uint8, rows, 2, 2, 3), "note": ["é"] * rows},
        "text": [f"row {row}" * row for row in range(rows)],
        "file": [None if row == 1 else bytes([row]) * row for row in range(rows)],
        "extra": [objects[row % len(objects)] for row in range(rows)],
    }


def rows_of(data, rows):
    if isinstance(data, dict):
        return {key: rows_of(column, rows) for key, column in data.items()}
    return data[rows]


async def put_every_kind(tq, rows=6):
    await tq.declare("p", ragged={"rope": 1}, dtypes={"extra": object})
    keys, tags = [f"k{row}" for row in range(rows)], [{"n": row, "b": b"\0"} for row in range(rows)]
    data = every_kind(rows)
    for label, start in enumerate(range(0, rows, 2)):
        own = slice(start, start + 2)
        async with tq.group("p", label) as group:
            await group.put(rows_of(data, own), keys=keys[own], tags=tags[own])
    await tq.seal("p")
    return list(data)


async def put_numbers(tq, rows, *, seal=True):
    await tq.put("p", {"x": torch.arange(rows)})
    if seal:
        await tq.seal("p")


def frozen(value):
    """A value as plain data, which is equal only for the same types and bits."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return "jagged", [frozen(row) for row in value.unbind()]
        data = value.contiguous().reshape(-1).view(torch.uint8) if value.numel() else value
        return value.dtype, tuple(value.shape), data.flatten().tolist()
    if isinstance(value, NonTensorStack):
        return "stack", frozen(value.tolist())
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if hasattr(value, "batch_size"):
        return value.batch_size, [(key, frozen(value.get(key))) for key in list(value.keys())]
    if isinstance(value, dict):
        return [(key, frozen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(frozen, value))
    return type(value), value.tobytes() if isinstance(value, np.ndarray) else value


def snapshot(batch, meta):
    return frozen(batch), copy.deepcopy(meta)


async def recorded(tq, folder, **arguments):
    """Stream partition "p" to its end with a record, and return what was yielded."""
    arguments = {"task": "t", "fields": ["x"], "batch_size": 2} | arguments
    return [snapshot(*item) async for item in tq.stream("p", record=folder, **arguments)]


def replayed(folder, **arguments):
    return [snapshot(*item) for item in tqasync.replay(folder, **arguments)]

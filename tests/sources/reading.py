"""What the tests of sources share."""

import ast
import json
import re
import struct
from contextlib import aclosing

import numpy as np

from tqasync.sources._resolve import as_source

CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "f8": 6, "f4": 7, "u2": 8}


def numbered(count, start=0):
    return [{"n": n} for n in range(start, start + count)]


def plain(column):
    return [row.tolist() if hasattr(row, "tolist") else row for row in column]


def chunks(source, size=64):
    source = as_source(source)
    for start in range(0, len(source), size):
        yield source.read(np.arange(start, min(start + size, len(source))))


def column(source, name="n", size=64):
    return [row for chunk in chunks(source, size) for row in plain(chunk.columns[name])]


async def read_pass(source, size):
    async with aclosing(as_source(source).chunks(size)) as stream:
        return [chunk async for chunk in stream]


async def stored(tq, source, size=1, partition="p"):
    """The source as a batch, after puts so small that none could guess a field from its rows."""
    for chunk in chunks(source, size):
        await tq.put(partition, chunk.columns, tags=chunk.tags)
    return await tq.get(await tq.find(partition))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_megatron(prefix, documents, dtype="u2", gap=0):
    """A document is a list of sequences. `gap` bytes lie before each sequence."""
    data, lengths, pointers, bounds = b"", [], [], [0]
    for document in documents:
        for sequence in document:
            data += b"\xff" * gap
            pointers.append(len(data))
            lengths.append(len(sequence))
            data += np.array(sequence, f"<{dtype}").tobytes()
        bounds.append(len(lengths))
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(bounds))
    tables = [np.array(lengths, "<i4"), np.array(pointers, "<i8"), np.array(bounds, "<i8")]
    prefix.with_name(f"{prefix.name}.idx").write_bytes(header + b"".join(map(bytes, tables)))
    prefix.with_name(f"{prefix.name}.bin").write_bytes(data)
    return prefix


def advised(message, *names):
    """The values that a message advises for these arguments, as keyword arguments."""
    found = {name: re.search(rf"`{name}=([^`]+)`", str(message)) for name in names}
    return {name: ast.literal_eval(match[1]) for name, match in found.items()}

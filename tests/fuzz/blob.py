"""Stored bytes, their cells and their fields' types are mutated, and then read."""

import asyncio
from contextlib import suppress

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image

import tqasync
from tests.fuzz import mutation
from tqasync import _wire as wire
from tqasync._async.threads import ThreadPool
from tqasync._client.fetch.buffers import BufferPool
from tqasync._client.fetch.reader import BatchReader
from tqasync._client.fetch.storage import StorageClient
from tqasync._codec.attachments import end_of_attachments
from tqasync._codec.column_encoder import WriteKind
from tqasync._codec.encode import Encoder
from tqasync._codec.layout import add_checksums, lay_out
from tqasync._codec.objects import ObjectCodec
from tqasync._schema import Declaration, Field, Schema
from tqasync.backends.memory._arena import slice_of

CODEC = ObjectCodec(allow_pickle=False)
DTYPES = [name for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)]
DTYPES += ["nn", "onnx", "int128"]
ARRAY_TYPES = ["<f4", "|O", "|V0", "<U0", "|S0", "<M8[s]", "i4,O", "(3,2)i1", "|T", "<U99999999"]
OBJECTS = [
    "text é", "\ud800", None, 1.5, 2**70, 1j, b"b", bytearray(b"a"), (1, "t"), {1, 2},
    frozenset("a"), {"k": [1, {"n": None}]}, {(1, 2): 3}, torch.ones(2, 3, dtype=torch.bfloat16),
    torch.zeros(0), np.arange(6).reshape(2, 3), np.float32(2), np.array(["a", None]),
    np.array(["ab", "c"]), Image.new("RGB", (2, 1)), Image.new("P", (1, 2), "red"),
    {"pixels": torch.ones(4096), "file": bytes(16385)}, np.ones(2048), Image.new("L", (128, 128)),
]  # fmt: skip


class Stored:
    def __init__(self, blob):
        self._blob = memoryview(blob)

    async def get(self, reads):
        for name, offset, into in reads:
            into[:] = slice_of(self._blob, name, offset, len(into))


def run(rng):
    rows = rng.randint(1, 4)
    data = {
        "dense": torch.ones(rows, *rng.choice([(), (3,), (2, 0)])),
        "ragged": [torch.ones(rng.randrange(4), 2, dtype=torch.int64) for _ in range(rows)],
        "object": [rng.choice([[value], value]) for value in rng.choices(OBJECTS, k=rows)],
    }
    schema = Schema(declared=Declaration(dtypes={"object": "object"}))
    encoded = Encoder("p", schema, CODEC).encode(data, rows, WriteKind())
    fields = {name: column.field for name, column in encoded.columns.items()}
    how = rng.choice(["values", "values", "values", "bytes", "cells", "types"])
    if how == "values":  # beneath a valid checksum
        objects, row = encoded.columns["object"], rng.randrange(rows)
        values = [b"".join(pieces) for pieces in objects.cut(range(rows + 1))]
        values[row] = _mutated_object(rng, values[row])
        objects.buffers, objects.sizes = list(map(memoryview, values)), list(map(len, values))
    [draft], cells = lay_out(encoded, 1 << 20)
    blob = whole = b"".join(draft.buffers)
    if checked := rng.random() < 0.5:
        add_checksums(encoded, cells)
    table = wire.unpack_cells(cells, rows, len(fields))
    table[..., wire.BLOB] = 1
    if how == "bytes":
        blob = mutation.of_bytes(rng, blob)
    elif how == "cells":
        table.flat[rng.randrange(table.size)] = rng.choice(mutation.NUMBERS) % 2**32
    elif how == "types":
        fields[rng.choice(list(fields))] = _some_type(rng, fields)

    layout = wire.Layout(rows, fields, bytes(cells), {1: "blob"})
    if how != "types" and rng.random() < 0.3:  # a field has widened since the blob was written
        name = rng.choice(list(fields))
        wider = [Field("object"), replace(fields[name], dtype="float64")]
        wanted = wider[fields[name].kind != "object" and rng.random() < 0.5]
        mixed = {name: wire.MixedField({1: fields[name]}, has_tensors=rng.random() < 0.5)}
        layout = replace(layout, fields=fields | {name: wanted}, mixed=mixed)
    row_metadata, pad = (
        wire.RowMetadata(wire.pack_ids(range(rows))),
        rng.choice([{}, {"ragged": 0}]),
    )
    reader = BatchReader(StorageClient(Stored(blob)), CODEC, BufferPool(), ThreadPool())
    with suppress(tqasync.Error):
        asyncio.run(reader.read("p", layout, row_metadata, [rows], pad=pad))
        assert how != "bytes" or not checked or blob.startswith(whole), "damage was read as data"


def _mutated_object(rng, data):
    if (end := end_of_attachments(memoryview(data))) and rng.random() < 0.8:
        return data[:end] + mutation.of_encoded(rng, data[end:], DTYPES + ARRAY_TYPES * 3)
    if end:
        return mutation.of_bytes(rng, data[:16]) + data[16:]
    if data.startswith(b"\xff"):
        return b"\xff" + mutation.of_encoded(rng, data[1:], DTYPES + ARRAY_TYPES * 3)
    return mutation.of_bytes(rng, data)


def _some_type(rng, fields):
    """Any that the controller lets a write give to a field."""
    shape = rng.choices([0, 1, 2, 3, 2**18], k=rng.randrange(3)) + rng.choice([[], [], [2**19]])
    ragged = Field("ragged", rng.choice(DTYPES), tuple(rng.sample([*shape, -1], len(shape) + 1)))
    return rng.choice(
        [
            Field("object"),
            Field("dense", rng.choice(DTYPES), tuple(shape)),
            ragged,
            replace(fields["ragged"], dtype=rng.choice(DTYPES)),
        ]
    )

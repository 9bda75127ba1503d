"""Large tensors, arrays, images and bytes inside objects come back equal, and are not copied."""

import asyncio
import io
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec import msgpack
from PIL import Image

import tqasync
from tests.values import assert_same
from tqasync._codec.objects import ObjectCodec

CODEC = ObjectCodec(allow_pickle=False)
MB = 1 << 20
STORED = Path(__file__).parents[1] / "durable/fixtures/attachments/object"


def noise(nbytes):
    return np.random.default_rng(nbytes).bytes(nbytes)


def multimodal_rows():
    pixels = torch.arange(MB // 2, dtype=torch.float32).view(-1, 64)
    return [
        {"pixel_values": pixels, "grid": torch.tensor([[1, 2, 3]])},
        "",
        [noise(20_001), pixels[:90].T, pixels[:200].bfloat16(), noise(16_385)],
        None,
        (np.arange(3000, dtype=">i8"), np.arange(6000).astype("M8[s]")[::2]),
        {(1, 2): np.asfortranarray(np.arange(4000.0).reshape(40, 100))},
        Image.frombytes("RGB", (101, 99), noise(101 * 99 * 3)),
        noise(MB),
        "é" * MB,
    ]


@pytest.mark.parametrize("place", ["shared memory", "sockets", "files"])
async def test_rows_with_large_parts_come_back_equal_however_they_are_put(place, tmp_path):
    storage = tmp_path if place == "files" else "memory://"
    rows = multimodal_rows()
    async with tqasync.open(storage=storage, shared_memory=place != "sockets") as tq:
        await tq.declare("p", capacity="32MB")  # so that a put has several blobs
        await tq.put("p", {"x": rows})
        metas = await asyncio.gather(*(tq.put("p", {"x": [row]}) for row in rows))
        for row, meta in zip(rows, metas, strict=True):
            assert_same((await tq.get(meta)).get("x").tolist(), [row])
        together = await tq.get((await tq.find("p"))[: len(rows)])
        assert_same(together.get("x").tolist(), rows)


@pytest.mark.parametrize("nbytes", [MB // 16, MB])
async def test_a_row_can_be_changed_kept_and_saved_by_itself(tq, nbytes):
    given = [{"t": torch.full((nbytes // 8,), n), "a": np.full(nbytes // 8, n)} for n in range(3)]
    meta = await tq.put("p", {"x": given})
    given[1]["t"].zero_()
    kept = (await tq.get(meta))["x"][1]
    kept["t"] += 10
    kept["a"] += 20

    again = (await tq.get(meta))["x"]
    assert [(row["t"].unique().item(), *set(row["a"])) for row in again] == [(0, 0), (1, 1), (2, 2)]
    assert (kept["t"].unique().item(), *set(kept["a"])) == (11, 21)
    torch.save(kept["t"], saved := io.BytesIO())
    assert saved.tell() < nbytes + 4096


async def test_a_kept_row_frees_the_memory_of_the_others(tq):
    meta = await tq.put("p", {"x": [{"t": torch.full((MB // 8,), n)} for n in range(3)]})
    tensors = [row["t"] for row in (await tq.get(meta))["x"]]
    addresses, kept = {tensor.data_ptr() for tensor in tensors}, tensors.pop()
    tensors.clear()
    reused = {row["t"].data_ptr() for row in (await tq.get(meta))["x"]}
    assert addresses - reused == {kept.data_ptr()}


def test_neither_encoding_nor_decoding_copies_a_large_array():
    value = {"t": torch.ones(5000), "a": np.ones(5000)}
    pieces = CODEC.encode(value)
    stored = memoryview(bytearray().join(pieces))
    for name, array in CODEC.decode(stored).items():
        assert any(np.shares_memory(piece, value[name]) for piece in pieces)
        assert np.shares_memory(stored, array)


def stored_tensor(offset=64, size=16384):
    """A tensor of 4,096 ones, as docs/formats.md describes it."""
    attached = bytes(51) + struct.pack("<f", 1) * 4096
    place = msgpack.Ext(16, msgpack.encode([offset, size]))
    tensor = msgpack.encode(msgpack.Ext(8, msgpack.encode(["float32", [4096], place])))
    pair = b"\x92\xc6" + len(attached).to_bytes(4) + attached + tensor
    return b"\xff\xc9" + len(pair).to_bytes(4) + b"\x0f" + pair


def test_the_stored_bytes_are_as_documented():
    assert b"".join(CODEC.encode(torch.ones(4096))) == stored_tensor()
    assert_same(CODEC.decode(memoryview(stored_tensor())), torch.ones(4096))


def every_kind_of_attachment():
    """The value in `STORED`, which must never be written again."""
    content = bytes(range(251)) * 66
    return {
        "bytes": content,
        "tensor": torch.arange(4097, dtype=torch.int32),
        "array": (np.arange(2050, dtype=">i8").reshape(2, -1), torch.ones(2)),
        "image": Image.frombytes("L", (251, 66), content),
    }


def test_a_stored_object_with_every_kind_of_attachment_still_decodes():
    assert_same(CODEC.decode(memoryview(STORED.read_bytes())), every_kind_of_attachment())


def test_a_large_tensor_that_the_first_release_stored_inline_still_decodes():
    parts = ["float32", [4096], struct.pack("<f", 1) * 4096]
    stored = b"\xff" + msgpack.encode(msgpack.Ext(8, msgpack.encode(parts)))
    assert_same(CODEC.decode(memoryview(stored)), torch.ones(4096))


@pytest.mark.parametrize("place", [(0, 16384), (128, 16384), (60, 16384), (64, -1), (-16384, 64)])
def test_a_place_outside_the_attachments_is_lost_data(place):
    with pytest.raises(tqasync.DataLost, match="no attachment"):
        CODEC.decode(memoryview(stored_tensor(*place)))

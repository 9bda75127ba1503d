"""One put of rows with images, then one read of them on another host: objects over a link."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from benchmarks.checksum import digests, verify, with_objects
from benchmarks.limits import SocketCopy
from benchmarks.pair import Pair, Side
from benchmarks.workloads.protocols import Unit

ROWS = 64
TOKENS, IMAGE = "ids", "image"

# As Qwen2-VL's processor gives an image: a row of floats for each patch, and the patches' grid.
PATCH_FLOATS = 3 * 2 * 14 * 14
GRIDS = [(20 + 2 * (row % 8), 34 - 2 * (row // 8)) for row in range(ROWS)]
IMAGE_BYTES = sum(4 * PATCH_FLOATS * height * width for height, width in GRIDS)


class Multimodal:
    """The time of the put plus that of the read."""

    unit = Unit.MILLISECONDS
    limit = SocketCopy(IMAGE_BYTES)

    def measure(self, pair: Pair, runs: int) -> Iterator[float]:
        assert pair.link, "this workload needs a pair on two hosts"
        for seed in range(runs):
            before = pair.link.traffic()
            with pair.partition(f"multimodal-{seed}", [TOKENS]) as partition:
                put_seconds, sent = pair.producer.call(_put, partition, seed)
                read_seconds, received = pair.consumer.call(_read, partition)
            verify(sent, received)
            if (crossed := pair.link.traffic() - before) < IMAGE_BYTES:
                raise AssertionError(f"only {crossed:,} of {IMAGE_BYTES:,} bytes crossed the link")
            yield (put_seconds + read_seconds) * 1000


async def _put(side: Side, partition: str, seed: int) -> tuple[float, list[int]]:
    rng = np.random.default_rng(seed)
    lengths = rng.integers(200, 1800, ROWS, endpoint=True)
    tokens = [torch.from_numpy(rng.integers(150_000, size=length)) for length in lengths]
    columns = {
        TOKENS: torch.nested.as_nested_tensor(tokens, layout=torch.jagged),
        IMAGE: NonTensorStack(*(NonTensorData(_image(rng, *grid)) for grid in GRIDS)),
    }
    rows = TensorDict(columns, [ROWS])
    sent = _digests(rows)
    started = perf_counter()
    await side.client.put(partition, rows)
    return perf_counter() - started, sent


async def _read(side: Side, partition: str) -> tuple[float, list[int]]:
    started = perf_counter()
    async with side.client.read(partition, [TOKENS, IMAGE], ROWS) as batches:
        batch = await anext(batches)
        received = _digests(batch)
    return perf_counter() - started, received


def _image(rng: np.random.Generator, height: int, width: int) -> dict[str, torch.Tensor]:
    pixels = rng.random((height * width, PATCH_FLOATS), dtype=np.float32)
    return {
        "pixel_values": torch.from_numpy(pixels),
        "image_grid_thw": torch.tensor([[1, height, width]]),
    }


def _digests(batch: TensorDict) -> list[int]:
    return with_objects(digests(batch, [TOKENS]), batch, IMAGE)

"""One large put, then one read of it all: the cost of moving bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

from benchmarks.checksum import digests, verify, with_text
from benchmarks.limits import WarmCopy
from benchmarks.pair import Pair, Side
from benchmarks.workloads.protocols import Unit

ROWS = 1024
WIDTH = 8192
TEXT_BYTES = 32 * 1024


@dataclass(frozen=True)
class Bulk:
    """The time of the put plus that of the read, given the number of fields of each kind."""

    dense: int
    ragged: int = 0
    text: int = 0

    unit = Unit.MILLISECONDS

    @property
    def limit(self) -> WarmCopy:
        floats = self.dense * WIDTH + self.ragged * WIDTH // 2
        return WarmCopy(ROWS * (4 * floats + self.text * TEXT_BYTES))

    def measure(self, pair: Pair, runs: int) -> Iterator[float]:
        for seed in range(runs):
            with pair.partition(f"bulk-{seed}", self.fields("ragged")) as partition:
                put_seconds, sent = pair.producer.call(self.put, partition, seed)
                read_seconds, received = pair.consumer.call(self._read, partition)
            verify(sent, received)
            yield (put_seconds + read_seconds) * 1000

    async def put(self, side: Side, partition: str, seed: int) -> tuple[float, list[int]]:
        rng = np.random.default_rng(seed)
        rows = TensorDict(
            {field: _dense(rng) for field in self.fields("dense")}
            | {field: _ragged(rng) for field in self.fields("ragged")}
            | {field: _text(rng) for field in self.fields("text")},
            batch_size=[ROWS],
        )
        sent = with_text(digests(rows, self.fields("dense", "ragged")), rows, self.fields("text"))
        started = perf_counter()
        await side.client.put(partition, rows)
        return perf_counter() - started, sent

    async def _read(self, side: Side, partition: str) -> tuple[float, list[int]]:
        tensors, text = self.fields("dense", "ragged"), self.fields("text")
        started = perf_counter()
        async with side.client.read(partition, tensors + text, ROWS) as batches:
            batch = await anext(batches)
            received = digests(batch, tensors)
        seconds = perf_counter() - started
        # Strings are already decoded, and hashing them takes a copy that no consumer would make.
        return seconds, with_text(received, batch, text)

    def fields(self, *kinds: str) -> list[str]:
        counts = {"dense": self.dense, "ragged": self.ragged, "text": self.text}
        return [f"{kind}_{index}" for kind in kinds for index in range(counts[kind])]


DENSE = Bulk(dense=9)


def _dense(rng: np.random.Generator) -> torch.Tensor:
    return torch.from_numpy(rng.random((ROWS, WIDTH), dtype=np.float32))


def _ragged(rng: np.random.Generator) -> torch.Tensor:
    lengths = rng.integers(1, WIDTH, size=ROWS, endpoint=True)
    rows = [torch.from_numpy(rng.random(length, dtype=np.float32)) for length in lengths]
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def _text(rng: np.random.Generator) -> NonTensorStack:
    return NonTensorStack(*(rng.bytes(TEXT_BYTES // 2).hex() for _ in range(ROWS)))

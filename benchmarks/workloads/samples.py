"""Rows as a rollout worker makes them, one at a time."""

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks.checksum import digests

RAGGED = ("ids", "logprobs", "mask")
FIELDS = (*RAGGED, "reward")


def samples(count: int, seed: int) -> dict[int, TensorDict]:
    """Single rows of 200 to 1,800 tokens, under their digests."""
    rng = np.random.default_rng(seed)
    rows = [_sample(rng, tokens) for tokens in rng.integers(200, 1800, count, endpoint=True)]
    return {digests(row, FIELDS)[0]: row for row in rows}


def _sample(rng: np.random.Generator, tokens: int) -> TensorDict:
    # TransferQueue takes a plain (1, n) tensor much faster than a jagged tensor of one row.
    columns = {
        "ids": rng.integers(150_000, size=(1, tokens)),
        "logprobs": -rng.random((1, tokens), dtype=np.float32),
        "mask": rng.random((1, tokens)) < 0.5,
        "reward": rng.random(1, dtype=np.float32),
    }
    return TensorDict({name: torch.from_numpy(array) for name, array in columns.items()}, [1])

"""Checks that a consumer holds exactly the rows that were put.

A row's digest is an XXH3 chained through its cells, so it does not depend on which batch the row
arrives in, or on whether a field comes back dense or jagged. XXH3 runs at the speed of memory.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from tensordict import TensorDict
from xxhash import xxh3_64_intdigest


class WrongRows(Exception):
    """Rows were lost, repeated or changed on their way."""


def digests(batch: TensorDict, fields: Sequence[str]) -> list[int]:
    """One digest for each row, of every byte in these tensor fields."""
    chained = [0] * len(batch)
    for field in fields:
        cells = _cells(batch.get(field))
        chained = [xxh3_64_intdigest(*pair) for pair in zip(cells, chained, strict=True)]
    return chained


def with_text(chained: list[int], batch: TensorDict, fields: Sequence[str]) -> list[int]:
    """Extend the digests `chained` with these string fields."""
    for field in fields:
        cells = map(str.encode, batch.get(field).tolist())
        chained = [xxh3_64_intdigest(*pair) for pair in zip(cells, chained, strict=True)]
    return chained


def with_objects(chained: list[int], batch: TensorDict, field: str) -> list[int]:
    """Extend the digests `chained` with a field of dicts: each tensor's name, type and bytes."""
    extended = []
    for digest, tensors in zip(chained, batch.get(field).tolist(), strict=True):
        for name, tensor in sorted(tensors.items()):
            described = xxh3_64_intdigest(f"{name} {tensor.dtype} {tensor.shape}".encode(), digest)
            digest = xxh3_64_intdigest(tensor.numpy().data, described)
        extended.append(digest)
    return extended


def verify(sent: Iterable[int], received: Iterable[int]) -> None:
    """Raise unless both hold the same digests, in any order."""
    # Given a mapping itself, Counter would take its values for counts.
    expected, found = Counter(iter(sent)), Counter(iter(received))
    if found != expected:
        missing, unknown = (expected - found).total(), (found - expected).total()
        raise WrongRows(f"{missing} rows never arrived, and {unknown} are repeated or changed")


def _cells(column: torch.Tensor) -> list[memoryview]:
    if column.is_nested:
        values, bounds = column.values().numpy(), column.offsets().tolist()  # type: ignore[attr-defined]
    else:
        values, bounds = column.numpy(), range(len(column) + 1)
    view = values.data
    return [view[start:end] for start, end in pairwise(bounds)]

"""Builds the jagged tensors of batches, and does most of that work ahead when there is time.

Torch takes longer to make a jagged tensor than a small batch takes to read, above all after a wait
has left the CPU's caches cold. Most of that work depends only on the number of rows and their type,
and a stream's next batch is usually like its last one in both.
"""

from array import array
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch

from tqasync._codec.tensors import torch_dtype
from tqasync._codec.torch_private import JaggedOffsets, blank_jagged
from tqasync._schema import Field

_MAX_BLANK_ROWS = 1024  # a larger batch takes far longer to read than to build
_MAX_BLANKS = 16

_BlankKey: TypeAlias = tuple[int, tuple[Field, ...]]
"""A number of rows, and the types of some fields that share their offsets."""


class _Blanks(NamedTuple):
    """Jagged tensors that have no values yet, and the offsets that they share."""

    memory: memoryview  # of the offsets
    offsets: torch.Tensor
    tensors: Sequence[torch.Tensor | None]


class JaggedBuilder:
    """Builds jagged tensors, on any thread: whoever pops some blanks from the dict has them."""

    def __init__(self) -> None:
        self._blanks: dict[_BlankKey, _Blanks] = {}
        self._recent: deque[_BlankKey] = deque(maxlen=_MAX_BLANKS)

    def build(
        self, lengths: Sequence[int], fields: tuple[Field, ...], values: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Build a jagged tensor from each field's concatenated rows, with shared offsets."""
        key, bounds = (len(lengths), fields), array("q", accumulate(lengths, initial=0))
        if blanks := self._blanks.pop(key, None):
            memory, offsets, tensors = blanks
            memory[:] = bounds
        else:
            offsets, tensors = torch.frombuffer(bounds, dtype=torch.int64), [None] * len(fields)
        self._recent.append(key)
        jagged = JaggedOffsets(offsets, min(lengths), max(lengths)).jagged
        return list(map(jagged, values, [field.axis + 1 for field in fields], tensors))

    def build_ahead(self) -> None:
        """Make blanks like the tensors that were built since the last call, if there are any."""
        if keys := set(self._recent.copy()):
            self._recent.clear()
            self._blanks = {key: _blanks_for(*key) for key in keys if key[0] <= _MAX_BLANK_ROWS}


def _blanks_for(rows: int, fields: tuple[Field, ...]) -> _Blanks:
    memory = memoryview(array("q", [0]) * (rows + 1))
    offsets = torch.frombuffer(memory, dtype=torch.int64)
    # On any other axis than the first, the rows' lengths decide the strides.
    tensors = [
        None if field.axis else blank_jagged(offsets, torch_dtype(field.dtype), field.shape[1:])
        for field in fields
    ]
    return _Blanks(memory, offsets, tensors)

"""Turns a layout into reads, and the bytes that they bring into a TensorDict."""

from collections.abc import Mapping
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from tqasync.codec.encode import unit_of
from tqasync.codec.jagged import jagged_from
from tqasync.codec.layout import checksum
from tqasync.codec.numbers import as_numbers, fit
from tqasync.codec.objects import ObjectCodec
from tqasync.codec.tensors import allocate, torch_dtype
from tqasync.errors import ConfigError, DataLost
from tqasync.protocols import Ids, Read
from tqasync.schema import Field, field_key, is_within, show_field
from tqasync.wire import BLOB, CHECK, OFFSET, SIZE, Cells, Layout

_MOST_ITEMS = 2**44  # in one value: no memory holds them


class Gather:
    """One batch on its way in: storage fills the buffers of `reads`, then `build` wraps them."""

    def __init__(self, layout: Layout, cells: Cells, *, pinned: bool) -> None:
        self._fields = layout.fields
        self._rows = len(cells)
        self._cells = cells = cells.transpose(1, 0, 2)  # field by field, as in the buffers
        self._sizes = cells[..., SIZE].astype(np.int64)
        units = np.array([unit_of(field) for field in layout.fields.values()], np.int64)
        nbytes = self._sizes * units[:, None]
        self._bounds = bounds = np.zeros((len(units), self._rows + 1), np.int64)
        nbytes.cumsum(axis=1, out=bounds[:, 1:])
        self.nbytes = sum(totals := bounds[:, -1].tolist())

        self._flat: list[torch.Tensor] = []
        self._memory: list[memoryview] = []
        for field, total in zip(layout.fields.values(), totals, strict=True):
            is_tensor = field.kind != "object"
            dtype = torch_dtype(field.dtype) if is_tensor else torch.uint8
            flat, memory = allocate(total // dtype.itemsize, dtype, pinned=pinned and is_tensor)
            self._flat.append(flat)
            self._memory.append(memory)
        self.reads = self._plan_reads(layout.blobs) if self.nbytes else []

    def _plan_reads(self, names: Mapping[int, str]) -> list[Read]:
        """One read for each run of values that are neighbours in a blob."""
        blobs, offsets = self._cells[..., BLOB], self._cells[..., OFFSET]
        shift = offsets - self._bounds[:, :-1]  # the same all along a run
        edge = np.ones(self._bounds.shape, bool)
        edge[:, 1:-1] = (blobs[:, 1:] != blobs[:, :-1]) | (shift[:, 1:] != shift[:, :-1])
        first, last = edge[:, :-1].nonzero(), edge[:, 1:]
        runs = zip(
            first[0].tolist(),
            blobs[first].tolist(),
            offsets[first].tolist(),
            self._bounds[first].tolist(),
            self._bounds[:, 1:][last].tolist(),
            strict=True,
        )
        memory = self._memory
        return [
            Read(names[blob], offset, memory[field][start:stop])
            for field, blob, offset, start, stop in runs
            if stop > start
        ]

    def damaged_rows(self) -> set[int]:
        """The rows with a value that does not match its checksum."""
        damaged: set[int] = set()
        checks = self._cells[..., CHECK]
        if checks.any():
            for memory, bounds, expected in zip(self._memory, self._bounds, checks, strict=True):
                spans = zip(pairwise(bounds.tolist()), expected.tolist(), strict=True)
                for row, ((start, stop), check) in enumerate(spans):
                    if check and checksum(memory[start:stop]) != check:
                        damaged.add(row)
        return damaged

    def undecodable_rows(self, objects: ObjectCodec) -> set[int]:
        """The rows with an object whose bytes are no value. For when `build` has failed."""
        rows: set[int] = set()
        fields = zip(self._fields.values(), self._memory, self._bounds.tolist(), strict=True)
        for field, memory, bounds in fields:
            for row, (start, stop) in enumerate(pairwise(bounds if field.kind == "object" else ())):
                try:
                    objects.decode(memory[start:stop])
                except DataLost:
                    rows.add(row)
        return rows

    def build(self, objects: ObjectCodec, pad: Mapping[str, Any]) -> TensorDict:
        values: dict[Any, Any] = {}
        offsets: dict[bytes, torch.Tensor] = {}
        for index, (name, field) in enumerate(self._fields.items()):
            flat, sizes = self._flat[index], self._sizes[index]
            try:
                if field.kind == "dense":
                    value: Any = flat.view(self._rows, *field.shape)
                elif field.kind == "object":
                    value = self._objects(index, objects)
                elif (filler := _filler(name, pad)) is not None:
                    value = _padded(flat, field, sizes, filler)
                else:
                    value = _jagged(flat, field, sizes, offsets)
            except ConfigError as error:
                raise ConfigError(f"field {show_field(name)} {error}") from error.__cause__
            except NotImplementedError:
                raise ConfigError(
                    f"field {show_field(name)} is {field.dtype}, whose items torch cannot move: "
                    "put it viewed as torch.uint8"
                ) from None
            values[field_key(name)] = value
        return TensorDict(values, batch_size=[self._rows])

    def _objects(self, index: int, objects: ObjectCodec) -> NonTensorStack:
        memory, spans = self._memory[index], pairwise(self._bounds[index].tolist())
        values = [objects.decode(memory[start:stop]) for start, stop in spans]
        return NonTensorStack(*[NonTensorData(data=value) for value in values])


def misfits(layout: Layout, cells: Cells) -> list[int]:
    """The rows with a cell that no value of its field could have. For when a read has failed."""
    wrong = ~np.isin(cells[..., BLOB], list(layout.blobs))
    for index, field in enumerate(layout.fields.values()):
        sizes, width = cells[:, index, SIZE], abs(prod(filter(None, field.shape)))
        wrong[:, index] |= sizes * float(width) > _MOST_ITEMS
        if field.kind == "dense":
            wrong[:, index] |= sizes != 1
    rows: list[int] = np.flatnonzero(wrong.any(axis=1)).tolist()
    return rows


def _filler(name: str, pad: Mapping[str, Any]) -> Any:
    """The value for a field, or else for the nearest field that it is nested in."""
    named = [it for it in pad if it == name or is_within(name, it)]
    return pad[max(named, key=len)] if named else None


def _rows_end_to_end(flat: torch.Tensor, field: Field, sizes: Ids) -> torch.Tensor:
    values = flat.view(int(sizes.sum()), *(size for size in field.shape if size >= 0))
    return values.movedim(0, field.axis) if field.axis else values


def _jagged(
    flat: torch.Tensor, field: Field, sizes: Ids, shared: dict[bytes, torch.Tensor]
) -> torch.Tensor:
    # Torch combines jagged tensors only if they have the very same offsets object.
    key = sizes.tobytes()
    if key not in shared:
        shared[key] = torch.from_numpy(np.concatenate([[0], sizes.cumsum()]))
    values = _rows_end_to_end(flat, field, sizes).contiguous()
    return jagged_from(values, shared[key], field.axis + 1, int(sizes.min()), int(sizes.max()))


def _padded(flat: torch.Tensor, field: Field, sizes: Ids, value: Any) -> torch.Tensor:
    shape = [len(sizes), *(int(sizes.max()) if size < 0 else size for size in field.shape)]
    number = as_numbers([value])
    filler = None if number is None else fit(number, field.dtype)
    if filler is None:
        raise ConfigError(f"is {field.dtype}, so it cannot be padded with {value!r}")
    padded = torch.as_tensor(filler).expand(shape).clone(memory_format=torch.contiguous_format)
    rows = _rows_end_to_end(flat, field, sizes).split_with_sizes(sizes.tolist(), field.axis)
    for target, row in zip(padded, rows, strict=True):
        target.narrow(field.axis, 0, row.shape[field.axis]).copy_(row)
    return padded

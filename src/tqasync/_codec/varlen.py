"""`pack`, which lays a batch's ragged rows end to end for variable-length attention."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase, is_non_tensor

from tqasync import _checks as checks
from tqasync._codec.decode import nested, pad_filler, pad_value_of
from tqasync._codec.numbers import NUMBER
from tqasync._schema import field_name, field_path, is_within, show_field
from tqasync.errors import ConfigError

_MAX_TOTAL = 2**31 - 1  # that an int32 holds


class _Ragged(NamedTuple):
    """A ragged field's rows, end to end on the first axis."""

    values: torch.Tensor
    lengths: list[int]


def pack(
    batch: TensorDictBase | Mapping[str, Any],
    *,
    align: int = 1,
    pad: float | Mapping[Any, float] = 0,
) -> dict[str, Any]:
    """Lay a batch's rows end to end, as variable-length attention takes them.

    Args:
        batch: A batch with at least one ragged field. All of those must have the same lengths.
        align: Pad each row at its end to a multiple of this length.
        pad: The value to pad with, or a mapping from fields to theirs, which is 0 for the rest.

    Returns:
        A dict, nested as the batch is. Each ragged field has the shape `(total, ...)`, each dense
        one is unchanged, and objects are in a list. They may share the batch's memory. It also has:

        - `cu_seqlens`: int32, the start of each padded row, and then `total`;
        - `position_ids`: int64, which counts from 0 through each padded row, unless the batch has
          a ragged field of this name;
        - `max_seqlen`: the length of the longest padded row, as an `int`.

    Raises:
        ConfigError: There is no ragged field, two differ in their lengths, a field cannot hold its
            `pad`, or a field has the name of one of the results.
    """
    align = checks.integer("align", align)
    checks.instance("batch", batch, TensorDictBase | Mapping, "a TensorDict or a mapping")
    columns = dict(_leaves(batch, ()))
    ragged = {name: _unnest(name, value) for name, value in columns.items() if _is_nested(value)}
    lengths, pads = _common_lengths(ragged), _pad_values(pad, list(columns))
    _check_names(columns.keys() - ragged.keys(), ragged)
    padded = [-(-length // align) * align for length in lengths]
    if (total := sum(padded)) > _MAX_TOTAL:
        raise ConfigError(f"pack cannot count {total} tokens in an int32: pack fewer rows")

    for name, (values, _) in ragged.items():
        if align > 1:
            values = _padded(name, values, lengths, padded, pad_value_of(name, pads) or 0)
        columns[name] = values.contiguous()
    device = next(iter(ragged.values())).values.device
    bounds = torch.tensor(list(accumulate(padded, initial=0)), device=device)
    if "position_ids" not in columns:
        starts = bounds[:-1].repeat_interleave(bounds.diff(), output_size=total)
        columns["position_ids"] = torch.arange(total, device=device) - starts
    return nested(columns | {"cu_seqlens": bounds.int(), "max_seqlen": max(padded, default=0)})


def _leaves(branch: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Each field of a batch, by its flat name."""
    for key in branch.keys():  # noqa: SIM118 - a TensorDict iterates over its rows
        value = branch.get(key)
        if is_non_tensor(value):
            yield field_name((*path, key)), value.tolist()
        elif isinstance(value, TensorDictBase | Mapping):
            yield from _leaves(value, (*path, key))
        else:
            yield field_name((*path, key)), value


def _is_nested(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_nested


def _unnest(name: str, tensor: Any) -> _Ragged:
    if tensor.layout != torch.jagged:
        raise ConfigError(
            f"pack needs {show_field(name)} as a nested tensor of layout=torch.jagged"
        )
    axis = [isinstance(size, int) for size in tensor.shape].index(False) - 1
    values, offsets = tensor.values().movedim(axis, 0), tensor.offsets().tolist()
    if tensor.lengths() is None:
        lengths = [stop - start for start, stop in pairwise(offsets)]
        return _Ragged(values[offsets[0] : offsets[-1]], lengths)
    lengths = tensor.lengths().tolist()  # of a view with gaps between its rows
    rows = [values[start : start + size] for start, size in zip(offsets, lengths, strict=False)]
    return _Ragged(torch.cat([values[:0], *rows]), lengths)


def _common_lengths(ragged: dict[str, _Ragged]) -> list[int]:
    """The rows' lengths, on which all ragged fields must agree."""
    if not ragged:
        raise ConfigError(
            "pack needs a ragged field, and this batch has none: put rows as a list of tensors or "
            "declare the field `ragged`, and read it without `pad`"
        )
    (first, (_, lengths)), *others = ragged.items()
    for name, (_, own) in others:
        if own != lengths:
            pairs = enumerate(zip(lengths, own, strict=False))
            found = (f"row {row} is {a} and {b} long" for row, (a, b) in pairs if a != b)
            raise ConfigError(
                f"one cu_seqlens cannot serve both {show_field(first)} and {show_field(name)}, in "
                f"which {next(found, 'the numbers of rows differ')}: pack them apart, as with "
                f"pack(batch.exclude({show_field(name)}))"
            )
    return lengths


def _pad_values(pad: Any, names: list[str]) -> dict[str, Any]:
    """Check `pad`, and return its values by flat field name."""
    if not isinstance(pad, Mapping):
        checks.instance("pad", pad, NUMBER, "a number, or a mapping from fields to numbers")
        return dict.fromkeys(names, pad)
    values = {field_name(key): value for key, value in pad.items()}
    for key, value in values.items():
        if not any(name == key or is_within(name, key) for name in names):
            raise ConfigError(f"pad names {show_field(key)}, which is not in the batch")
        checks.instance(f"pad for {show_field(key)}", value, NUMBER, "a number")
    return values


def _check_names(others: set[str], ragged: dict[str, _Ragged]) -> None:
    """Refuse a field that a result would replace. A ragged `position_ids` stands for that one."""
    for name in sorted(others | ragged.keys() - {"position_ids"}):
        if (key := field_path(name)[0]) in ("cu_seqlens", "position_ids", "max_seqlen"):
            raise ConfigError(f"pack makes its own {key!r}: give it batch.exclude({key!r})")


def _padded(
    name: str, values: torch.Tensor, lengths: list[int], padded: list[int], value: Any
) -> torch.Tensor:
    """Pad each row to its new length. Unlike indexing, `cat` takes every dtype."""
    try:
        filler = pad_filler(value, str(values.dtype).removeprefix("torch."))
    except ConfigError as error:
        remedy = "give each field its own value, as in pad={'labels': -100}"
        raise ConfigError(f"field {show_field(name)} {error}: {remedy}") from None
    gaps = [new - old for old, new in zip(lengths, padded, strict=True)]
    if not any(gaps):
        return values
    filler = filler.to(values.device).expand(max(gaps), *values.shape[1:])
    rows = zip(values.split_with_sizes(lengths), gaps, strict=True)
    return torch.cat([piece for row, gap in rows for piece in (row, filler[:gap])])

"""A column of every kind of value, and equality that also looks at types.

await tq.put("p", {"x": sample.column})
assert_same(batch.get("x"), sample.expected)
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

ROWS = 3

DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
        *("complex64", "complex128"),
    )
]


class Sample(NamedTuple):
    """What is put, and what comes back. Each has `ROWS` rows, and needs no `declare`."""

    column: Any
    expected: Any


def jagged(rows, axis=0):
    """A jagged tensor of these rows, which vary on this axis of theirs."""
    lengths = [row.shape[axis] for row in rows]
    return torch.nested.nested_tensor_from_jagged(
        torch.cat(list(rows), axis),
        torch.tensor([0, *lengths]).cumsum(0),
        jagged_dim=axis + 1,
        min_seqlen=min(lengths),
        max_seqlen=max(lengths),
    )


def objects(values):
    return NonTensorStack(*[NonTensorData(data=value) for value in values])


def assert_same(actual, expected):
    """Equal and of the same kind, dtype and shape, at every depth. NaN equals NaN."""
    if isinstance(expected, NonTensorStack):
        assert isinstance(actual, NonTensorStack), f"{type(actual)} is not a NonTensorStack"
        assert_same(*([row.data for row in stack.tensordicts] for stack in (actual, expected)))
    elif isinstance(expected, TensorDictBase):
        assert actual.batch_size == expected.batch_size
        assert set(actual.keys()) == set(expected.keys())
        for key, value in expected.items():
            assert_same(actual.get(key), value)
    elif isinstance(expected, torch.Tensor):
        _assert_same_tensor(actual, expected)
    else:
        assert type(actual) is type(expected), f"{actual!r} is not {expected!r}"
        _assert_same_object(actual, expected)


def _assert_same_tensor(actual, expected):
    assert isinstance(actual, torch.Tensor), f"{actual!r} is not a tensor"
    assert (actual.layout, actual.dtype) == (expected.layout, expected.dtype)
    assert not actual.requires_grad
    if expected.is_nested:
        assert _fixed_sizes(actual) == _fixed_sizes(expected)
        assert_same(actual.offsets(), expected.offsets())
        assert_same(actual.values(), expected.values())
    else:
        assert actual.shape == expected.shape
        assert _bytes(actual) == _bytes(expected), f"{actual} is not {expected}"


def _assert_same_object(actual, expected):
    if isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert_same(actual.tolist(), expected.tolist())
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float) and math.isnan(expected):
        assert math.isnan(actual)
    else:
        assert actual == expected, f"{actual!r} is not {expected!r}"


def _fixed_sizes(tensor):
    return [size if isinstance(size, int) else None for size in tensor.shape]


def _bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def counting(*shape, dtype=torch.float32):
    return (torch.arange(math.prod(shape)) % 101).reshape(shape).to(dtype)


def _dense():
    unchanged = {
        **{str(dtype).removeprefix("torch."): counting(ROWS, 2, dtype=dtype) for dtype in DTYPES},
        "one number a row": counting(ROWS),
        "many axes": counting(ROWS, 2, 1, 4),
        "empty rows": torch.empty(ROWS, 0, 3),
        "transposed": counting(4, ROWS).T,
        "strided bfloat16": counting(ROWS, 6, dtype=torch.bfloat16)[:, ::2],
        "a slice": counting(5, 2)[2:],
        "expanded": counting(1, 2).expand(ROWS, 2),
        "conjugate": torch.tensor([1 + 2j, 3j, 4]).conj(),
        "requires_grad": counting(ROWS, 2).requires_grad_() * 2,
        "not finite": torch.tensor([math.nan, -math.inf, -0.0]),
        "larger than a slab": counting(ROWS, 100_000),
    }
    yield from ((name, Sample(column, column)) for name, column in unchanged.items())
    grid = counting(ROWS, 2, dtype=torch.int32)
    yield "numpy", Sample(grid.numpy(), grid)
    yield "big-endian numpy", Sample(grid.numpy().astype(">i4"), grid)
    yield "reversed numpy", Sample(grid.numpy()[::-1], grid.flip(0))
    yield "read-only numpy", Sample(np.broadcast_to(np.int32(7), (ROWS, 2)), grid * 0 + 7)
    for values in ([True, False, True], [1, -2, 2**63 - 1], [0.5, 1, -2.25], [1j, 2, 0.5]):
        yield f"{type(values[0]).__name__} numbers", Sample(values, torch.tensor(values))
    yield "a range", Sample(range(ROWS), torch.arange(ROWS))
    half = counting(ROWS, dtype=torch.float16)
    yield "numpy numbers", Sample(list(half.numpy()), half)
    yield "0-d tensors", Sample(list(half.bfloat16()), half.bfloat16())


def _ragged():
    def rows(lengths, *rest, dtype=torch.int64):
        return [counting(length, *rest, dtype=dtype) for length in lengths]

    lists = {
        **{
            str(dtype).removeprefix("torch."): rows([2, 0, 3], dtype=dtype)
            for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.complex64)
        },
        "float8": rows([1, 2, 3], dtype=torch.float8_e4m3fn),
        "equal lengths": rows([3, 3, 3]),
        "a row of shape (0, 3)": rows([2, 0, 1], 3),
        "only empty rows": rows([0, 0, 0], 3),
        "strided rows": [row[::2] for row in rows([4, 1, 5])],
    }
    yield from ((name, Sample(column, jagged(column))) for name, column in lists.items())
    plain = rows([2, 0, 3])
    yield "numpy rows", Sample([row.numpy() for row in plain], jagged(plain))
    yield "lists", Sample([row.tolist() for row in plain], jagged(plain))
    pairs = rows([2, 0, 1], 2, dtype=torch.float32)
    yield "lists of pairs", Sample([row.tolist() for row in pairs], jagged(pairs))
    yield "jagged", Sample(jagged(pairs), jagged(pairs))
    last = jagged([counting(2, length) for length in (3, 1, 2)], axis=1)
    yield "jagged on its last axis", Sample(last, last)
    grid, lengths = counting(ROWS, 4), [1, 4, 2]
    gaps = torch.nested.nested_tensor_from_jagged(
        grid.flatten(), torch.arange(ROWS + 1) * 4, torch.tensor(lengths)
    )
    kept = [row[:length] for row, length in zip(grid, lengths, strict=True)]
    yield "jagged with gaps", Sample(gaps, jagged(kept))


def _objects():
    lists = {
        "strings": ["", "naïve 你好", "half a pair: \ud83d"],
        "None": [None, None, None],
        "bytes": [b"", b"\x00\xff", bytearray(b"ab")],
        "numbers and None": [1, None, math.nan],
        "huge integers": [2**64, -(2**100), 1],
        "dicts": [{}, {"a": {"b": [1, 2.5]}}, {1: "one", (2, 3): None, "é": 1j}],
        "conversations": [[{"role": "user", "content": "hi"}], [], [{"role": "tool"}] * 2],
        "lists of strings": [["a", "b"], ["c", "d"], ["e", "f"]],
        "tuples and sets": [(1, (2, [3])), {1, "a"}, frozenset({(1, 2)})],
        "tensors inside": [
            {"image": counting(2, 3, dtype=torch.bfloat16)},
            {"empty": torch.empty(0, 3), "number": torch.tensor(2)},
            ("transposed", counting(2, 3).T),
        ],
        "tensors and None": [counting(2), None, counting(1, 2)],
        "numpy inside": [
            {"array": np.arange(6, dtype=np.int16).reshape(2, 3).T, "number": np.float64(0.1)},
            {"words": np.array(["a", "bc"]), "day": np.datetime64("2024-02-29")},
            {"anything": np.array([{"a": 1}, None, [2]], dtype=object)},
        ],
    }
    yield from ((name, Sample(column, objects(column))) for name, column in lists.items())
    yield "numpy strings", Sample(np.array(["a", "", "bc"]), objects(["a", "", "bc"]))
    stack = objects([[1, 2], [3], []])
    yield "a NonTensorStack of lists", Sample(stack, stack)


def _nested():
    grid, rows, words = counting(ROWS, 2), [counting(n) for n in (1, 3, 2)], ["a", "b", "c"]
    deep = {"rows": jagged(rows), "words": objects(words)}
    expected = TensorDict({"grid": grid, "deep": deep}, [ROWS])
    yield "mappings", Sample({"grid": grid, "deep": {"rows": rows, "words": words}}, expected)
    yield "TensorDict", Sample(expected, expected)


SAMPLES = {
    f"{kind}: {name}": sample
    for kind, samples in (
        ("dense", _dense),
        ("ragged", _ragged),
        ("object", _objects),
        ("nested", _nested),
    )
    for name, sample in samples()
}

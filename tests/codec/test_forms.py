"""A put that is only matched against its form stores what the converting encoder would."""

import itertools

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from tensordict import NonTensorStack, TensorDict

import tqasync
from tests.values import assert_same, jagged
from tqasync._codec.column_encoder import ColumnEncoder, WriteKind
from tqasync._codec.columns import NumberColumn, ObjectColumn, OptionalColumn, StackedColumn
from tqasync._codec.encode import Encoder
from tqasync._codec.objects import ObjectCodec
from tqasync._schema import Declaration, Field, Schema
from tqasync.errors import SchemaError

OBJECTS = ObjectCodec(allow_pickle=False)
COLUMNS = [
    *([1, 2], [2**30, 1], [2**60, 1], [0.5, 1.5], [0.5, 2**30 + 1], [True, False], [1, None]),
    *([[1, 2], [3]], [[0.5], []], [[], []], [[2**40], [1]], [[[1, 2]], [[3, 4]]], [[1], 2]),
    *(["a", "é"], ["a", 1], [b"a", b"b"], ObjectColumn("ab"), ObjectColumn([1, 2])),
    OptionalColumn(["a", "b"]),
    NumberColumn([0.5, 1.5], Field("dense", "float64"), "float64"),
    StackedColumn([torch.ones(2), torch.ones(2)]),
    *(torch.tensor([1, 2]), torch.tensor([2**60, 1]), torch.ones(2), torch.ones(2, 0)),
    *(torch.ones(2, 2), torch.ones(2, 3), torch.ones(2, 3, 2), torch.arange(4.0).view(2, 2).T),
    *(torch.ones(2, 2, dtype=torch.bfloat16), torch.ones(2, 2, dtype=torch.float16)),
    *(torch.ones(2, requires_grad=True), torch.full((2,), 1j).conj(), torch.full((2,), 1j)),
    *(np.ones(2, np.float32), np.ones(2, ">f4"), np.ones((2, 2), np.int64), np.ones(2)),
    jagged([torch.arange(2.0), torch.arange(3.0)]),
    jagged([torch.ones(0, 2), torch.ones(3, 2)]),
    jagged([torch.ones(1, 2), torch.ones(3, 2)]).transpose(1, 2),
    torch.nested.nested_tensor_from_jagged(torch.arange(5.0), torch.tensor([1, 2, 4])),
    [torch.ones(2), torch.ones(3)],
    [torch.ones(2), np.ones(2, np.float32)],
    [torch.ones(2), [1.0, 2.0]],
    [[1.0, 2.0], torch.ones(2)],
    [torch.ones(1, 2), torch.ones(2, 2)],
    [torch.tensor(0.5), torch.tensor(1.5)],
    [torch.tensor([2**60]), torch.tensor([1, 2])],
    [torch.ones(1, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bfloat16)],
]
DECLARATIONS = [
    Declaration(),
    Declaration(ragged={"x": 0}),
    Declaration(ragged={"x": -1}),
    Declaration(dtypes={"x": "float32"}),
]


def schemas():
    """Each schema that a first write can leave, also with its dtype declared afterwards."""
    found = []
    for declared, values, provisional in itertools.product(DECLARATIONS, COLUMNS, [False, True]):
        encoder = Encoder("p", Schema(declared=declared), OBJECTS)
        try:
            form = encoder.encode({"x": values}, 2, WriteKind(provisional=provisional)).form
        except SchemaError:
            continue
        for later in (declared, replace(declared, dtypes={"x": form.fields["x"].dtype})):
            if (schema := Schema(1, form.fields, later, form.inferred)) not in found:
                found.append(schema)
    return found


def stored(column):
    return column.field, column.inference, column.sizes, b"".join(column.buffers)


def test_a_matched_column_is_stored_as_a_converted_one():
    matched = set()
    for schema in schemas():
        encoder, converter = Encoder("p", schema, OBJECTS), ColumnEncoder("x", "p", schema, OBJECTS)
        for values in COLUMNS:
            if encoded := encoder.encode_now({"x": values}):
                expected = stored(converter.encode(values, WriteKind()))
                assert stored(encoded.columns["x"]) == expected, (schema, values)
                assert (encoded.rows, encoded.nbytes) == (2, len(expected[-1]))
                matched.add((schema.fields["x"].kind, type(values)))
    arrays = itertools.product(["dense", "ragged"], [list, torch.Tensor, np.ndarray])
    others = ("ragged", type(jagged([torch.ones(1)]))), ("object", list), ("object", ObjectColumn)
    assert matched == {*arrays, *others}


@pytest.mark.parametrize(
    ("data", "arguments", "cause"),
    [
        ({"a": torch.ones(2), "b": torch.ones(1)}, {}, "'a' has 2, 'b' has 1"),
        ({"a": [1.0], "b": np.ones(2, np.float32)}, {}, "'a' has 1, 'b' has 2"),
        ({"a": [], "b": [1.0]}, {}, "'a' has 0, 'b' has 1"),
        ({"a": torch.tensor(1.0), "b": torch.tensor(1.0)}, {}, "a single Tensor, not a column"),
        ({"a": torch.ones(1), "b": torch.ones(1)}, {"keys": ["k", "l"]}, "data has 1, keys has 2"),
        ({"c\x1fd": torch.ones(1)}, {}, "a field's name is a string"),
        ({}, {}, "needs data, keys or tags"),
    ],
)
async def test_data_with_known_names_is_still_refused_if_it_is_no_table(tq, data, arguments, cause):
    for _ in range(2):
        await tq.put("p", {"a": torch.ones(1), "b": torch.ones(1)})
        await tq.put("p", {"c": {"d": torch.ones(1)}})
    with pytest.raises(SchemaError, match=cause):
        await tq.put("p", data, **arguments)
    assert len(await tq.find("p")) == 4


async def test_puts_of_the_same_fields_in_any_order_keep_each_value_in_its_field(tq):
    names = "abcde"  # whose orders are more than the forms that a client keeps
    orders = list(itertools.permutations(names))[:80]
    for order in [*orders, *orders[:2]]:
        meta = await tq.put("p", {name: [names.index(name)] for name in order})
        assert meta.fields == order
    table = await tq.get(await tq.find("p"))
    assert [set(table[name].tolist()) for name in names] == [{0}, {1}, {2}, {3}, {4}]


async def test_a_column_that_once_needed_converting_keeps_its_place(tq):
    for last in (torch.ones(1), torch.ones(1), torch.full((1,), 2), torch.full((1,), 3.0)):
        texts = NonTensorStack("text")
        await tq.put("p", TensorDict({"a": torch.zeros(1), "b": {"c": texts}, "d": last}, [1]))
    table = await tq.get(await tq.find("p"))
    assert_same(table["a"], torch.zeros(4))
    assert_same(table["d"], torch.tensor([1.0, 1, 2, 3]))
    assert list(table["b", "c"]) == ["text"] * 4


@pytest.mark.parametrize("change", ["widened", "deleted"])
async def test_a_known_form_follows_what_another_client_does_to_the_partition(tq, change):
    for _ in range(2):
        await tq.put("p", {"x": [1]})
    async with tqasync.connect(tq.address) as other:
        if change == "deleted":
            await other.delete("p")
        await other.put("p", {"x": [0.5]})
    assert_same((await tq.get(await tq.put("p", {"x": [3]})))["x"], torch.tensor([3.0]))

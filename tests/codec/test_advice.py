"""Where a refusal of some data gives advice, following it succeeds.

test_refusals.py follows the `declare` that a field of another type shows.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tqasync
from tests.values import counting, jagged

ROWS = [counting(2), counting(1)]
UINT1 = torch.zeros(2, 3, dtype=torch.uint8).view(torch.uint1)
HUGE = torch.zeros(1, 1, dtype=torch.uint8).expand(2**16, 2**16)


@dataclass
class Case:
    """The arguments of a put that is refused, the advice, and a put that follows it."""

    refused: dict[str, Any]
    advice: str
    followed: dict[str, Any]
    declared: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


def column(refused, advice, followed, **options):
    return Case({"data": {"x": refused}}, advice, {"data": {"x": followed}}, **options)


def nested(depth):
    return {"k": nested(depth - 1)} if depth else [1]


def cycle():
    value = ["a"]
    value.append(value)
    return value


CASES = {
    "rows for data": Case(
        {"data": [{"x": 1}]}, "pass {'field': [one value per row]}", {"data": {"x": [1]}}
    ),
    "no column": column("text", "wrap a single row in a list", ["text"]),
    "a sparse tensor": column(
        counting(2, 2).to_sparse(), "its to_dense()", counting(2, 2).to_sparse().to_dense()
    ),
    "a jagged row": column([jagged(ROWS)], "its unbind()", [jagged(ROWS).unbind()]),
    "a jagged value": column([{"a": jagged(ROWS)}], "its unbind()", [{"a": jagged(ROWS).unbind()}]),
    "long doubles": column(
        np.ones(2, np.longdouble),
        "its astype('float64')",
        np.ones(2, np.longdouble).astype("float64"),
    ),
    "long complex numbers": column(
        np.ones(2, np.clongdouble),
        "its astype('complex128')",
        np.ones(2, np.clongdouble).astype("complex128"),
    ),
    "a dtype that torch cannot move": column(
        [UINT1], "view it as torch.uint8", [UINT1.view(torch.uint8)], declared={"ragged": {"x": 1}}
    ),
    "a range": column([range(2)], "use plain values", [[0, 1]]),
    "a cycle": column([cycle()], "break the cycle", [cycle()[:1]]),
    "a deep value": column([nested(500)], "flatten them", [nested(499)]),
    "deep fields": Case({"data": nested(501)}, "flatten them", {"data": nested(2)}),
    "deep tags": Case({"tags": [nested(40)]}, "flatten them", {"tags": [nested(2)]}),
    "tags with a cycle": Case({"tags": [{"a": cycle()}]}, "flatten them", {"tags": [{"a": ["a"]}]}),
    "one dict for tags": Case({"tags": {"a": 1}}, "one dict per row", {"tags": [{"a": 1}]}),
    "large tags": Case(
        {"tags": [{"a": "a" * 2**20}]},
        "put large values in a field",
        {"data": {"a": ["a" * 2**20]}},
    ),
    "a repeated key": Case({"keys": ["k", "k"]}, "give each row its own", {"keys": ["k", "l"]}),
    "one key": Case({"keys": "k"}, "such as keys=['k']", {"keys": ["k"]}),
    "many fields": Case(
        {"data": {"a": [1], "b": [2], "c": [3]}},
        "keep some together in one object field",
        {"data": {"a": [1], "rest": [{"b": 2, "c": 3}]}},
        settings={"max_fields": 2},
    ),
    "many rows": column([1, 2, 3], "put fewer at a time", [1, 2], settings={"max_rows": 2}),
    "many bytes": column(
        counting(4, 100), "put fewer rows at a time", counting(2, 100), declared={"capacity": 1000}
    ),
}


@pytest.mark.parametrize("name", CASES)
async def test_a_put_that_follows_the_advice_can_be_read(name):
    case = CASES[name]
    async with tqasync.open(**case.settings) as tq:
        await tq.declare("p", **case.declared)
        with pytest.raises(tqasync.Error, match=re.escape(case.advice)):
            await tq.put("p", **case.refused)
        meta = await tq.put("p", **case.followed)
        assert len(await tq.get(meta)) == len(meta) > 0


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
async def test_a_quantized_tensor_is_put_dequantized(tq):
    tensor = torch.quantize_per_tensor(counting(2), 1.0, 0, torch.quint8)
    with pytest.raises(tqasync.SchemaError, match=r"its dequantize\(\)"):
        await tq.put("p", {"x": tensor})
    assert (await tq.get(await tq.put("p", {"x": tensor.dequantize()})))["x"].tolist() == [0, 1]


async def test_an_array_too_large_for_an_object_is_no_object_in_a_field_of_its_own(tq):
    with pytest.raises(tqasync.SchemaError, match="give its arrays fields of their own"):
        await tq.put("p", {"x": [None, {"pixels": HUGE}]})
    with pytest.raises(tqasync.Full, match="raise `capacity`"):  # all that still stands in its way
        await tq.put("p", {"x": {"pixels": [HUGE]}})


@pytest.mark.parametrize(
    ("first", "second", "axis"),
    [
        (counting(2, 3), counting(2, 4), 0),
        (counting(2, 3), [[1, 2], [3]], 0),
        (counting(2, 3), [[]], 0),
        (counting(2, 3), jagged(ROWS), 0),
        (counting(2, 3).long(), [counting(2) / 2], 0),
        (counting(2, 3, 4), counting(2, 3, 5).numpy(), 1),
        (None, [counting(3, 2), counting(3, 5)], 1),
        ([counting(3, 2)], [counting(3, 5)], 1),
        ([counting(3, 2)] * 2, [counting(3, 5), counting(3, 1)], 1),
    ],
)
async def test_rows_that_vary_on_one_axis_are_advised_to_be_ragged(tq, first, second, axis):
    columns = [second] if first is None else [first, second]

    async def put_all():
        for values in columns:
            await tq.put("p", {"x": values})

    with pytest.raises(tqasync.SchemaError) as raised:
        await put_all()
    await tq.delete("p")
    advice = re.search(r"declare\('p', ragged=[^)]*\)", str(raised.value))[0]
    await eval(advice, {"declare": tq.declare, "torch": torch})
    await put_all()
    assert not isinstance((await tq.get(await tq.find("p")))["x"].shape[1 + axis], int)


async def test_rows_that_vary_on_two_axes_over_several_puts_are_advised_to_be_objects(tq):
    rows = [counting(2, 3), counting(1, 3), counting(2, 4)]
    await tq.put("p", {"x": rows[:2]})
    with pytest.raises(tqasync.SchemaError, match=r"axis 0 too, give only `dtypes=.*object"):
        await tq.put("p", {"x": rows[2:]})
    await tq.declare("q", dtypes={"x": object})
    assert len(await tq.get(await tq.put("q", {"x": rows}))) == 3


@pytest.mark.parametrize(
    ("refused", "advice", "followed"),
    [
        (
            {"dtypes": {"x": "long double-ish"}},
            "such as torch.int64",
            {"dtypes": {"x": torch.int64}},
        ),
        ({"ragged": "x"}, "such as ragged=['x']", {"ragged": ["x"]}),
        ({"groups_per_version": 1}, "declare both", {"groups_per_version": 1, "max_staleness": 0}),
    ],
)
async def test_a_declare_that_follows_the_advice_succeeds(tq, refused, advice, followed):
    with pytest.raises(tqasync.ConfigError, match=re.escape(advice)):
        await tq.declare("p", **refused)
    await tq.declare("p", **followed)
    assert len(await tq.put("p", {"x": [[1]]})) == 1


async def test_a_late_declare_succeeds_once_the_partition_is_deleted(tq):
    await tq.put("p", {"x": counting(2, 3)})
    with pytest.raises(tqasync.SchemaError, match="delete the partition first"):
        await tq.declare("p", ragged=["x"])
    await tq.delete("p")
    await tq.declare("p", ragged=["x"])
    assert (await tq.get(await tq.put("p", {"x": counting(2, 3)})))["x"].is_nested


async def test_a_field_that_is_declared_ragged_can_be_balanced_by(tq):
    async def first_batch():
        await tq.put("p", {"x": counting(2, 3)})
        async with tq.stream("p", task="t", fields=["x"], batch_size=2, balance="x") as stream:
            return (await anext(stream))[0]

    with pytest.raises(tqasync.ConfigError, match="declare this one ragged before its first put"):
        await first_batch()
    await tq.delete("p")
    await tq.declare("p", ragged=["x"])
    assert len(await first_batch()) == 2


async def test_pad_is_shown_by_example(tq):
    meta = await tq.put("p", lazy_stack([TensorDict(ids=row) for row in ROWS]))
    with pytest.raises(tqasync.ConfigError, match=r"such as \{'ids': 0\}"):
        await tq.get(meta, pad=0)
    assert (await tq.get(meta, pad={"ids": 0}))["ids"].tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize(
    "columns",
    [
        [counting(1, 2), counting(1, 3)],
        [counting(1).long(), counting(1) + 0.5],
        [counting(1), ["a"]],
    ],
)
async def test_a_feed_takes_the_arguments_that_its_refusal_shows(tq, columns):
    async def feed(partition, **arguments):
        options = {"batch_size": 1, "transform": lambda batch: {"x": columns[batch["n"][0]]}}
        async with tq.feed(partition, [{"n": 0}, {"n": 1}], **options, **arguments) as feed:
            await feed.wait()

    with pytest.raises(tqasync.ProducerFailed, match="give the feed") as raised:
        await feed("p")
    advice = re.search(r"give the feed .*?`(?! and)(?=\. |$)", str(raised.value), re.MULTILINE)[0]
    arguments = ", ".join(re.findall(r"`(.*?)`", advice))
    await feed("q", **eval(f"dict({arguments})", {"torch": torch}))
    assert len(await tq.get(await tq.find("q"))) == 2

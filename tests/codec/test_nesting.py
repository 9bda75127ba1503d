"""A value that holds itself, or nests too deeply, is refused by name wherever it enters."""

import numpy as np
import pytest

import tqasync

LIMIT = 500


def nested(depth, wrap=lambda value: [value]):
    value = "leaf"
    for _ in range(depth):
        value = wrap(value)
    return value


def in_dict(value):
    return {"k": value}


def in_tuple(value):
    return (value,)


def cyclic_list(*first):
    value = list(first)
    value += [value, value]
    return value


def cyclic_dict():
    value = {}
    value["a"] = value["b"] = value
    return value


def cyclic_array():
    value = np.empty(1, object)
    value[0] = value
    return value


CYCLES = {
    "list": cyclic_list,
    "list after a number": lambda: cyclic_list(1),
    "list after numbers": lambda: cyclic_list([1, 2]),
    "dict": cyclic_dict,
    "tuple": lambda: (cyclic_list(),),
    "array": cyclic_array,
}
DEEP = {
    "lists": lambda: nested(LIMIT + 1),
    "dicts": lambda: nested(LIMIT + 1, in_dict),
    "tuples": lambda: nested(LIMIT // 2 + 1, in_tuple),
    "far too many": lambda: nested(20 * LIMIT),
}


@pytest.mark.parametrize("first", [None, [1], [[1]], ["a"]], ids=str)
@pytest.mark.parametrize("name", CYCLES | DEEP)
async def test_a_column_is_refused_with_its_field_and_the_cause(tq, name, first):
    meta = await tq.put("p", {"x": first} if first else {"y": [0]})
    cause = "holds itself" if name in CYCLES else f"nested over {LIMIT} deep"
    value = (CYCLES | DEEP)[name]()
    with pytest.raises(tqasync.SchemaError, match=f"field 'x'.*{cause}"):
        await tq.put("p", {"x": [value]})
    with pytest.raises(tqasync.SchemaError, match=f"field 'x'.*{cause}"):
        await tq.update(meta, {"x": [value]})


async def test_a_column_that_is_its_own_row_is_refused(tq):
    with pytest.raises(tqasync.SchemaError, match=r"field 'x'.*holds itself"):
        await tq.put("p", {"x": cyclic_list(1)})


@pytest.mark.parametrize(
    ("depth", "wrap"),
    [
        (LIMIT, lambda value: [value]),
        (LIMIT, in_dict),
        (LIMIT // 2, in_tuple),
        (LIMIT // 3, lambda value: {1: value}),
    ],
)
async def test_the_deepest_value_that_is_taken_can_be_read(tq, depth, wrap):
    value = nested(depth, wrap)
    assert (await tq.get(await tq.put("p", {"x": [value]})))["x"][0] == value


async def test_one_list_in_several_places_is_no_cycle(tq):
    shared = ["a"]
    value = [shared, {"again": shared}]
    assert (await tq.get(await tq.put("p", {"x": [value]})))["x"][0] == value


async def test_pickle_keeps_a_cycle():
    async with tqasync.open(allow_pickle=True) as tq:
        got = (await tq.get(await tq.put("p", {"x": [cyclic_dict()]})))["x"][0]
        assert got["a"] is got
        with pytest.raises(tqasync.SchemaError, match=f"nested over {LIMIT} deep"):
            await tq.put("p", {"x": [nested(200 * LIMIT)]})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: {("k",) * (LIMIT + 1): [1]}, f"field 'k' holds values nested over {LIMIT} deep"),
        (lambda: {nested(20 * LIMIT, lambda key: ("k", key)): [1]}, "field 'k' holds values"),
        (lambda: {("k",) * LIMIT: {"leaf": [1]}}, "field 'k' holds values nested"),
        (cyclic_dict, "field 'a' holds a dict that holds itself"),
        (lambda: nested(LIMIT + 1, in_dict), f"field 'k' holds values nested over {LIMIT} deep"),
    ],
)
async def test_nested_fields_are_refused(tq, build, message):
    with pytest.raises(tqasync.SchemaError, match=message):
        await tq.put("p", build())


async def test_a_name_in_any_number_of_tuples_is_that_name(tq):
    name = nested(20 * LIMIT, in_tuple)
    await tq.declare("p", dtypes={name: "int8"})
    meta = await tq.put("p", {name: [[1]]})
    assert (await tq.get(meta, [name], pad={name: 0}))["leaf"].tolist() == [[1]]
    with pytest.raises(tqasync.ConfigError, match="balance='leaf' must be one of `fields`"):
        await anext(tq.stream("p", task="t", fields=["x"], batch_size=1, balance=name))


@pytest.mark.parametrize(
    "call",
    [
        lambda tq, deep: tq.put(deep, {"x": [1]}),
        lambda tq, deep: tq.put("p", {"x": [1]}, keys=[deep]),
        lambda tq, deep: tq.put("p", {"x": [1]}, groups=[deep], group_size=1),
        lambda tq, deep: tq.put("p", {"x": [1]}, version=deep),
        lambda tq, deep: tq.find("p", keys=[deep]),
        lambda tq, deep: tq.find("p", fields=[[deep]]),
        lambda tq, deep: tq.declare("p", tasks=[deep]),
    ],
    ids=["partition", "key", "group", "version", "find", "field", "task"],
)
async def test_a_deep_tuple_is_refused_like_any_wrong_argument(tq, call):
    with pytest.raises(tqasync.ConfigError, match=r"not \[?\(\(\("):
        await call(tq, nested(20 * LIMIT, in_tuple))


@pytest.mark.parametrize("name", CYCLES | DEEP)
async def test_tags_where_and_sampler_options_are_refused_and_the_client_goes_on(tq, name):
    options = {"k": (CYCLES | DEEP)[name]()}
    with pytest.raises(tqasync.Error, match="tags of row 0"):
        await tq.put("p", tags=[options])
    with pytest.raises(tqasync.ConfigError, match="where"):
        await tq.find("p", where=options)
    with pytest.raises(tqasync.ConfigError, match="sampler_options"):
        await anext(tq.stream("p", task="t", fields=["x"], batch_size=1, sampler_options=options))
    assert len(await tq.put("p", {"x": [1]})) == 1


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("name", CYCLES | DEEP)
async def test_a_sources_row_is_refused_with_its_field(tq, name, form):
    rows = form([{"x": (CYCLES | DEEP)[name]()}])
    with pytest.raises(tqasync.Error, match=r"field 'x'.*(holds itself|nested over)"):
        async with tq.feed("p", rows, transform=lambda batch: batch) as feed:
            await feed.wait()

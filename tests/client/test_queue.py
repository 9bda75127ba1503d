"""The calls that do not stream: declare, put, update, find, get, seal, clear, delete, status."""

import asyncio
import pickle

import numpy as np
import pytest
import torch

import tqasync
from tqasync import ConfigError, NotFound, SchemaError, Sealed


async def values(tq, field="x", **which):
    return (await tq.get(await tq.find("p", **which), [field]))[field].tolist()


async def test_put_names_the_rows_that_it_added(tq):
    meta = await tq.put("p", {"x": [1, 2]}, keys=["a", "b"], tags=[{"n": 1}, None])
    assert (meta.partition, meta.keys, meta.tags) == ("p", ("a", "b"), ({"n": 1}, {}))
    assert (meta.fields, meta.padding, meta.step, len(meta)) == (("x",), (False, False), None, 2)
    assert await tq.find("p") == meta


async def test_a_put_of_no_rows_fixes_no_field(tq):
    meta = await tq.put("p", {"x": torch.empty(0, 3), "y": []})
    assert len(meta) == len(await tq.get(meta)) == 0
    await tq.put("p", {"x": [1]})
    assert await values(tq) == [1]


async def test_a_put_updates_the_rows_whose_keys_exist(tq):
    first = await tq.put("p", {"x": [1, 2], "y": [5, 6]}, keys=["a", "b"], tags=[{"n": 1}] * 2)
    second = await tq.put("p", {"x": [3, 20]}, keys=["c", "b"], tags=[{}, {"m": 2}])
    assert second.ids[1] == first.ids[1]
    assert second.ids[0] not in first.ids
    assert second.tags == ({}, {"n": 1, "m": 2})
    assert await values(tq) == [1, 20, 3]
    assert await values(tq, "y", keys=["b"]) == [6]


async def test_concurrent_puts_of_one_key_make_one_row(tq):
    metas = await asyncio.gather(*(tq.put("p", {f"f{n}": [n]}, keys=["k"]) for n in range(8)))
    assert len({meta.ids for meta in metas}) == 1
    batch = await tq.get(metas[0])
    assert {key: column.item() for key, column in batch.items()} == {f"f{n}": n for n in range(8)}


async def test_tags_can_come_before_any_field(tq):
    meta = await tq.put("p", keys=["a"], tags=[{"state": "new"}])
    batch = await tq.get(meta)
    assert (len(batch), list(batch.keys())) == (1, [])
    await tq.put("p", {"x": [1]}, keys=["a"])
    assert await values(tq, where={"state": "new"}) == [1]


async def test_numpy_and_torch_tags_are_plain_values(tq):
    tags = {"a": np.float64(0.5), "b": torch.tensor([1, 2]), "c": {"d": np.int8(3)}, "e": None}
    await tq.put("p", tags=[tags, {}])
    found = await tq.find("p", where={"a": np.float64(0.5), "b": (1, 2), "e": None})
    assert found.tags == ({"a": 0.5, "b": [1, 2], "c": {"d": 3}, "e": None},)


async def test_update_adds_and_replaces_fields_and_merges_tags(tq):
    meta = await tq.put("p", {"x": [1, 2, 3]}, tags=[{"a": 1, "b": 1}] * 3)
    await tq.update(meta[[2, 0]], {"x": [30, 10], "y": [0.5, 1.5]}, tags=[{"b": 2}, None])
    await tq.update(meta[1], tags=[{"c": 3}])
    assert await values(tq) == [10, 2, 30]
    assert await values(tq, "y", fields=["y"]) == [1.5, 0.5]
    assert (await tq.find("p")).tags == (
        {"a": 1, "b": 1},
        {"a": 1, "b": 1, "c": 3},
        {"a": 1, "b": 2},
    )


async def test_a_replaced_value_gives_its_bytes_back(tq):
    meta = await tq.put("p", {"x": torch.zeros(2, 100)})
    for n in range(3):
        await tq.update(meta[[0, 1, 0]], {"x": torch.full((3, 100), float(n))})
        await tq.update(meta, {"x": torch.ones(2, 100)})
    assert (await tq.status()).bytes == 800


@pytest.mark.parametrize("width", [1, 100_000])
@pytest.mark.parametrize("remove", ["clear", "delete"])
async def test_updating_rows_that_are_gone_does_nothing(tq, remove, width):
    meta = await tq.put("p", {"x": [1]}, keys=["k"])
    await getattr(tq, remove)("p")
    await tq.update(meta, {"y": torch.ones(1, width)}, tags=[{"n": 1}])
    await tq.put("p", {"x": [2]}, keys=["k"])
    before = await tq.status()
    await tq.update(meta, {"y": torch.ones(1, width)}, tags=[{"n": 1}])
    await tq.clear(meta)
    assert await tq.status() == before
    assert (await tq.find("p")).tags == ({},)
    await tq.put("p", {"y": ["the field is still free"]})


async def test_update_passes_over_cleared_rows_and_writes_the_rest(tq):
    meta = await tq.put("p", {"x": [1, 2, 3]})
    await tq.clear(meta[1])
    await tq.update(meta, {"x": [10, 20, 30]})
    assert await values(tq) == [10, 30]
    await tq.clear(meta)
    assert (await tq.status()).bytes == 0


async def test_find_keeps_the_order_asked_and_combines_its_filters(tq):
    tags = [{"odd": n % 2 == 1, "n": n} for n in range(5)]
    meta = await tq.put("p", {"x": range(5)}, keys=list("abcde"), tags=tags)
    await tq.update(meta[2:], {"y": [0] * 3})
    assert await values(tq, keys=list("daad")) == [3, 0, 0, 3]
    assert await values(tq, where={"odd": True}) == [1, 3]
    assert await values(tq, keys=list("edca"), where={"odd": False}, fields=["y"]) == [4, 2]
    assert (await tq.find("p")).fields == ("x",)
    for nothing in ({"keys": []}, {"where": {"n": 9}}, {"where": {"z": None}}, {"fields": ["z"]}):
        assert len(await tq.find("p", **nothing)) == 0


async def test_looking_consumes_nothing_and_creates_nothing(tq):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", {"x": [1]})
    before = await tq.status()
    assert await values(tq) == await values(tq) == [1]
    assert len(await tq.find("other")) == 0
    await tq.clear("other")
    await tq.delete("other")
    assert await tq.status() == before


async def test_what_is_missing_is_named(tq):
    meta = await tq.put("p", {"x": [1, 2]}, keys=["a", "b"])
    await tq.update(meta[0], {"y": [1]})
    with pytest.raises(NotFound, match="'p' has no row with key 'z'") as raised:
        await tq.find("p", keys=["a", "z"])
    assert raised.value.keys == ("z",)
    with pytest.raises(NotFound, match="no field 'z'; its fields are 'x', 'y'"):
        await tq.get(meta, ["z"])
    with pytest.raises(NotFound, match=r"\('b'\) of partition 'p' lack field 'y'") as raised:
        await tq.get(meta, ["x", "y"])
    assert raised.value.ids == meta.ids[1:]
    await tq.clear(meta[0])
    with pytest.raises(NotFound, match=f"no longer has id {meta.ids[0]}"):
        await tq.get(meta)
    await tq.delete("p")
    with pytest.raises(NotFound, match="'p' was deleted"):
        await tq.get(meta)


async def test_an_id_is_never_used_again(tq):
    seen = []
    for remove in (tq.clear, tq.delete) * 2:
        seen += (await tq.put("p", {"x": [1, 2]}, keys=["a", "b"])).ids
        await remove("p")
    assert len(set(seen)) == 8


async def test_a_meta_serves_any_client_of_its_queue_and_no_other_queue(tq):
    meta = pickle.loads(pickle.dumps(await tq.put("p", {"x": [1]})))
    async with tqasync.connect(tq.address) as client, tqasync.open(capacity="1MB") as stranger:
        assert (await client.get(meta))["x"].tolist() == [1]
        await stranger.put("p", {"x": [2]})
        for call in (stranger.get, stranger.clear, stranger.update):
            with pytest.raises(NotFound, match="another queue"):
                await call(meta)
        assert await values(stranger) == [2]


async def test_clear_keeps_the_schema_and_the_seal_and_delete_does_not(tq):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", {"x": torch.tensor([1])}, keys=["k"], tags=[{"n": 1}])
    await tq.seal("p")
    await tq.clear("p")
    partition = (await tq.status()).partitions["p"]
    assert (partition.rows, partition.bytes, partition.sealed) == (0, 0, True)
    with pytest.raises(SchemaError):
        await tq.put("p", {"x": ["text"]})

    await tq.delete("p")
    assert (await tq.status()).partitions == {}
    await tq.declare("p", tasks=["another"])
    await tq.put("p", {"x": ["text"]})


async def test_a_sealed_partition_takes_updates_and_no_new_row(tq):
    meta = await tq.put("p", {"x": [1]}, keys=["a"])
    await tq.seal("p")
    await tq.update(meta, {"y": [1]})
    await tq.put("p", {"x": [2]}, keys=["a"])
    with pytest.raises(Sealed, match="'p' is sealed"):
        await tq.put("p", {"x": [3, 4]}, keys=["a", "b"])
    assert await values(tq) == [2]


async def test_a_seal_takes_as_many_distinct_producers_as_were_declared(tq):
    for name in "pq":
        await tq.declare(name, producers=2)
    with pytest.raises(ConfigError, match=r"producers=2.*force=True"):
        await tq.seal("p")
    for producer, sealed in (("a", False), ("a", False), ("b", True)):
        await tq.seal("p", producer=producer)
        assert (await tq.status()).partitions["p"].sealed is sealed
    await tq.seal("q", force=True)
    assert (await tq.status()).partitions["q"].sealed


async def test_declare_can_be_repeated_and_added_to(tq):
    await tq.declare("p", tasks=["a", "b"], ragged=["x"])
    await tq.put("p", {"x": [[1]]})
    await tq.declare("p", tasks=["b", "a"], ragged={"x": 0}, dtypes={"x": torch.int64})
    await tq.declare("p", dtypes={"a": "bfloat16", "b": np.int16, "c": "torch.uint8", "d": object})
    await tq.declare("p")
    batch = await tq.get(await tq.put("p", dict.fromkeys("abcd", (1,))))
    assert [batch[name].dtype for name in "abc"] == [torch.bfloat16, torch.int16, torch.uint8]
    assert batch["d"] == [1]
    assert set((await tq.status()).partitions["p"].tasks) == {"a", "b"}


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"tasks": ["other"]}, ConfigError, r"declared with tasks=\('t',\)"),
        ({"producers": 3}, ConfigError, "declared with producers=2, not 3"),
        ({"capacity": "2MB"}, ConfigError, "declared with capacity="),
        ({"ragged": {"r": 1}}, SchemaError, "'r'.*declared ragged on axis 0"),
        ({"ragged": ["x"]}, SchemaError, "'x'.*already holds dense int64"),
        ({"dtypes": {"x": torch.int8}}, SchemaError, "'x'.*already holds dense int64"),
        ({"dtypes": {"d": torch.int8}}, SchemaError, "'d'.*declared as float16"),
        ({"dtypes": {"r": object}}, SchemaError, "both ragged and an object"),
        ({"dtypes": {"n": "flaot"}}, ConfigError, "'flaot' is not a dtype"),
        ({"dtypes": {"n": None}}, ConfigError, "None is not a dtype"),
        ({"dtypes": ["n"]}, ConfigError, "dtypes must map fields"),
        ({"tasks": "t"}, ConfigError, r"tasks must be a list, such as tasks=\['t'\]"),
        ({"ragged": "r"}, ConfigError, "ragged must be a list"),
        ({"ragged": {"n": -65}}, ConfigError, "ragged axis must be an integer of at least -64"),
        ({"producers": 0}, ConfigError, "producers must be an integer of at least 1"),
        ({"capacity": "much"}, ConfigError, "'much' is not a size"),
    ],
)
async def test_a_declaration_that_is_wrong_changes_nothing(tq, arguments, kind, message):
    declared = {"tasks": ["t"], "ragged": ["r"], "dtypes": {"d": torch.half}}
    declared |= {"producers": 2, "capacity": "1MB"}
    await tq.declare("p", **declared)
    await tq.put("p", {"x": [1]})
    with pytest.raises(kind, match=message):
        await tq.declare("p", **arguments)
    await tq.declare("p", **declared)


async def test_declared_tasks_are_the_only_ones_and_include_those_that_read(tq):
    async with tq.stream("p", task="early", fields=["x"], batch_size=1):
        with pytest.raises(ConfigError, match=r"already read by \['early'\]"):
            await tq.declare("p", tasks=["late"])
    await tq.declare("p", tasks=["early"])
    with pytest.raises(ConfigError, match="'typo'"):
        await anext(tq.stream("p", task="typo", fields=["x"], batch_size=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tq, _: tq.put("", {"x": [1]}), "partition must be a string"),
        (lambda tq, _: tq.put("\ud83d", {"x": [1]}), "cannot be sent"),
        (lambda tq, _: tq.put("p", {"x": [1]}, keys="k"), "keys must be a list"),
        (lambda tq, _: tq.put("p", {"x": [1]}, keys=[7]), "a key must be a string"),
        (lambda tq, _: tq.put("p", {"x": [1]}, timeout=-1), "timeout must be None or a number"),
        (lambda tq, meta: tq.put("p", {"x": [1]}, consumes=meta), "did not come from a stream"),
        (lambda tq, meta: tq.ack(meta), "did not come from a stream"),
        (lambda tq, meta: tq.get(meta, "x"), "fields must be a list"),
        (lambda tq, meta: tq.get(meta.ids), "expected a BatchMeta, not a tuple"),
        (lambda tq, _: tq.update("p", {"x": [1]}), "expected a BatchMeta, not a str"),
        (lambda tq, _: tq.find("p", where="n > 1"), "where must map tag names"),
        (lambda tq, _: tq.find("p", where={"n": len}), "where must map tag names"),
        (lambda tq, _: tq.clear(None), "partition must be a string"),
    ],
)
async def test_a_wrong_argument_is_named_and_the_queue_goes_on(tq, call, message):
    meta = await tq.put("p", {"x": [1]})
    before = await tq.status()
    with pytest.raises(ConfigError, match=message):
        await call(tq, meta)
    assert await tq.status() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": "lifo"}, "unknown sampler 'lifo': use one of fifo, .*shuffle"),
        ({"micro_batch_size": 3}, "micro_batch_size=3 does not divide batch_size=4"),
    ],
)
async def test_a_stream_that_is_refused_leaves_the_rows_to_the_next(tq, arguments, message):
    await tq.put("p", {"x": range(4)})
    with pytest.raises(ConfigError, match=message):
        await anext(tq.stream("p", task="t", fields=["x"], batch_size=4, **arguments))
    batch, _ = await anext(tq.stream("p", task="t", fields=["x"], batch_size=4))
    assert batch["x"].tolist() == [0, 1, 2, 3]


async def test_status_is_a_frozen_count_of_rows_and_bytes(tq):
    await tq.declare("p", tasks=["t", "idle"])
    await tq.put("p", {"x": range(7)})
    await tq.put("q", {"x": [1]}, keys=["four"])
    how = {"task": "t", "fields": ["x"], "batch_size": 2, "prefetch": 0}
    async with tq.stream("p", **how) as stream:
        await anext(stream)
        await anext(stream)
        status = await tq.status()
    await tq.clear("p")

    partition, task = status.partitions["p"], status.partitions["p"].tasks["t"]
    assert (partition.rows, partition.bytes, partition.sealed) == (7, 56, False)
    assert (task.ready, task.leased, task.done, task.dropped["tail"]) == (3, 2, 2, 0)
    assert partition.tasks["idle"].done == 0
    assert (status.bytes, status.capacity) == (56 + 8 + 4, 256 << 20)
    with pytest.raises(AttributeError):
        partition.rows = 0

"""The types of a feed's or a shard's fields: widened, None where rows lack them, or declared."""

import asyncio
import itertools
import json
import pickle
import re
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict, tensorclass

import tqasync
from tests.durable.controllers import restartable
from tests.feeds.pieces import (
    CHANGING,
    CHANGING_AS_FED,
    Dataset,
    drain,
    fed,
    look_up,
    numbers,
    plain,
    read,
    rows_of,
)
from tests.logs import capture_warnings
from tests.values import assert_same, objects
from tqasync import Collocated, DataConfig, DatasetManager, ExecutionOptions, Processes, Rank

FIELDS = list(CHANGING_AS_FED[0])


async def arriving(rows):
    for row in rows:
        yield row


def arguments_for(kind, rows):
    """The `source` and `transform` of a feed that gives these rows."""
    if kind == "transform":
        return {"source": numbers(len(rows)), "transform": partial(look_up, rows)}
    return {"source": kind(rows)}


def manage(tq, source, world_size=1, **options):
    config = DataConfig(execution_options=ExecutionOptions(**options))
    return DatasetManager(tq, {"d": source}, config, world_size)


async def all_rows(stream):
    return [row async for batch, _ in stream for row in rows_of(batch)]


def types_of(batch):
    return {name: getattr(column, "dtype", None) for name, column in batch.items()}


# Widening, and keys that some rows lack


@pytest.mark.parametrize("kind", [list, Dataset, iter, arriving, "transform"])
@pytest.mark.parametrize("size", [1, 5, 64])
@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
async def test_rows_come_back_equal_in_any_order_and_batches(tq, kind, size, step):
    async with tq.feed("p", **arguments_for(kind, CHANGING[::step]), batch_size=size, tasks=["t"]):
        assert await all_rows(read(tq, fields=FIELDS)) == CHANGING_AS_FED[::step]


@pytest.mark.parametrize("kind", [list, Dataset, iter, arriving])
@pytest.mark.parametrize("size", [1, 2, 64])
@pytest.mark.parametrize("shuffle", [False, True])
async def test_an_empty_row_is_none_in_every_field(tq, kind, size, shuffle):
    rows = [{}, {}, {}, {"n": 3}, {}]
    found = list((await fed(tq, kind(rows), batch_size=size, shuffle=shuffle))["n"])
    assert (found.count(None), len(found)) == (4, 5)
    assert shuffle or found[3] == 3


@pytest.mark.parametrize(
    "make", [lambda: [{}], lambda: Dataset([{}]), lambda: iter([{}]), lambda: itertools.repeat({})]
)
async def test_a_source_whose_rows_are_all_empty_is_refused(tq, make):
    with pytest.raises(tqasync.ProducerFailed, match="are empty: give one of them a key"):
        await fed(tq, make())


@tensorclass
class Turn:
    ids: torch.Tensor
    text: str
    extra: TensorDict


@pytest.mark.parametrize("kind", [list, Dataset, iter, lambda rows: tqasync.Blend([rows])])
@pytest.mark.parametrize("make", [TensorDict, Turn])
async def test_a_row_may_be_a_tensordict(tq, kind, make):
    rows = [
        make(ids=torch.arange(n), text=f"t{n}", extra=TensorDict(n=torch.tensor(n)), batch_size=[])
        for n in range(3)
    ]
    batch = await fed(tq, kind(rows), batch_size=2)
    assert plain(batch["ids"]) == [[], [0], [0, 1]]
    assert (list(batch["text"]), batch["extra", "n"].tolist()) == (["t0", "t1", "t2"], [0, 1, 2])


async def test_an_unordered_feed_gives_none_too(tq):
    arguments = {"batch_size": 1, "ordered": False, "workers": Collocated(4)}
    rows = rows_of(await fed(tq, Dataset(CHANGING), **arguments))
    assert sorted(rows, key=lambda row: row["n"]) == CHANGING_AS_FED


@pytest.mark.parametrize("kind", [list, Dataset, iter, "transform"])
@pytest.mark.parametrize("at", [0, 2])
async def test_a_tensor_that_only_some_rows_have_stays_a_tensor(tq, kind, at):
    pixels = torch.ones(2, dtype=torch.float16)
    rows = [{"n": n, "pixels": pixels} if n == at else {"n": n} for n in range(3)]
    found = (await fed(tq, **arguments_for(kind, rows), batch_size=1))["pixels"]
    assert [row is not None for row in found] == [n == at for n in range(3)]
    assert (found[at].tolist(), found[at].dtype) == ([1, 1], torch.float16)


@pytest.mark.parametrize("at", [0, 2])
async def test_a_transform_may_give_a_whole_tensor_in_some_batches_only(tq, caplog, at):
    def transform(columns):
        pixels = {"media": {"pixels": torch.ones(1, 2)}} if columns["n"] == [at] else {}
        return TensorDict({"n": torch.tensor(columns["n"]), **pixels}, [1])

    found = (await fed(tq, numbers(3), batch_size=1, transform=transform))["media", "pixels"]
    assert plain(list(found)) == [[1, 1] if n == at else None for n in range(3)]
    (line,) = caplog.messages
    assert "('media', 'pixels') of partition 'p' widens from dense float32" in line


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("step", [1, -1])
async def test_a_long_int64_tensor_beside_floats_gives_objects_in_any_order(tq, step, batch_size):
    tensors = [torch.arange(70_000), torch.tensor([0.5])][::step]
    batch = await fed(tq, Dataset([{"x": x} for x in tensors]), batch_size=batch_size)
    assert_same(batch.get("x"), objects(tensors))


async def test_a_transforms_arrays_widen_over_a_file_too(tq, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"x": "1"}\n{"x": "0.5"}')

    def parse(columns):
        return {"x": np.array(list(map(json.loads, columns["x"])))}

    assert (await fed(tq, path, batch_size=1, transform=parse))["x"].tolist() == [1, 0.5]


async def test_a_transform_is_given_every_key_of_a_list(tq):
    def transform(columns):
        return {"has_late": [value is not None for value in columns["late"]]}

    batch = await fed(tq, CHANGING, batch_size=2, transform=transform)
    assert batch["has_late"].tolist() == ["late" in row for row in CHANGING]


async def test_a_field_of_a_later_stage_is_waited_for_and_never_none(tq):
    async with tq.feed("p", iter(CHANGING), batch_size=2) as feed:
        await tq.update((await anext(read(tq, batch_size=1)))[1], {"score": [1.0]})
        await feed.wait()
    assert len(await tq.find("p", fields=["late"])) == len(CHANGING)
    assert len(await tq.find("p", fields=["score"])) == 1


async def test_a_late_key_is_waited_for_beyond_the_buffer(tq):
    rows = [*numbers(30, 1000), {"n": 30, "late": "here"}]
    workers = Processes(1, buffer_size=4000)
    async with tq.feed("p", iter(rows), tasks=["t"], batch_size=2, workers=workers):
        assert await drain(read(tq, fields=["late"]), "late") == [None] * 30 + ["here"]


async def test_a_key_that_comes_too_late_for_the_capacity_is_refused_with_advice_that_works():
    async def late_values(**arguments):
        rows = iter([*numbers(30, 1000), {"n": 30, "late": "here"}])
        async with (
            tqasync.open(capacity="16KB") as tq,
            tq.feed("p", rows, tasks=["t"], batch_size=2, **arguments),
        ):
            return await drain(read(tq, fields=["late"], batch_size=2), "late")

    with pytest.raises(tqasync.ProducerFailed, match=r"'late' only in later rows, .* transform"):
        await late_values()
    found = await late_values(transform=lambda given: {"late": [None] * len(given["n"])} | given)
    assert found == [None] * 30 + ["here"]


async def test_a_field_that_no_row_has_is_refused_with_those_that_there_are(tq):
    async with tq.feed("p", iter(CHANGING), tasks=["t"], batch_size=2):
        with pytest.raises(tqasync.NotFound, match=r"24 rows lack 'rewards'.*mean 'reward'\?"):
            await drain(read(tq, fields=["n", "rewards"]))
    async with manage(tq, CHANGING) as manager:
        with pytest.raises(tqasync.NotFound, match=r"lack 'zzz'.* are 'n', .*only those in"):
            await drain(await manager.get_dataset_shard("d", 0, fields=["zzz"]))
        assert len(await drain(await manager.get_dataset_shard("d", 0, fields=["n"]))) == 24


async def test_without_declared_tasks_the_wait_for_such_a_field_warns():
    async with tqasync.open(warn_after=0.01) as tq:
        await fed(tq, iter(CHANGING), batch_size=2)
        with capture_warnings() as warnings:
            reading = asyncio.create_task(drain(read(tq, fields=["zzz"])))
            assert "its fields so far are" in await warnings.next("24 lack 'zzz'")
            reading.cancel()
            await asyncio.wait([reading])


@pytest.mark.parametrize("kind", [list, iter, "transform"])
async def test_a_value_that_holds_itself_is_refused_by_its_field(tq, kind):
    loop = []
    loop += [loop, loop]
    with pytest.raises(tqasync.ProducerFailed, match="SchemaError: field 'x'"):
        await fed(tq, **arguments_for(kind, [{"x": loop}]))


# Ranks, resumes and restarts


@pytest.mark.parametrize("late", [False, True], ids=["together", "one after another"])
async def test_the_ranks_of_a_shard_agree_in_every_step_and_lose_no_key(tq, late):
    async def batches(rank):
        return [batch async for batch, _ in await manager.get_dataset_shard("d", rank)]

    async with manage(tq, Dataset(CHANGING), 2, batch_size=1) as manager:
        for _ in range(2):
            if late:
                ranks = [await batches(0), await batches(1)]
            else:
                ranks = await asyncio.gather(batches(0), batches(1))
            assert list(map(types_of, ranks[0])) == list(map(types_of, ranks[1]))
            rows = [rows_of(batch)[0] for step in zip(*ranks, strict=True) for batch in step]
            assert [{"late": None} | row for row in rows] == CHANGING_AS_FED


def test_a_loaders_workers_give_a_shards_late_keys():
    config = DataConfig(execution_options=ExecutionOptions(batch_size=2))
    datasets = {"d": Dataset(CHANGING)}
    with tqasync.sync.open() as tq, tqasync.sync.DatasetManager(tq, datasets, config) as manager:
        shard = manager.get_dataset_shard("d", 0)
        with tqasync.StreamingDataLoader(shard, num_workers=1) as loader:
            rows = [{"late": None} | row for batch, _ in loader for row in rows_of(batch)]
    assert rows == CHANGING_AS_FED


async def test_a_shard_that_names_its_fields_gets_only_those(tq):
    async with manage(tq, Dataset(CHANGING), batch_size=2) as manager:
        for fields in (["n"], ["n", "late"]):
            rows = await all_rows(await manager.get_dataset_shard("d", 0, fields=fields))
            assert rows == [{name: row[name] for name in fields} for row in CHANGING_AS_FED]


async def test_ranks_agree_on_a_step_that_was_formed_before_the_feed_widened(tq):
    go_on = asyncio.Event()

    async def rows():
        for row in ({"x": 0, "y": 0}, {"x": 1, "y": 1}, {"x": 0.5}, {"x": 3}):
            yield row
            if row["x"] == 1:
                await go_on.wait()

    streams = [read(tq, fields=["x", "y"], batch_size=1, rank=Rank(rank, 2)) for rank in (0, 1)]
    async with tq.feed("p", rows(), tasks=["t"], batch_size=1) as feed, streams[0], streams[1]:
        first, _ = await anext(streams[0])
        go_on.set()
        await feed.wait()
        second, _ = await anext(streams[1])
        assert types_of(first) == types_of(second) == {"x": torch.int64, "y": torch.int64}
        for stream, x in zip(streams, [0.5, 3], strict=True):
            batch, _ = await anext(stream)
            assert (rows_of(batch), batch["x"].dtype) == ([{"x": x, "y": None}], torch.float32)


@pytest.mark.parametrize("kind", [iter, Dataset, "transform"])
@pytest.mark.parametrize("new_queue", [False, True])
async def test_a_saved_position_resumes_amid_changing_types(tq, kind, new_queue):
    def feed():
        return tq.feed("p", **arguments_for(kind, CHANGING), batch_size=2, key="k")

    def stream():
        return read(tq, fields=FIELDS, batch_size=2, rank=Rank(0, 1))

    async with feed() as running, stream() as first:
        before = [row for _ in range(2) for row in rows_of((await anext(first))[0])]
        state = first.state_dict()
        await running.wait()
    if new_queue:
        await tq.delete("p")
    async with feed():
        second = stream()
        await second.load_state_dict(state)
        assert before + await all_rows(second) == CHANGING_AS_FED


@pytest.mark.parametrize("kind", [Dataset, iter])
async def test_a_resumed_shard_reads_the_rest_amid_changing_types(tq, kind):
    async with manage(tq, kind(CHANGING), batch_size=2) as manager:
        shard = await manager.get_dataset_shard("d", 0)
        async with aiter(shard) as stream:
            for _ in range(4):
                await anext(stream)
            state = shard.state_dict()
    async with manage(tq, kind(CHANGING), batch_size=2) as manager:
        shard = await manager.get_dataset_shard("d", 0)
        shard.load_state_dict(state)
        assert [{"late": None} | row for row in await all_rows(shard)] == CHANGING_AS_FED[8:]


def held_at(number, release):
    """A transform that gives `CHANGING`, and waits before the batch of this row."""

    async def transform(columns):
        if number in columns["n"]:
            await release.wait()
        return look_up(CHANGING, columns)

    return transform


async def test_a_checkpoint_remembers_which_fields_a_feed_has_had(tq, tmp_path):
    release = asyncio.Event()
    arguments = {"source": numbers(24), "batch_size": 2, "transform": held_at(4, release)}
    async with tq.feed("p", **arguments):
        await drain(read(tq, batch_size=4, max_steps=1))
        await tq.checkpoint(tmp_path)
    release.set()
    async with tqasync.open(restore=tmp_path) as restored:
        assert rows_of(await fed(restored, **arguments)) == CHANGING_AS_FED


async def test_steps_with_different_fields_are_acked_together(tq):
    release, rows = asyncio.Event(), []
    async with (
        manage(tq, numbers(24), batch_size=2, transform=held_at(4, release)) as manager,
        aiter(await manager.get_dataset_shard("d", 0, ack_lag=12)) as shard,  # acks all at its exit
    ):
        async for batch, _ in shard:
            rows += rows_of(batch)
            if len(rows) == 4:
                release.set()
    assert ["late" in row for row in (rows[0], rows[-1])] == [False, True]
    assert (await tq.status()).bytes == 0


@pytest.mark.parametrize("as_shard", [False, True])
@pytest.mark.parametrize("at", [4, 12])
async def test_types_go_on_widening_after_a_controller_is_killed(tmp_path, as_shard, at):
    async def read_through_restart(stream):
        rows = []
        async for batch, _ in stream:
            rows += rows_of(batch)
            if len(rows) == at:
                controller.restart()
                release.set()
        return [{"late": None} | row for row in rows]

    release = asyncio.Event()
    options = {"batch_size": 2, "transform": held_at(at, release), "dtypes": {"n": torch.int16}}
    with restartable(tmp_path) as controller:
        async with tqasync.connect(controller.address, reconnect_timeout=30) as tq:
            if as_shard:
                async with manage(tq, numbers(24), **options) as manager:
                    rows = await read_through_restart(await manager.get_dataset_shard("d", 0))
            else:
                async with tq.feed("p", numbers(24), **options):
                    await read_through_restart(read(tq, batch_size=2))
                controller.restart()
                rows = rows_of(await tq.get(await tq.find("p")))
    assert rows == CHANGING_AS_FED


# `dtypes` and `ragged`


async def through_feed(tq, source, **options):
    async with tq.feed("p", source, tasks=["t"], **options):
        batches = [batch async for batch, _ in read(tq, fields=["x"], batch_size=1)]
    return [batch.get("x") for batch in batches]


async def through_shard(tq, source, **options):
    async with manage(tq, source, **options) as manager:
        shard = await manager.get_dataset_shard("d", 0, batch_size=1)
        return [batch.get("x") async for batch, _ in shard]


each_way = pytest.mark.parametrize("through", [through_feed, through_shard])


@each_way
@pytest.mark.parametrize("kind", [list, iter])
async def test_a_declared_dtype_holds_from_the_first_batch(tq, through, kind):
    rows = kind([{"x": 0}, {"x": 0.1}])
    columns = await through(tq, rows, batch_size=1, dtypes={"x": torch.float64})
    assert [(x.item(), x.dtype) for x in columns] == [(0, torch.float64), (0.1, torch.float64)]


@each_way
@pytest.mark.parametrize("make", [torch.tensor, list])
async def test_a_declared_axis_is_the_ragged_one(tq, through, make):
    values = [[[1], [2]], [[3, 4], [5, 6]]]
    columns = await through(tq, [{"x": make(value)} for value in values], ragged={"x": -1})
    assert [(x.is_nested, *plain(x)) for x in columns] == [(True, value) for value in values]


@each_way
@pytest.mark.parametrize(
    "outputs",
    [
        [torch.zeros(1, 2), torch.ones(1, 3)],
        [torch.zeros(1, 2, 2), torch.ones(1, 2, 3)],
        [torch.zeros(1, 2, 2), torch.ones(1, 3, 3)],
        [torch.tensor([1]), torch.tensor([0.5])],
        [torch.tensor([1]), ["text"]],
    ],
    ids=["lengths", "last axis", "two axes", "dtypes", "objects"],
)
async def test_a_refusal_advises_arguments_that_work(tq, through, outputs):
    options = {"batch_size": 1, "transform": lambda columns: {"x": outputs[columns["n"][0]]}}
    with pytest.raises(tqasync.ProducerFailed) as refusal:
        await through(tq, numbers(2), **options)
    assert "declare(" not in str(refusal.value)
    advice = re.search("give the feed or ExecutionOptions (.*)", str(refusal.value))[1]
    await tq.delete("p")
    advised = eval(f"dict({', '.join(re.findall('`(.*?)`', advice))})", {"torch": torch})
    assert plain(await through(tq, numbers(2), **options, **advised)) == plain(outputs)


@each_way
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("declared", [{"dtypes": {"x": torch.int32}}, {"ragged": ["x"]}], ids=str)
async def test_declared_numbers_cannot_be_none(tq, through, declared, step):
    rows = [{"n": 0, "x": [1]}, {"n": 1}][::step]
    options = {"batch_size": 1, "transform": partial(look_up, rows)}
    advice = "field 'x'.*give it to every row in the transform, or leave it out of `dtypes`"
    with pytest.raises(tqasync.ProducerFailed, match=advice):
        await through(tq, numbers(2), **options, **declared)
    await tq.delete("p")
    assert [[1]] in plain(await through(tq, numbers(2), **options))
    await tq.delete("p")
    options["transform"] = lambda columns: {"x": [[]]} | look_up(rows, columns)
    assert plain(await through(tq, numbers(2), **options, **declared)) == [[[1]], [[]]][::step]


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ({"dtypes": {"x": torch.int8}}, {"dtypes": {"x": torch.int16}}, "is declared as int8"),
        ({"ragged": {"x": 1}}, {"ragged": ["x"]}, "is declared ragged on axis 1"),
        ({"ragged": ["x"]}, {"dtypes": {"x": object}}, "cannot be both ragged and an object"),
    ],
)
async def test_a_conflict_with_the_partitions_declaration_is_refused(tq, declared, given, message):
    await tq.declare("p", **declared)
    with pytest.raises(tqasync.SchemaError, match=f"field 'x' of partition 'p' {message}"):
        await fed(tq, [{"x": [[1]]}], **given)
    assert plain((await fed(tq, [{"x": [[1]]}], **declared))["x"]) == [[[1]]]


async def test_a_transforms_array_keeps_its_rows_in_a_field_that_is_declared_object(tq):
    pixels = np.ones((2, 3, 4), np.uint8)
    batch = await fed(tq, numbers(2), transform=lambda _: {"x": pixels}, dtypes={"x": object})
    assert_same(batch.get("x"), objects(pixels))


async def test_a_shard_leaves_declarations_to_its_options(tq):
    async with manage(tq, [{"x": 1}]) as manager:
        with pytest.raises(tqasync.ConfigError, match="no 'dtypes': give it to ExecutionOptions"):
            await manager.get_dataset_shard("d", 0, dtypes={"x": torch.int8})
    (column,) = await through_shard(tq, [{"x": 1}], dtypes={"x": torch.int8})
    assert column.dtype == torch.int8


async def test_managers_must_declare_the_same(tq):
    async with tqasync.connect(tq.address) as other, manage(tq, [], 2, dtypes={"x": "int8"}):
        with pytest.raises(tqasync.ConfigError, match="'d' has other `dtypes` for field 'x'"):
            await manage(other, [], 2).__aenter__()
        async with manage(other, [], 2, dtypes={"x": torch.int8}):
            pass


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dtypes": ["x"]}, tqasync.ConfigError, "dtypes must map fields"),
        ({"dtypes": {"x": "floot"}}, tqasync.ConfigError, "is not a dtype"),
        ({"ragged": "x"}, tqasync.ConfigError, "ragged must be a list"),
        ({"ragged": {"x": 0.5}}, tqasync.ConfigError, "a ragged axis must be"),
        ({"ragged": ["x"], "dtypes": {"x": object}}, tqasync.SchemaError, "'x' .*cannot be both"),
    ],
)
async def test_wrong_declarations_are_refused_as_declare_refuses_them(
    tq, arguments, error, message
):
    with pytest.raises(error, match=message):
        await tq.declare("p", **arguments)
    for call in (partial(tq.feed, "p", []), ExecutionOptions):
        with pytest.raises(error, match=message):
            call(**arguments)


def test_options_with_declarations_can_be_pickled_and_hashed():
    options = ExecutionOptions(dtypes={"x": torch.int8}, ragged=iter(["x"]))
    assert options.ragged == ["x"]
    assert pickle.loads(pickle.dumps(options)) in {options}


def test_a_blocking_feed_takes_them_too():
    declared = {"dtypes": {"x": torch.int8}, "ragged": iter(["x"])}
    with tqasync.sync.open() as tq, tq.feed("p", [{"x": [1]}], **declared) as feed:
        feed.wait()
        column = tq.get(tq.find("p"))["x"]
    assert (plain(column), column.dtype) == ([[1]], torch.int8)


# Empty sources


@pytest.mark.parametrize(
    ("make", "name"), [(list, "list"), (Dataset, "Dataset"), (arriving, "async_generator")]
)
async def test_an_empty_source_warns_once_and_is_named(tq, caplog, make, name):
    await fed(tq, make([]), epochs=1 if make is arriving else 3)
    async with manage(tq, make([]), 2) as manager:
        for rank in [0, 1] if make is arriving else [0, 1, 0, 1]:
            assert await all_rows(await manager.get_dataset_shard("d", rank)) == []
    assert caplog.messages == [
        f"the {name}, the source of partition 'p', is empty",
        f"the {name}, the source of dataset 'd', is empty",
    ]


async def test_a_source_that_is_used_up_after_one_epoch_warns(tq, caplog):
    class Once:
        rows = iter(numbers(2))

        def __iter__(self):
            return self.rows

    assert len(await fed(tq, Once(), epochs=2)) == 2
    assert caplog.messages == ["the Once, the source of partition 'p', is empty in epoch 1"]

"""A resume is refused for a source that differs, and warns of batches that come out otherwise."""

import gc
import json
import logging
import operator
import os
import random
import shutil
import threading
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tqasync
from tests.resume import packing
from tests.resume.runs import finish, job, resumed, saved, steps
from tqasync import Blend, ConfigError, DataConfig, DatasetManager, ExecutionOptions, Processes


def rows(start=0, count=40):
    return [{"x": start + n} for n in range(count)]


class Dataset:
    """Makes its rows on demand, with whatever `extra` gives for an index."""

    def __init__(self, start=0, extra=lambda index: 0):
        self.start, self.extra, self.reads = start, extra, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return {"x": self.start + index, "extra": self.extra(index)}


def jsonl(path, start=100):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows(start)))
    return path


def parquet(path, start):
    pq.write_table(pa.Table.from_pylist(rows(start)), path)
    return path


def feed(tq, source, **options):
    return tq.feed("p", source, **{"tasks": ["t"], "batch_size": 6, "key": "job"} | options)


def manager(tq, source, ranks=1, **options):
    config = DataConfig("all", ExecutionOptions(**{"batch_size": 4} | options))
    return DatasetManager(tq, {"d": source}, config, ranks)


async def state_of(tq, source, at=4, **options):
    async with feed(tq, source, **options):
        state = await saved(tq, at)
    await tq.delete("p")
    return state


async def resume(tq, state, source, **options):
    async with feed(tq, source, **options):
        return await finish(await resumed(tq, state))


DIFFERING = {
    "other sampled rows": lambda n, _: [*rows()[:17], {"x": -n}, *rows()[18:]],
    r"rows=40, not 41": lambda n, _: rows(count=40 + n),
    r"weights: \[0.5, 0.5\], not \[0.25, 0.75\]": lambda n, _: Blend(
        [rows(), rows(100)], [1, 1 + 2 * n], 40
    ),
    r"\[1, 0\] from draw 30, not .* from draw 31": lambda n, _: Blend(
        [rows(), rows(100)], [1, 1], 40
    ).reweight([1, 0], at=30 + n),
    "other sampled rows of source 99": lambda n, _: Blend([*[rows()] * 99, rows(n)], size=40),
    "range: 0 to 40, not 40 to 80": lambda n, _: tqasync.split(rows(count=80), "1,1")[n],
    "other sampled rows in column 'x'": lambda n, _: Dataset(n),
    r"other sampled rows in column 'x'\)": lambda n, _: pa.Table.from_pylist(rows(n)),
    "other contents of files": lambda n, folder: jsonl(folder / "a.jsonl", 100 + n),
    "other sizes or order of files": lambda n, folder: [
        jsonl(folder / "a.jsonl"),
        jsonl(folder / "b.jsonl", 1000),
    ][:: 1 - 2 * n],
    "files of source 1": lambda n, folder: Blend([rows(), parquet(folder / "a.parquet", n)]),
}


@pytest.mark.parametrize("message", DIFFERING)
async def test_a_load_names_what_differs_in_the_source(tq, tmp_path, message):
    state = await state_of(tq, DIFFERING[message](0, tmp_path))
    with pytest.raises(ConfigError, match=message) as refusal:
        await resume(tq, state, DIFFERING[message](1, tmp_path))
    assert str(refusal.value).endswith("give the same, or load no state")


async def test_a_feed_that_is_opened_again_is_refused_for_other_rows(tq, tmp_path):
    async with feed(tq, rows(), ahead=6):
        await saved(tq, 1)
        await tq.checkpoint(tmp_path)
    async with tqasync.open(restore=tmp_path) as restored:
        for queue in (tq, restored):
            with pytest.raises(ConfigError, match="opened with other sampled rows: give the same"):
                await feed(queue, rows(1)).__aenter__()


async def test_a_dataset_that_no_worker_samples_in_time_is_fed_with_a_warning(
    tq, monkeypatch, caplog
):
    monkeypatch.setattr("tqasync._feeds.pool._LAUNCH_SECONDS", 0)
    dataset = torch.utils.data.Subset([{"n": n} for n in range(3)], range(3))
    async with tq.feed("p", dataset, workers=tqasync.Processes(1)):
        stream = tq.stream("p", task="t", fields=["n"], batch_size=3)
        assert [batch["n"].tolist() async for batch, _ in stream] == [[0, 1, 2]]
    assert "a resume cannot check" in caplog.text


async def test_a_feeds_state_is_refused_for_other_rows(tq):
    async with feed(tq, rows()) as first:
        await saved(tq, 2)
        state = first.state_dict()
    await tq.delete("p")
    async with feed(tq, rows(1)) as second:
        with pytest.raises(ConfigError, match="other sampled rows"):
            second.load_state_dict(state)


async def test_cooperating_managers_must_have_the_same_rows(tq):
    async with manager(tq, rows(), 2), tqasync.connect(tq.address) as other:
        with pytest.raises(ConfigError, match="another manager was opened with other sampled rows"):
            await manager(other, rows(1), 2).__aenter__()


async def test_a_state_from_the_end_of_a_pass_is_refused_for_other_rows(tq):
    async with manager(tq, rows()) as datasets:
        await finish([shard := await datasets.get_dataset_shard("d", 0)])
        state = shard.state_dict()
    assert (state["epoch"], state["step"]) == (1, 0)
    async with manager(tq, rows(1)) as datasets:
        (shard := await datasets.get_dataset_shard("d", 0)).load_state_dict(state)
        with pytest.raises(ConfigError, match=r"dataset 'd' cannot resume .* other sampled rows"):
            await finish([shard])


def moved(n, folder):
    path = jsonl(folder / "first" / "a.jsonl", 0)
    if n:
        path = shutil.move(path, folder / "renamed.jsonl")
        os.utime(path, (1, 1))
    return path


def in_memory_file_system(n, folder):
    path = jsonl(folder / "a.jsonl", 0)
    if not n:
        return path
    fsspec.filesystem("memory").pipe(f"/{folder.name}.jsonl", path.read_bytes())
    return f"memory://{folder.name}.jsonl"


def augmented(draw):
    """A random dataset, whose two readings of a row agree, and differ from the other run's."""
    return lambda n, _: Dataset(extra=lambda index: n * (draw() < 2))


EQUAL = {
    "moved and touched": moved,
    "on another file system": in_memory_file_system,
    "weights in other units": lambda n, _: Blend([rows(), rows()], [[30, 0], [0.3, 0]][n], 40),
    "objects with addresses": lambda *_: [row | {"extra": object()} for row in rows()],
    "keys in another order": lambda n, _: [
        dict([*row.items(), ("extra", {"b", "a"})][:: 1 - 2 * n]) for row in rows()
    ],
    "an iterator": lambda *_: iter(rows()),
    "a generator of its own": lambda n, _: Dataset(extra=np.random.default_rng(n).random),
    "Python's generator": augmented(random.random),
    "NumPy's generator": augmented(np.random.random),
    "torch's generator": augmented(lambda: torch.rand(()).item()),
    "one augmented row": lambda n, _: Dataset(extra=lambda index: n * (index == 0)),
}


@pytest.mark.parametrize("name", EQUAL)
async def test_the_same_data_resumes(tq, tmp_path, caplog, name):
    def only_x(columns):
        return {"x": columns["x"]}

    state = await state_of(tq, EQUAL[name](0, tmp_path), transform=only_x)
    found = await resume(tq, state, EQUAL[name](1, tmp_path), transform=only_x)
    assert found == np.arange(16, 40).reshape(-1, 4).tolist()
    assert not caplog.records


async def test_a_dataset_is_sampled_on_the_thread_that_goes_on_to_read_it(tq):
    threads = set()
    async with feed(
        tq, Dataset(extra=lambda _: threads.add(threading.current_thread()))
    ) as running:
        await running.wait()
    assert len(threads) == 1


async def test_a_dataset_that_blocks_does_not_keep_its_feed_from_opening(tq):
    opened = threading.Event()
    async with feed(tq, Dataset(extra=lambda _: opened.wait())):
        opened.set()
        assert len(await finish(job(tq))) == 10


async def test_a_dataset_for_other_processes_is_sampled_there(tq):
    readers = []
    dataset = Dataset(extra=lambda _: readers.append(os.getpid()))
    assert "sampled rows" in (await state_of(tq, dataset, workers=Processes(1)))["sampler"]
    assert not readers


class Stateful:
    """Makes each row from state that every read advances."""

    def __init__(self, draw):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        self.own = {"python": random.Random(0), "numpy": np.random.default_rng(0)}
        self.draw, self.reads = draw, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return {"x": self.draw(self)}


def with_iterator():
    dataset = Stateful(lambda self: next(self.items))
    dataset.items = iter(range(40))
    return dataset


STATEFUL = {
    "Python's generator": lambda: Stateful(lambda _: random.random()),
    "NumPy's generator": lambda: Stateful(lambda _: np.random.random()),
    "torch's generator": lambda: Stateful(lambda _: torch.rand(()).item()),
    "its own": lambda: Stateful(lambda self: self.own["python"].random() + self.reads),
    "its own, in a subset": lambda: torch.utils.data.Subset(
        Stateful(lambda self: self.own["numpy"].random()), range(40)
    ),
    "a counter": lambda: Stateful(lambda self: self.reads),
    "an iterator": with_iterator,
}


@pytest.mark.parametrize("name", STATEFUL)
async def test_sampling_a_dataset_changes_none_of_its_rows(tq, name):
    unsampled = STATEFUL[name]()
    expected = [unsampled[index]["x"] for index in range(40)]
    async with feed(tq, STATEFUL[name]()):
        assert np.ravel(await finish(job(tq))).tolist() == pytest.approx(expected)


class Packer:
    """Gives whole groups of four, and keeps the rest for its next call."""

    def __init__(self, worker_id, device):
        self.rest = []

    def __call__(self, columns):
        given = self.rest + columns["x"]
        whole = len(given) // 4 * 4
        self.rest = given[whole:]
        return {"x": given[:whole]}


def doubled(columns):
    return {"x": torch.tensor(columns["x"]) * 2}


TRANSFORMS = {
    "the same": (doubled, doubled, False),
    "changed": (doubled, None, True),
    "another container": (doubled, lambda columns: {"x": np.array(columns["x"]) * 2}, False),
    "stateful": (Packer, Packer, True),
}
each_transform = pytest.mark.parametrize(
    ("first", "second", "warns"), TRANSFORMS.values(), ids=TRANSFORMS
)


@each_transform
async def test_a_load_warns_of_a_transform_that_gives_other_rows(tq, caplog, first, second, warns):
    state = await state_of(tq, rows(), at=2, transform=first)
    streams = await resumed(tq, state)
    async with feed(tq, rows(), transform=second):
        await finish(streams)
    warnings = ["before the state was saved" in record.message for record in caplog.records]
    assert warnings == [True] * warns


async def test_a_state_from_the_last_step_warns_of_another_transform(tq, caplog):
    state = await state_of(tq, rows(), at=10)
    streams = await resumed(tq, state)
    async with feed(tq, rows(), transform=doubled):
        assert await finish(streams) == []
    assert "before the state was saved" in caplog.text


@each_transform
async def test_a_feed_that_is_opened_again_warns_alike(tq, caplog, first, second, warns):
    async with feed(tq, rows(), transform=first, ahead=12) as running:
        while running.rows < 12:
            await tq.status()
    async with feed(tq, rows(), transform=second) as running:
        await running.wait()
    assert running.rows == 28
    warnings = ["its transform or its source" in record.message for record in caplog.records]
    assert warnings == [True] * warns


async def fed_twice(tq, transform):
    """The rows of a feed that is left after two batches, and opened again."""
    async with feed(tq, rows(), transform=transform, ahead=12) as running:
        while running.rows < 12:
            await tq.status()
    async with feed(tq, rows(), transform=transform):
        return np.ravel(await finish(job(tq))).tolist()


REST = []


def pack(rest, columns):
    rest += columns["x"]
    return {"x": [rest.pop(0) for _ in range(len(rest) // 4 * 4)]}


def in_closure():
    rest = []
    return lambda columns: pack(rest, columns)


def with_lock():
    packer = Packer(0, None)
    packer.lock = threading.Lock()
    return packer


class GlobalPacker:
    def __call__(self, columns):
        return pack(REST, columns)


class StaticPacker:
    @staticmethod
    @torch.no_grad()
    def __call__(columns):
        return pack(REST, columns)


class DefaultPacker:
    def __call__(self, columns, rest=[]):  # noqa: B006
        return pack(rest, columns)


class ClassPacker:
    rest = ()

    def __call__(self, columns):
        rest = list(self.rest)
        packed = pack(rest, columns)
        type(self).rest = tuple(rest)
        return packed


def with_cache():
    return lambda columns: pack(cached_rest(), columns)


@cache
def cached_rest():
    return []


def with_import(columns):
    from tests.resume.packing import REST

    return pack(REST, columns)


PACKERS = {
    "a decorated static method": StaticPacker,
    "a default": DefaultPacker,
    "a class attribute": ClassPacker,
    "a cache": with_cache,
    "a module": lambda: lambda columns: pack(packing.REST, columns),
    "an import": lambda: with_import,
    "another package": lambda: partial(operator.call, lambda columns: pack(REST, columns)),
    "a class": lambda: Packer,
    "an instance": lambda: Packer(0, None),
    "a method": lambda: Packer(0, None).__call__,
    "a closure": in_closure,
    "a partial": lambda: partial(pack, []),
    "a global": lambda: lambda columns: pack(REST, columns),
    "a method with a global": GlobalPacker,
    "no copy": with_lock,
}


@pytest.mark.parametrize("name", PACKERS)
async def test_a_transform_keeps_no_row_of_the_batch_that_is_made_again(tq, name):
    assert await fed_twice(tq, PACKERS[name]()) == list(range(40))


class Scratch:
    """A transform that removes its file when it is collected."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def __call__(self, columns):
        return columns

    def __del__(self):
        self.path.unlink(missing_ok=True)


async def test_no_copy_of_a_transform_frees_what_the_original_holds(tq, tmp_path):
    transform = Scratch(tmp_path / "scratch")
    assert await fed_twice(tq, transform) == list(range(40))
    gc.collect()
    assert transform.path.exists()


async def across_an_epochs_end(tq, first, second, source=rows, **options):
    """The next epoch of an unbroken run with the options `first`, and of one resumed otherwise."""
    runs, state = [], None
    for changes in (first, second):
        async with manager(tq, source(), 2, **{"batch_size": 6} | options | changes) as datasets:
            shards = [await datasets.get_dataset_shard("d", n, batch_size=2) for n in range(2)]
            if state is None:
                await finish(shards)
                state = shards[0].state_dict()
            else:
                for shard in shards:
                    shard.load_state_dict(state)
            assert [shard.state_dict() for shard in shards] == [state] * 2
            runs.append((await finish(shards), shards[0].state_dict()))
            assert shards[1].state_dict() == runs[-1][1]
    return runs


@each_transform
async def test_a_state_from_an_epochs_end_warns_alike(tq, caplog, first, second, warns):
    transforms = {"transform": first}, {"transform": second}
    unbroken, again = await across_an_epochs_end(tq, *transforms, batch_size=7, shuffle=True)
    warnings = ["before the state was saved" in record.message for record in caplog.records]
    assert warnings == [True] * warns
    assert warns or again == unbroken


async def test_an_epochs_end_warns_of_rows_that_only_the_last_batch_left_over(tq, caplog):
    packing = {"transform": Packer}
    unbroken, again = await across_an_epochs_end(tq, packing, packing, lambda: rows(count=42))
    assert again[0] != unbroken[0]
    assert "keeps state from one batch to the next" in caplog.text


async def test_a_transform_that_changes_its_input_is_no_cause_for_a_warning(tq, caplog):
    def negate(columns):
        columns["x"] = [-x for x in columns["x"]]
        return columns

    async with feed(tq, Iterable(), transform=negate, ahead=12) as running:
        while running.rows < 12:
            await tq.status()
    async with feed(tq, Iterable(), transform=negate):
        assert np.ravel(await finish(job(tq))).tolist() == [-x for x in range(40)]
    assert not caplog.records


@pytest.mark.parametrize("name", PACKERS)
async def test_the_check_at_an_epochs_end_leaves_no_row_in_a_transform(tq, name):
    first, second = ({"transform": PACKERS[name]()} for _ in range(2))
    unbroken, again = await across_an_epochs_end(tq, first, second, batch_size=7)
    assert again[0] == unbroken[0]


@pytest.mark.parametrize("name", STATEFUL)
async def test_the_check_at_an_epochs_end_changes_no_row_of_a_dataset(tq, name):
    def source():
        dataset = STATEFUL[name]()
        dataset.items = iter(range(80)) if name == "an iterator" else None
        return dataset

    unread = source()
    expected = [unread[index]["x"] for index in range(40)]
    _, (found, _) = await across_an_epochs_end(tq, {}, {}, source)
    assert np.ravel(found).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        ({"shuffle": True}, {"shuffle": True, "seed": 1}, "seed=1, but its loaded state had 0"),
        ({}, {"shuffle": True}, "shuffle=True, but its loaded state had False"),
        ({}, {"seed": 1}, None),
    ],
)
async def test_a_state_from_an_epochs_end_warns_of_another_order(
    tq, caplog, first, second, warning
):
    unbroken, again = await across_an_epochs_end(tq, first, second)
    assert (again[0] == unbroken[0]) == (warning is None)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


class Mode(Enum):
    ADD = 1


@dataclass
class Configured(torch.nn.Module):
    """A transform with the kinds of attribute that hold no shared state."""

    start: int = 0
    mode: Mode = Mode.ADD
    seen: list = field(default_factory=list)
    logger = logging.getLogger(__name__)

    def __post_init__(self):
        super().__init__()

    @property
    def offset(self):
        return self.start if self.mode is Mode.ADD else 0

    @torch.no_grad()
    def forward(self, columns):
        return {"x": torch.tensor(columns["x"]) + self.offset}


@pytest.mark.parametrize("start", [0, 1])
async def test_a_class_with_constants_alone_is_compared(tq, caplog, start):
    await across_an_epochs_end(tq, {"transform": Configured()}, {"transform": Configured(start)})
    assert ["before the state was saved" in text for text in caplog.messages] == [True] * start


UNSET = object()


class WithSentinel:
    def __init__(self):
        self.value = UNSET

    def __call__(self, columns):
        return columns if self.value is UNSET else {}


async def test_a_sentinel_is_no_cause_for_a_warning(tq, caplog):
    assert await fed_twice(tq, WithSentinel()) == list(range(40))
    assert not caplog.records


async def test_a_feed_that_is_opened_again_undoes_no_draw_of_the_trainer(tq, caplog):
    async def while_the_trainer_draws(columns):  # on the trainer's loop
        if columns["x"][0] == 6:
            random.seed(1)
        return doubled(columns)

    async with feed(tq, rows(), ahead=12) as running:
        while running.rows < 12:
            await tq.status()
    random.seed(0)
    async with feed(tq, rows(), transform=while_the_trainer_draws) as running:
        await running.wait()
    assert "its transform or its source" in caplog.text
    assert random.getstate() == random.Random(1).getstate()


async def test_the_check_at_an_epochs_end_takes_no_draw_from_the_next_epoch(tq):
    def draw(columns):
        return {"x": [random.random() for _ in columns["x"]]}

    async with manager(tq, rows(), transform=draw) as datasets:
        shard = await datasets.get_dataset_shard("d", 0)
        await finish([shard])
        state, generator, unbroken = shard.state_dict(), random.getstate(), await finish([shard])
    async with manager(tq, rows(), transform=draw) as datasets:
        shard = await datasets.get_dataset_shard("d", 0)
        shard.load_state_dict(state)
        random.setstate(generator)
        assert await finish([shard]) == unbroken


async def test_a_transform_may_refuse_the_batch_that_is_made_again(tq, caplog):
    sent = set()

    def send_once(columns):
        assert sent.isdisjoint(columns["x"]), "sent twice"
        sent.update(columns["x"])
        return columns

    assert await fed_twice(tq, send_once) == list(range(40))
    assert "cannot tell that it resumes exactly: batch 1" in caplog.text


class Iterable:
    def __iter__(self):
        return iter(rows())


def by_chunk(columns):
    """Its rows depend on where the batches are cut."""
    return {"x": [100 * columns["x"][0] + x for x in columns["x"]]}


@pytest.mark.parametrize("at", [3, "the end"])
@pytest.mark.parametrize("source", [rows, Iterable])
async def test_shards_resume_on_more_ranks_with_a_smaller_batch_size(tq, caplog, source, at):
    def open_manager(ranks):
        return manager(tq, source(), ranks, batch_size=4 // ranks, shuffle=True, transform=by_chunk)

    async with open_manager(1) as datasets:
        shard = await datasets.get_dataset_shard("d", 0)
        async with aiter(shard) as stream:
            await (finish([stream]) if at == "the end" else steps([stream], at))
            state = shard.state_dict()
            expected = [] if at == "the end" else [await finish([stream])]
        expected.append(await finish([shard]))
    async with open_manager(2) as datasets:
        shards = [await datasets.get_dataset_shard("d", rank) for rank in range(2)]
        for shard in shards:
            shard.load_state_dict(state)
        assert [await finish(shards) for _ in expected] == expected
        assert shards[0].state_dict() == shards[1].state_dict()
    assert not caplog.records


async def test_a_recipe_adds_no_key_and_is_equal_on_every_rank(tq):
    async with feed(tq, rows()):
        empty = job(tq)[0].state_dict()
        state = await saved(tq, 3)
        async with job(tq)[1] as late:
            assert late.state_dict() == state
    assert "sampled rows" in state["sampler"]
    assert {key: type(value) for key, value in state.items()} == {
        key: type(value) for key, value in empty.items()
    }


@pytest.mark.parametrize(
    "line",
    [
        "{",
        "[]",
        '{"recipe": {"arguments": 1}}',
        '{"checksum": -1}',
        json.dumps({"recipe": {"arguments": {"rows": 2**70}}}),
    ],
)
async def test_a_damaged_recipe_is_refused(tq, line):
    stream = job(tq)[0]
    with pytest.raises(ConfigError, match=r"damaged.* second line of `sampler`"):
        stream.load_state_dict(stream.state_dict() | {"sampler": f"fifo {{}}\n{line}"})


def test_a_distributed_checkpoint_loads_a_recipe_in_place(tmp_path):
    def run(source, call):
        with (
            tqasync.sync.open() as tq,
            tqasync.sync.DatasetManager(tq, {"d": source}) as datasets,
            tqasync.StreamingDataLoader(datasets.get_dataset_shard("d", 0, batch_size=8)) as loader,
        ):
            if call is dcp.save:
                next(iter(loader))
            with pytest.warns(UserWarning, match="torch.distributed is"):
                call({"loader": loader}, checkpoint_id=tmp_path)
            return None if call is dcp.save else next(iter(loader))[0]["x"].tolist()

    run(rows(), dcp.save)
    assert run(rows(), dcp.load) == list(range(8, 16))
    with pytest.raises(ConfigError, match="other sampled rows"):
        run(rows(1), dcp.load)

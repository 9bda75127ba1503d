"""Streams, loaders, puts and feeds on a real GPU. Run these with `nox -s gpu`."""

import asyncio
import gc
from collections import UserDict
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from tensordict import TensorDict

import tqasync
from tqasync import Collocated, Processes, ProducerFailed

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")
LARGE = 1 << 21  # four rows of this many floats are encoded on a thread
CYCLES = 400_000_000  # of the GPU's clock: far longer than a put takes


@pytest.fixture(autouse=True)
def initialized_cuda():
    assert torch.cuda.is_available(), "these tests need a CUDA device"
    torch.ones(1, device=GPU)
    yield
    torch.cuda.synchronize()


@pytest.fixture
def blocking():
    with tqasync.sync.open(capacity="1GB") as queue:
        yield queue


def jagged(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def plain(value):
    """A column or a value as Python lists, to be compared whatever its device and layout."""
    if isinstance(value, torch.Tensor):
        return [row.tolist() for row in value.unbind()] if value.is_nested else value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def read(queue, fields, **arguments):
    return queue.stream("p", task="t", fields=list(fields), **{"batch_size": 4} | arguments)


# Reading

LENGTHS = [3, 0, 5, 1]
TENSORS = {
    "dense": torch.arange(24.0).view(4, 2, 3),
    "bf16": torch.arange(12).view(4, 3).bfloat16(),
    "bool": torch.tensor([[True, False, True]] * 4),
    "scalar": torch.arange(4),
    "empty": torch.zeros(4, 0),
    "ids": [torch.arange(length) + 1 for length in LENGTHS],
    "weights": [torch.full((length,), 0.5) for length in LENGTHS],
    "all_empty": [torch.zeros(0)] * 4,
    "last_axis": [torch.arange(2.0 * length).view(2, length) for length in LENGTHS],
    "padded": [torch.arange(length) for length in LENGTHS],
    ("nested", "reward"): torch.arange(4.0),
}
OBJECTS = {"text": list("abcd"), "info": [{"turn": turn} for turn in range(4)]}
COLUMNS = TENSORS | OBJECTS
RAGGED = {"last_axis": 1}
PAD = {"padded": -1}
TARGETS = [
    pytest.param({"device": "cuda"}, id="name"),
    pytest.param({"device": 0}, id="index"),
    pytest.param({"device": GPU}, id="device"),
    pytest.param({"device": "cuda", "pin_memory": True}, id="device and pin_memory"),
    pytest.param({"pin_memory": True}, id="pin_memory"),
]


def assert_placed(tensor, target):
    parts = [tensor.values(), tensor.offsets()] if tensor.is_nested else [tensor]
    for part in parts:
        if "device" in target:
            assert part.device == GPU
        else:
            assert part.is_pinned() or not part.numel()


def assert_columns(batch, target):
    padded = [[*range(length), *[-1] * (5 - length)] for length in LENGTHS]
    for name, column in TENSORS.items():
        assert_placed(batch[name], target)
        assert batch[name].dtype == column[0].dtype
        assert plain(batch[name]) == (padded if name == "padded" else plain(column))
    for name, column in OBJECTS.items():
        assert list(batch[name]) == column
    assert plain(batch["ids"] * batch["weights"]) == [plain(row / 2) for row in TENSORS["ids"]]
    assert batch["ids"].to_padded_tensor(0).tolist() == [
        [value + 1 for value in row] for row in padded
    ]
    assert plain(batch.select("ids")[2:]["ids"]) == plain(TENSORS["ids"][2:])


@pytest.mark.parametrize("target", TARGETS)
async def test_a_stream_places_every_kind_of_field(tq, target):
    await tq.declare("p", ragged=RAGGED)
    await tq.put("p", COLUMNS)
    async with read(tq, COLUMNS, pad=PAD, **target) as stream:
        batch, _ = await anext(stream)
    assert_columns(batch, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_blocking_stream_places_every_kind_of_field(blocking, target):
    blocking.declare("p", ragged=RAGGED)
    blocking.put("p", COLUMNS)
    with read(blocking, COLUMNS, pad=PAD, **target) as stream:
        batch, _ = next(stream)
    assert_columns(batch, target)


def load(queue, columns, *, batch_size=4, pad=None, **arguments):
    """Put the columns, and return the batches that a loader makes of them."""
    queue.put("p", columns)
    queue.seal("p")
    dataset = tqasync.StreamingDataset(
        queue.address, "p", task="t", fields=list(columns), batch_size=batch_size, pad=pad
    )
    with tqasync.StreamingDataLoader(dataset, **arguments) as loader:
        return [batch for batch, _ in loader]


def add_doubled(batch):
    return batch.set("doubled", batch["ids"] * 2)


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[-1]])
@pytest.mark.parametrize("transform", [None, add_doubled])
@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_loader_places_every_kind_of_field(blocking, target, transform, workers, context):
    blocking.declare("p", ragged=RAGGED)
    options = {"num_workers": workers, "multiprocessing_context": context, "transform": transform}
    [batch] = load(blocking, COLUMNS, pad=PAD, **options, **target)
    assert_columns(batch, target)
    if transform:
        assert plain(batch["doubled"] - batch["ids"]) == plain(TENSORS["ids"])


def narrowed(dense, lengths):
    starts = torch.zeros_like(lengths)
    return torch.nested.narrow(dense, 1, starts, lengths, layout=torch.jagged)


def prefixes(batch):
    """Jagged views with gaps between their rows, each with lengths of its own."""
    lengths = torch.arange(4)
    views = {shift: narrowed(batch["x"], lengths + shift) for shift in range(1, 13)}
    return views | {"doubled": views[1] * 2}


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[-1]])
@pytest.mark.parametrize("workers", [0, 1])
def test_jagged_views_from_a_transform_keep_their_own_lengths(blocking, target, workers):
    dense = torch.arange(64.0).view(4, 16)
    [batch] = load(blocking, {"x": dense}, transform=prefixes, num_workers=workers, **target)
    for shift in range(1, 13):
        assert_placed(batch[shift], target)
        assert plain(batch[shift]) == [dense[row, : row + shift].tolist() for row in range(4)]
    assert plain(batch["doubled"] - batch[1]) == plain(batch[1])


def strided_views(batch):
    dense = batch["x"]
    return {
        "expanded": torch.arange(3).expand(4, 3),
        "windows": dense.unfold(1, 2, 1),
        "transposed": dense.T,
        "column": dense[:, 1],
        "sum": dense.sum(),
    }


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[-1]])
@pytest.mark.parametrize("workers", [0, 1])
def test_strided_views_from_a_transform_are_placed(blocking, target, workers):
    columns = {"x": torch.arange(12.0).view(4, 3)}
    [batch] = load(blocking, columns, transform=strided_views, num_workers=workers, **target)
    assert plain(batch) == plain(strided_views(columns))
    for tensor in batch.values():
        assert_placed(tensor, target)


LAYOUTS = {
    "coo": lambda dense: dense.to_sparse(),
    "uncoalesced": lambda dense: torch.cat([dense[:2].to_sparse(), dense[2:].to_sparse()]),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "nested": lambda dense: torch.nested.nested_tensor(list(dense)),
}


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|invariant checks):UserWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sparse_and_strided_nested_tensors_from_a_transform_are_placed(blocking, layout):
    make, dense = LAYOUTS[layout], torch.arange(8.0).view(4, 2)
    [batch] = load(blocking, {"x": dense}, transform=lambda batch: make(batch["x"]), device="cuda")
    assert (batch.device, batch.layout) == (GPU, make(dense).layout)
    assert plain(batch if batch.is_nested else batch.to_dense()) == dense.tolist()


@dataclass(frozen=True)
class Inputs:
    encoding: UserDict
    labels: torch.Tensor


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[-1]])
def test_dataclasses_and_mappings_from_a_transform_are_placed(blocking, target):
    def transform(batch):
        return Inputs(UserDict(ids=batch["x"]), batch["x"] + 1)

    [batch] = load(blocking, {"x": torch.arange(4)}, transform=transform, **target)
    assert (type(batch), type(batch.encoding)) == (Inputs, UserDict)
    assert (plain(batch.encoding["ids"]), plain(batch.labels)) == ([0, 1, 2, 3], [1, 2, 3, 4])
    assert_placed(batch.encoding["ids"], target)
    assert_placed(batch.labels, target)


def computed_late(values):
    """A CUDA copy of the values, which holds -1 until a long kernel on the current stream ends."""
    source = values.to(GPU)
    result = torch.full_like(source, -1)
    torch.cuda.current_stream().synchronize()
    torch.cuda._sleep(CYCLES)
    return result.copy_(source)


def compute_on_the_gpu(batch):
    view = narrowed(batch["x"].to(GPU), torch.tensor([1, 2, 3, 1], device=GPU))
    dense = computed_late(batch["x"])
    view.values().add_(1)
    return {"dense": dense, "view": view, "doubled": view * 2, "cpu": batch["x"]}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_transform_may_compute_on_the_gpu(blocking, workers):
    dense = torch.arange(36.0).view(3, 4, 3)
    options = {"num_workers": workers, "multiprocessing_context": "spawn", "device": "cuda"}
    batches = load(blocking, {"x": dense.flatten(0, 1)}, transform=compute_on_the_gpu, **options)
    for batch, rows in zip(batches, dense, strict=True):
        assert plain(batch["dense"]) == plain(batch["cpu"]) == plain(rows)
        assert plain(batch["view"]) == plain(narrowed(rows + 1, torch.tensor([1, 2, 3, 1])))
        assert plain(batch["doubled"] - batch["view"]) == plain(batch["view"])
        assert {tensor.device for tensor in batch.values()} == {GPU}


def move_to_the_gpu(batch):
    return batch.to(GPU)


def test_a_workers_cuda_batch_arrives_whole_and_outlives_the_worker(blocking):
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "transform": move_to_the_gpu}
    columns = {name: COLUMNS[name] for name in ("dense", "bf16", "empty", "ids", "text")}
    [batch] = load(blocking, columns, **options)
    assert list(batch["text"]) == columns.pop("text")
    for name, column in columns.items():
        assert_placed(batch[name], {"device": GPU})
        assert plain(batch[name]) == plain(column)


def test_a_forked_loader_worker_never_frees_its_parents_cuda_tensors(blocking):
    blocking.put("earlier", {"x": torch.arange(4)})
    gc.disable()
    try:
        with blocking.stream("earlier", task="t", fields=["x"], batch_size=4, device=0) as stream:
            cycle = [next(stream)]
        cycle.append(cycle)
        del cycle, stream
        options = {"multiprocessing_context": "fork", "worker_init_fn": lambda _: gc.collect()}
        [batch] = load(blocking, {"x": torch.arange(4)}, num_workers=1, device=0, **options)
    finally:
        gc.enable()
    assert batch["x"].tolist() == [0, 1, 2, 3]


def fill_with_row_numbers(queue, rows, width=1 << 18):
    numbers = torch.arange(float(rows))[:, None].repeat(1, width)
    queue.put("p", {"dense": numbers, "ragged": list(numbers)})
    queue.seal("p")
    return numbers


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[-1]])
@pytest.mark.parametrize("copy", [True, False])
def test_batches_that_are_kept_outlive_their_rows(blocking, target, copy):
    blocking.declare("p", tasks=["t"])
    numbers = fill_with_row_numbers(blocking, 32)
    stream = read(blocking, ["dense", "ragged"], micro_batch_size=2, copy=copy, **target)
    batches = [batch for batch, _ in stream]
    blocking.put("other", {"dense": -numbers, "ragged": list(-numbers)})
    for batch, rows in zip(batches, numbers.split(2), strict=True):
        assert_placed(batch["dense"], target)
        assert torch.equal(batch["dense"].cpu(), rows)
        assert torch.equal(batch["ragged"].values().cpu(), rows.flatten())


@contextmanager
def side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


STREAMS = [
    pytest.param(lambda: torch.cuda.stream(None), id="default stream"),
    pytest.param(side_stream, id="side stream"),
]


@pytest.mark.parametrize("current", STREAMS)
@pytest.mark.parametrize("reader", ["stream", "loader", "loader with a transform"])
def test_a_dropped_batch_is_not_overwritten_while_kernels_need_it(blocking, current, reader):
    numbers = fill_with_row_numbers(blocking, 64)
    arguments = {"task": "t", "fields": ["dense", "ragged"], "batch_size": 2, "device": "cuda"}
    if reader == "stream":
        batches = blocking.stream("p", **arguments)
    else:
        dataset = tqasync.StreamingDataset(blocking.address, "p", **arguments)
        transform = None if reader == "loader" else lambda batch: batch
        batches = tqasync.StreamingDataLoader(dataset, transform=transform)
    with current(), batches:
        seen = torch.zeros(2, 32, 2 * numbers.shape[1], device=GPU)
        for step, (batch, _) in enumerate(batches):
            torch.cuda._sleep(CYCLES // 10)
            seen[0, step] = batch["dense"].flatten()
            seen[1, step] = batch["ragged"].values()
        assert torch.equal(seen.cpu(), numbers.view(32, -1).expand(2, -1, -1))


def test_batches_arrive_while_the_training_stream_is_busy(blocking):
    blocking.declare("p", ragged=RAGGED)
    with read(blocking, COLUMNS, pad=PAD, device="cuda") as stream:
        blocking.put("p", COLUMNS)
        next(stream)  # loading a kernel for its first use may wait for the whole device
        torch.cuda._sleep(10 * CYCLES)
        blocking.put("p", COLUMNS)
        batch, _ = next(stream)
        assert not torch.cuda.current_stream().query()
    assert_columns(batch, {"device": GPU})


# Writing


@dataclass
class Rollout:
    scores: torch.Tensor


COLUMN_KINDS = {
    "dense": lambda dense: dense,
    "bf16": lambda dense: dense.bfloat16(),
    "bool": lambda dense: dense > 5,
    "empty": lambda dense: dense[:, :0],
    "transposed": lambda dense: dense[:, :4].T,
    "strided": lambda dense: dense[:, ::2],
    "expanded": lambda dense: dense[:1].expand(4, -1),
    "requires grad": lambda dense: dense.requires_grad_() * 2,
    "rows": lambda dense: [row[:length] for row, length in zip(dense, LENGTHS, strict=True)],
    "scalars": lambda dense: list(dense[:, 0]),
    "scalars and numbers": lambda dense: [0.5, *dense[1:, 0]],
    "jagged": lambda dense: jagged(list(dense.flatten().split([3, 0, 20, 9]))),
    "jagged with grad": lambda dense: jagged(list(dense.requires_grad_() * 2)),
    "jagged view": lambda dense: narrowed(dense, torch.tensor(LENGTHS, device=dense.device)),
    "objects": lambda dense: [{"scores": row, "parts": [row[0], "text"]} for row in dense],
}


def stored(batch, name="x"):
    column = batch[name]
    return plain(column if isinstance(column, torch.Tensor) else list(column))


@pytest.mark.parametrize("current", STREAMS)
@pytest.mark.parametrize("kind", COLUMN_KINDS)
async def test_put_and_update_store_cuda_tensors(tq, current, kind):
    make, dense = COLUMN_KINDS[kind], torch.arange(32.0).view(4, 8)
    with current():
        meta = await tq.put("p", {"x": make(computed_late(dense))})
        assert stored(await tq.get(meta)) == plain(make(dense.clone()))
        await tq.update(meta, {"x": make(computed_late(dense + 1))})
        assert stored(await tq.get(meta)) == plain(make(dense + 1))


@pytest.mark.parametrize("current", STREAMS)
@pytest.mark.parametrize("kind", COLUMN_KINDS)
def test_blocking_put_and_update_store_cuda_tensors(blocking, current, kind):
    make, dense = COLUMN_KINDS[kind], torch.arange(32.0).view(4, 8)
    with current():
        meta = blocking.put("p", {"x": make(computed_late(dense))})
        assert stored(blocking.get(meta)) == plain(make(dense.clone()))
        blocking.update(meta, data={"x": make(computed_late(dense + 1))})
        assert stored(blocking.get(meta)) == plain(make(dense + 1))


@pytest.mark.parametrize("current", STREAMS)
@pytest.mark.parametrize("width", [8, LARGE])
async def test_concurrent_puts_and_groups_wait_for_the_current_stream(tq, current, width):
    dense = torch.rand(4, width)
    with current():
        metas = [await tq.put("p", TensorDict({"x": computed_late(dense)}, [4], device=GPU))]
        late = computed_late(dense)
        metas += await asyncio.gather(*[tq.put("p", {"x": late}) for _ in range(3)])
        async with tq.group("groups", "g") as group:
            metas.append(await group.put({"x": computed_late(dense)}))
    for meta in metas:
        assert torch.equal((await tq.get(meta))["x"], dense)


@pytest.mark.parametrize("current", STREAMS)
@pytest.mark.parametrize("width", [8, LARGE])
def test_blocking_puts_and_groups_wait_for_the_current_stream(blocking, current, width):
    dense = torch.rand(4, width)
    with current():
        metas = [blocking.put("p", TensorDict({"x": computed_late(dense)}, [4], device=GPU))]
        with blocking.group("groups", "g") as group:
            metas.append(group.put({"x": computed_late(dense)}))
    for meta in metas:
        assert torch.equal(blocking.get(meta)["x"], dense)


@pytest.mark.parametrize("current", STREAMS)
@pytest.mark.parametrize("width", [8, LARGE])
async def test_the_event_loop_runs_while_a_put_waits_for_the_gpu(tq, current, width):
    dense = torch.rand(4, width)
    with current():
        late = computed_late(dense)
        torch.cuda._sleep(10 * CYCLES)
        putting = asyncio.create_task(tq.put("p", {"x": late}))
        await tq.status()
        assert not torch.cuda.current_stream().query()
        meta = await putting
    assert torch.equal((await tq.get(meta))["x"], dense)


def test_a_blocking_put_waits_for_tensors_in_tags_and_in_pickled_objects():
    scores = torch.arange(4.0)
    with tqasync.sync.open(allow_pickle=True) as queue, side_stream():
        queue.put("p", keys=["k"], tags=[{"reward": computed_late(scores)[2]}])
        assert queue.find("p", keys=["k"]).tags == ({"reward": 2.0},)
        meta = queue.put("p", {"x": [Rollout(computed_late(scores))]})
        [rollout] = queue.get(meta)["x"]
        assert rollout.scores.tolist() == scores.tolist()


def test_a_blocking_put_of_cpu_values_does_not_wait_for_the_gpu(blocking):
    with side_stream():
        torch.cuda._sleep(10 * CYCLES)
        meta = blocking.put("p", TensorDict({"x": torch.arange(4), "text": list("abcd")}, [4]))
        blocking.update(meta, OBJECTS, tags=[{"reward": 1.0}] * 4)
        assert not torch.cuda.current_stream().query()


async def test_a_stage_writes_back_what_it_computed_on_the_gpu(tq):
    await tq.put("p", {name: TENSORS[name] for name in ("ids", "weights")})
    async with read(tq, ["ids", "weights"], device="cuda") as stream:
        batch, meta = await anext(stream)
        await tq.update(meta, {"product": batch["ids"] * batch["weights"]})
        copy = await tq.put("copy", batch)
    assert stored(await tq.get(meta), "product") == [plain(row / 2) for row in TENSORS["ids"]]
    assert stored(await tq.get(copy), "ids") == plain(TENSORS["ids"])


# Feeds and shards

ROWS = [{"n": n} for n in range(24)]


class Square:
    """Squares numbers on the worker's device, into a tensor that every call refills."""

    def __init__(self, worker_id, device):
        self.device = device
        self.squares = torch.zeros(4, dtype=torch.int64, device=device)

    def __call__(self, columns):
        numbers = torch.as_tensor(columns["n"], device=self.device)
        if numbers.is_cuda:
            torch.cuda._sleep(CYCLES // 10)
        return {"x": torch.mul(numbers, numbers, out=self.squares), "on": [str(numbers.device)] * 4}


class SquareOnTheGpu(Square):
    def __init__(self, worker_id, device):
        super().__init__(worker_id, GPU)


@pytest.mark.parametrize(
    ("workers", "transform", "device"),
    [
        pytest.param(Collocated(), SquareOnTheGpu, GPU, id="threads"),
        pytest.param(Processes(2, concurrency=1), Square, GPU, id="visible GPUs"),
        pytest.param(Processes(1, concurrency=1, devices="cuda"), Square, GPU, id="named GPU"),
        pytest.param(Processes(2, concurrency=1, devices="cpu"), Square, CPU, id="forked"),
    ],
)
async def test_a_feed_transforms_on_its_workers_device(tq, workers, transform, device):
    async with tq.feed("p", ROWS, batch_size=4, transform=transform, workers=workers):
        batches = [batch async for batch, _ in read(tq, ["x", "on"], device="cuda")]
    assert torch.cat([batch["x"] for batch in batches]).tolist() == [n * n for n in range(24)]
    assert {name for batch in batches for name in batch["on"]} == {str(device)}


def compute_on_a_new_stream(columns):
    torch.cuda.set_stream(torch.cuda.Stream())  # as vLLM does
    return {"x": computed_late(torch.as_tensor(columns["n"]))}


async def compute_on_a_new_stream_async(columns):
    return compute_on_a_new_stream(columns)


@pytest.mark.parametrize("transform", [compute_on_a_new_stream, compute_on_a_new_stream_async])
async def test_a_feed_waits_for_its_transforms_current_stream(tq, transform):
    with side_stream():
        async with tq.feed("p", ROWS, batch_size=8, transform=transform, workers=Collocated()):
            batch, _ = await anext(read(tq, ["x"], batch_size=24))
    assert batch["x"].tolist() == list(range(24))


async def test_a_feed_waits_for_its_generators_current_stream(tq):
    def generate():
        with side_stream():
            yield from ({"x": computed_late(torch.tensor([n, n]))} for n in range(4))

    async with tq.feed("p", generate(), batch_size=4):
        batch, _ = await anext(read(tq, ["x"]))
    assert plain(batch["x"]) == [[n, n] for n in range(4)]


@pytest.mark.parametrize("workers", [Collocated(2), Processes(1)], ids=["threads", "process"])
@pytest.mark.parametrize("kind", ["rows", "iterator"])
async def test_a_feeds_source_may_hold_cuda_tensors(tq, workers, kind):
    dense = torch.arange(48.0, device=GPU).view(24, 2)
    rows = [{"x": row} for row in dense]
    source = rows if kind == "rows" else iter(rows)
    async with tq.feed("p", source, batch_size=4, workers=workers):
        batches = [batch async for batch, _ in read(tq, ["x"])]
    assert [row for batch in batches for row in plain(batch["x"])] == dense.tolist()


async def test_a_forked_worker_refuses_a_list_of_cuda_tensors_with_advice(tq):
    rows = [{"x": row} for row in torch.ones(4, 2, device=GPU)]
    with pytest.raises(ProducerFailed, match="a forked worker cannot use CUDA tensors: move"):
        async with tq.feed("p", rows, workers=Processes(1, devices="cpu")) as feed:
            await feed.wait()


async def test_a_feed_warns_of_the_gpu_after_the_last(tq, caplog):
    count = torch.cuda.device_count()
    async with tq.feed("p", ROWS, workers=Processes(1, devices=count)):
        assert f"sees {count} CUDA" in caplog.text


def current_gpu(columns):
    index = torch.cuda.current_device()
    return {"current": [index] * 4, "context": [torch._C._cuda_hasPrimaryContext(index)] * 4}


async def test_a_workers_gpu_is_current_and_has_no_context_until_it_is_used(tq):
    last = torch.cuda.device_count() - 1
    workers = Processes(1, devices=last)
    async with tq.feed("p", ROWS, batch_size=4, transform=current_gpu, workers=workers):
        batch, _ = await anext(read(tq, ["current", "context"], batch_size=24))
    assert (batch["current"].tolist(), batch["context"].tolist()) == ([last] * 24, [False] * 24)


def draw_on_the_gpu(columns):
    return {"x": torch.randint(2**60, (1,), device="cuda")}


async def test_a_function_that_uses_the_gpu_draws_other_numbers_in_each_worker(tq):
    torch.cuda.init()
    async with tq.feed("p", ROWS, batch_size=1, transform=draw_on_the_gpu, workers=Processes(2)):
        batch, _ = await anext(read(tq, ["x"], batch_size=24))
    assert len(set(batch["x"].tolist())) == 24


async def test_a_lambda_runs_in_workers_after_the_parent_has_used_the_gpu(tq):
    torch.cuda.init()
    async with tq.feed("p", ROWS, transform=lambda rows: {"x": rows["n"]}, workers=Processes(2)):
        batch, _ = await anext(read(tq, ["x"], batch_size=24))
    assert batch["x"].tolist() == list(range(24))


async def test_an_iterator_of_cuda_tensors_feeds_workers_on_the_cpu(tq):
    dense = torch.arange(48.0, device=GPU).view(24, 2)
    rows = ({"x": row} for row in dense)
    async with tq.feed("p", rows, batch_size=4, workers=Processes(1, devices="cpu")):
        batches = [batch async for batch, _ in read(tq, ["x"])]
    assert [row for batch in batches for row in plain(batch["x"])] == dense.tolist()


@pytest.mark.parametrize(
    "workers", [Collocated(), Processes(1, concurrency=1)], ids=["threads", "process"]
)
def test_a_shard_gives_batches_on_the_gpu(blocking, workers):
    options = tqasync.ExecutionOptions(workers=workers, transform=Square, batch_size=4)
    config = tqasync.DataConfig(execution_options=options)
    with tqasync.sync.DatasetManager(blocking, {"d": ROWS}, config, world_size=1) as manager:
        shard = manager.get_dataset_shard("d", 0, device="cuda")

        async def iterate():
            return [item async for item in shard]

        loader = tqasync.StreamingDataLoader(shard, num_workers=2)
        for items in ([*shard], asyncio.run(iterate()), [*loader]):
            squares = torch.cat([batch["x"] for batch, _ in items])
            assert (squares.device, squares.tolist()) == (GPU, [n * n for n in range(24)])

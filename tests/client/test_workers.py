"""A loader's workers: they fetch and transform, and their failures reach the main process."""

import multiprocessing
import operator
import os
import signal
import socket
import tempfile
import threading
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import tqasync
from tests.client.forked import is_running
from tests.client.streaming import READ, flat, numbered, xs
from tqasync import ConfigError, Disconnected, StreamingDataLoader, StreamingDataset


@pytest.fixture
def tq():
    with tqasync.sync.open(capacity="64MB") as queue:
        queue.put("p", numbered(6))
        queue.seal("p")
        yield queue


def loader(tq, transform=None, *, workers=2, context="fork", task="t", **options):
    dataset = StreamingDataset(tq.address, "p", batch_size=1, **READ | {"task": task})
    return StreamingDataLoader(
        dataset,
        transform=transform,
        num_workers=workers,
        multiprocessing_context=context,
        **options,
    )


def pids(batches):
    return {pid for pid, _ in batches}


def own_pid(batch):
    return os.getpid()


def test_the_transform_runs_in_every_worker_and_they_stop_with_the_loop(tq):
    workers = pids(loader(tq, own_pid))
    assert len(workers - {os.getpid()}) == 2
    assert not any(map(is_running, workers))


def test_workers_leave_no_file_behind(tq, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setitem(multiprocessing.current_process()._config, "tempdir", None)
    assert [batch["x"].item() for batch, _ in loader(tq)] == list(range(6))
    assert list(tmp_path.iterdir()) == []


def test_kept_batches_hold_no_descriptor_and_no_shared_memory(tq):
    def shared_files():
        return Path("/proc/self/maps").read_text().count("/dev/shm/")

    def widen(batch):
        return {"small": batch["x"], "large": batch["x"].repeat(1 << 16)}

    batches, process, files = iter(loader(tq, widen)), psutil.Process(), shared_files()
    kept = [next(batches)]
    descriptors = process.num_fds()
    kept += [next(batches) for _ in range(5)]
    assert (process.num_fds(), shared_files()) == (descriptors, files)
    batches.close()
    for row, (batch, _) in enumerate(kept):
        assert not any(tensor.is_shared() for tensor in batch.values())
        assert (batch["small"].tolist(), batch["large"].unique().tolist()) == ([row], [row])


class Subclass(torch.Tensor):
    pass


def every_kind_of_tensor(_):
    dense = torch.arange(24.0).view(4, 6)
    labelled = torch.ones(2)
    labelled.label = "kept"
    return {
        "dense": dense,
        "transposed": dense.T,
        "column": dense[:, 1],
        "bits": dense.view(torch.int32),
        "expanded": torch.arange(3).expand(4, 3),
        "scalar": dense.sum(),
        "empty": torch.zeros(4, 0),
        "empty view": torch.ones(4)[2:2],
        "bf16": dense.bfloat16(),
        "bool": dense > 5,
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "with grad": torch.ones(2, requires_grad=True),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "subclass": torch.ones(2).as_subclass(Subclass),
        "labelled": labelled,
        "sparse": dense.to_sparse(),
        "large": torch.arange(1 << 20),
    } | {number: torch.tensor([number]) for number in range(1500)}


@pytest.mark.filterwarnings("ignore:.*invariant checks:UserWarning")
def test_every_kind_of_tensor_arrives_as_the_transform_made_it(tq):
    batch, _ = next(iter(loader(tq, every_kind_of_tensor, workers=1)))
    for name, made in every_kind_of_tensor(None).items():
        got = batch[name]
        assert (type(got), got.dtype, got.layout) == (type(made), made.dtype, made.layout), name
        assert (got.requires_grad, vars(got)) == (made.requires_grad, vars(made)), name
        assert torch.equal(got.to_dense(), made.to_dense()), name
    batch["dense"][0, 1] = -1
    assert batch["transposed"][1, 0] == batch["column"][0] == -1


@pytest.mark.filterwarnings("ignore:.*invariant checks:UserWarning")
def test_a_sparse_tensor_from_a_worker_is_freed(tq):
    batches = loader(tq, lambda batch: batch["x"].to_sparse(), workers=1)
    first, *_ = [weakref.ref(batch) for batch, _ in batches]
    assert first() is None


def test_a_row_of_a_large_table_arrives_without_the_table(tq):
    table = torch.arange(60_000).view(-1, 2)
    rows = [row for row, _ in loader(tq, lambda batch: table[batch["x"].item()])]
    assert torch.equal(torch.stack(rows), table[:6])
    assert {row.untyped_storage().nbytes() for row in rows} == {16}


def test_a_tensor_that_the_transform_refills_keeps_each_batchs_values(tq):
    tensor, array = torch.zeros(1), np.zeros(1)

    def refill(batch):
        array[:] = batch["x"].item()
        return tensor.copy_(batch["x"]), array

    kept = [batch for batch, _ in loader(tq, refill, workers=1)]
    assert [(first.item(), second.item()) for first, second in kept] == [(n, n) for n in range(6)]


def test_a_default_timeout_of_sockets_does_not_apply_to_workers(tq, monkeypatch):
    pair = socket.socketpair

    def pair_with_a_timeout():
        ends = pair()
        for end in ends:
            end.settimeout(1e-6)
        return ends

    monkeypatch.setattr(socket, "socketpair", pair_with_a_timeout)
    assert flat(map(xs, loader(tq))) == list(range(6))


@pytest.fixture
def no_start_method():
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


def test_the_start_method_may_be_set_after_a_loader_is_built(tq, no_start_method):
    batches = loader(tq, lambda batch: batch, context=None)
    multiprocessing.set_start_method("spawn")
    with pytest.raises(ConfigError, match="a spawned loader worker needs"):
        iter(batches)


def test_forking_the_workers_of_a_loader_or_a_feed_sets_no_start_method(
    tq, no_start_method, monkeypatch
):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["fork", "spawn"])
    assert flat(map(xs, loader(tq, workers=1, context=None))) == list(range(6))
    with tq.feed("fed", [{"x": 1}], workers=tqasync.Processes(1, devices="cpu")) as feed:
        feed.wait()
    assert multiprocessing.get_start_method(allow_none=True) is None


def test_without_workers_the_transform_runs_on_the_callers_thread(tq):
    assert pids(loader(tq, lambda _: threading.get_ident(), workers=0)) == {threading.get_ident()}


def test_a_spawned_worker_reads_and_transforms(tq):
    batches = loader(tq, operator.itemgetter("x"), workers=1, context="spawn")
    assert [batch.item() for batch, _ in batches] == list(range(6))


@pytest.mark.parametrize("transform", [lambda batch: batch, partial(max, threading.Lock())])
def test_a_transform_that_cannot_be_sent_to_a_spawned_worker_is_refused(tq, transform):
    with pytest.raises(ConfigError, match="can be pickled"):
        iter(loader(tq, transform, context="spawn"))


def test_workers_read_over_http_too():
    with tqasync.sync.open(shared_memory=False) as tq:
        tq.put("p", numbered(3))
        tq.seal("p")
        assert flat(map(xs, loader(tq))) == [0, 1, 2]


def test_workers_are_set_up_as_those_of_a_dataloader(tq):
    started = []

    def describe(batch):
        info = torch.utils.data.get_worker_info()
        return info.id, info.num_workers, *started, torch.rand(()).item()

    def run(task):
        torch.manual_seed(0)
        return [info for info, _ in loader(tq, describe, task=task, worker_init_fn=started.append)]

    first = run("a")
    assert [info[:3] for info in first] == [(0, 2, 0), (1, 2, 1)] * 3
    assert len({info[3] for info in first}) == 6
    assert run("b") == first


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def failing_at_row_2(error):
    def transform(batch):
        if batch["x"].item() == 2:
            raise error
        return batch

    return transform


@pytest.mark.parametrize(
    ("workers", "error", "raised"),
    [
        (0, ValueError("bad row"), ValueError),
        (2, ValueError("bad row"), ValueError),
        (2, Unpicklable("bad", "row"), RuntimeError),
        (0, StopIteration("bad row"), RuntimeError),
        (2, StopIteration("bad row"), RuntimeError),
    ],
)
def test_a_transform_raises_at_its_own_step_and_that_step_comes_again(tq, workers, error, raised):
    batches = iter(loader(tq, failing_at_row_2(error), workers=workers))
    assert [xs(next(batches)), xs(next(batches))] == [[0], [1]]
    with pytest.raises(raised, match="bad row") as caught:
        next(batches)
    if workers:
        assert "in transform" in caught.value.__notes__[0]
    assert flat(map(xs, loader(tq, workers=0))) == [2, 3, 4, 5]


def test_workers_stop_as_soon_as_one_has_raised_and_the_loop_goes_on_raising(tq):
    before = set(multiprocessing.active_children())
    batches = iter(loader(tq, failing_at_row_2(ValueError("bad row"))))
    for _ in range(2):
        with pytest.raises(ValueError, match="bad row"):
            list(batches)
        assert set(multiprocessing.active_children()) <= before


def test_a_result_that_cannot_leave_its_worker_raises(tq):
    with pytest.raises(TypeError, match="cannot pickle"):
        list(loader(tq, lambda _: threading.Lock()))


def test_a_worker_that_fails_to_start_raises_and_leaves_no_process(tq):
    before = set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError):
        iter(loader(tq, worker_init_fn=lambda index: 1 / index))
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("persistent", [False, True])
def test_a_killed_worker_is_reported_and_the_next_loop_resumes(tq, tmp_path, persistent):
    def die_once(batch):
        if batch["x"].item() == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch["x"].item()

    with loader(tq, die_once, persistent_workers=persistent) as batches:
        seen = []
        with pytest.raises(Disconnected, match=r"loader worker 1 .* exit code -9"):
            seen.extend(row for row, _ in batches)
        seen.extend(row for row, _ in batches)
    assert seen == list(range(6))


@pytest.mark.parametrize("persistent", [False, True])
def test_persistent_workers_serve_every_epoch_until_the_loader_closes(tq, persistent):
    with loader(tq, own_pid, persistent_workers=persistent) as batches:
        workers = pids(batches)
        batches.set_epoch(1)
        workers |= pids(batches)
        assert len(workers) == (2 if persistent else 4)
        assert all(is_running(pid) == persistent for pid in workers)
    assert not any(map(is_running, workers))


def test_persistent_workers_do_not_mix_up_the_batches_of_a_loop_that_was_left(tq):
    batches = loader(tq, persistent_workers=True)
    assert [xs(next(iter(batches))) for _ in range(3)] == [[0]] * 3
    assert flat(map(xs, batches)) == list(range(6))
    batches.close()


@pytest.mark.parametrize("persistent", [False, True])
def test_dropping_a_loader_stops_its_workers(tq, persistent):
    pid, _ = next(iter(loader(tq, own_pid, persistent_workers=persistent)))
    assert not is_running(pid)


def test_persistent_workers_outlast_a_loader_that_only_its_loop_refers_to(tq):
    assert flat(map(xs, loader(tq, persistent_workers=True))) == list(range(6))

"""A loader's workers: they fetch and transform, and their failures reach the main process."""

import multiprocessing
import operator
import os
import signal
import tempfile
import threading
from functools import partial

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

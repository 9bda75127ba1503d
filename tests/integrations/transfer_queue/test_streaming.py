import pickle
import threading
from itertools import islice

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from tqasync.integrations import transfer_queue as tq
from tqasync.integrations.transfer_queue.dataset import chunk_batch_fn, default_fetch_batch_fn


@pytest.fixture
def dataset(start):
    """Makes datasets, on a system that it starts for the first, and closes their clients."""
    made, configs = [], []

    def make(dp_rank=0, sizes=(2, 2), *, polling=True, ends=True, **hooks):
        if not configs:
            configs.append(start(tq.RankAwareSampler(), polling=polling))
        made.append(tq.StreamingDataset(*configs, *sizes, ["x"], "p", "t", dp_rank, ends, **hooks))
        return made[-1]

    yield make
    for rows in made:
        rows.step("over")
        if rows._tq_client:
            rows._tq_client.close()


def put(values, partition="p"):
    tq.get_client().put(TensorDict({"x": torch.tensor(values)}, [len(values)]), None, partition)


def read(batches):
    return [batch["x"].tolist() for batch, _ in batches]


@pytest.mark.parametrize("workers", [0, 2, 8])
def test_hooks_run_once_for_each_batch_and_batches_come_in_order(dataset, workers):
    fetched, processed = [], []

    def fetch(**arguments):
        fetched.append(arguments["batch_index"])
        return default_fetch_batch_fn(**arguments)

    def process(batch, meta, micro_batch_size):
        processed.append(meta.global_indexes[0])
        return chunk_batch_fn(batch, meta, micro_batch_size)

    rows = dataset(sizes=(3, 2), fetch_batch_fn=fetch, process_batch_fn=process)
    put(range(9))
    batches = read(tq.StreamingDataLoader(rows, num_workers=workers))
    assert batches == [[0, 1], [2], [3, 4], [5], [6, 7], [8]]
    assert (fetched, sorted(processed)) == ([0, 1, 2], [0, 3, 6])


@pytest.mark.parametrize("polling", [True, False])
def test_a_late_replica_gets_all_that_its_sibling_consumed(dataset, polling):
    first, second = dataset(polling=polling), dataset()
    put(range(4))
    assert read(first) == read(second) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_resumes_after_break_replays_after_reset_and_moves_with_step(dataset, workers):
    loader = tq.StreamingDataLoader(dataset(), num_workers=workers)
    put(range(8))
    put([20, 21], "q")
    assert read(islice(loader, 1)) == [[0, 1]]
    assert read(loader) == [[2, 3], [4, 5], [6, 7]]
    loader.reset()
    assert read(loader) == read(loader.get_buffer()) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    loader.step("q")
    assert read(loader) == read(loader.get_buffer()) == [[20, 21]]


def test_an_old_loop_that_is_collected_late_does_not_end_the_new_one(dataset):
    def fetch(**arguments):
        if arguments["batch_index"] == 1 and rows._ahead._wanted == 2:  # the new loop is waiting
            if old:
                old.pop().close()  # as the collector would, on whichever thread it runs
            else:
                put([2, 3])
        return default_fetch_batch_fn(**arguments)

    rows = dataset(ends=False, fetch_batch_fn=fetch)
    loader = tq.StreamingDataLoader(rows, 1)
    put([0, 1])
    old = [iter(loader)]
    next(old[0])
    assert read(islice(loader, 1)) == [[2, 3]]


def test_workers_read_only_so_far_ahead_and_step_warns_of_what_it_drops(dataset, caplog):
    def process(batch, meta, micro_batch_size):
        if meta.global_indexes == [4, 5]:
            ahead.set()
        return [(batch, meta)]

    ahead, started = threading.Event(), []
    loader = tq.StreamingDataLoader(
        dataset(process_batch_fn=process), 1, prefetch_factor=2, worker_init_fn=started.append
    )
    put(range(20))
    batches = iter(loader)
    next(batches)
    ahead.wait()
    loader.step("q")
    assert tq.get_client().get_consumption_status("t", "p")[1].sum() == 6
    assert "with 2 batches that were read ahead" in caplog.text
    assert started == [0]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_waits_for_rows_and_logs_a_warning(dataset, workers, monkeypatch, caplog):
    def fetch(**arguments):
        if "has waited" in caplog.text and not arguments["batch_index"]:
            put([1, 2])
        return default_fetch_batch_fn(**arguments)

    rows = dataset(ends=False, fetch_batch_fn=fetch)
    monkeypatch.setenv("TQASYNC_WARN_AFTER", "0.01")
    assert read(islice(tq.StreamingDataLoader(rows, workers), 1)) == [[1, 2]]
    assert "for 2 rows of partition 'p' with ['x']" in caplog.text


@pytest.mark.parametrize("hook", ["fetch_batch_fn", "process_batch_fn"])
def test_an_error_in_a_hook_is_raised_after_the_earlier_batches(dataset, hook):
    def fetch(**arguments):
        return 1 / 0 if arguments["batch_index"] == 1 else default_fetch_batch_fn(**arguments)

    def process(batch, meta, micro_batch_size):
        return 1 / 0 if meta.global_indexes == [2, 3] else [(batch, meta)]

    rows = dataset(**{hook: fetch if hook == "fetch_batch_fn" else process})
    put(range(6))
    batches = iter(tq.StreamingDataLoader(rows, 2, collate_fn=lambda item: item[0]["x"].tolist()))
    assert next(batches) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@pytest.mark.parametrize("threads_before", [0, 1])
def test_a_plain_loader_with_processes_gives_each_row_once(dataset, threads_before):
    rows = dataset()
    put(range(6))
    assert read(islice(tq.StreamingDataLoader(rows, threads_before), 1)) == [[0, 1]]
    assert pickle.loads(pickle.dumps(rows)).batch_index == 1
    loader = torch.utils.data.DataLoader(rows, None, num_workers=2, collate_fn=lambda item: item[1])
    assert [meta.global_indexes for meta in loader] == [[2, 3], [4, 5]]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_micro_batches_keep_their_layouts_and_match_their_metas():
    parts = [torch.arange(length) for length in range(1, 8)]
    columns = {
        "jagged": torch.nested.as_nested_tensor(parts, layout=torch.jagged),
        "strided": torch.nested.as_nested_tensor(parts),
        "text": NonTensorStack(*"abcdefg"),
        "inner": {"jagged": torch.nested.as_nested_tensor(parts, layout=torch.jagged)},
    }
    chunks = chunk_batch_fn(TensorDict(columns, [7]), tq.BatchMeta(range(7), "p" * 7), 3)
    assert [meta.global_indexes for _, meta in chunks] == [[0, 1, 2], [3, 4, 5], [6]]
    middle = chunks[1][0]
    assert list(middle["text"]) == [*"def"]
    for field, layout in ("jagged", torch.jagged), ("strided", torch.strided):
        assert (middle[field].layout, [*map(len, middle[field].unbind())]) == (layout, [4, 5, 6])
    doubled = middle["jagged"] + middle["inner", "jagged"]
    assert [row.tolist() for row in doubled.unbind()] == [(2 * row).tolist() for row in parts[3:6]]

"""The options of a managed dataset that bound its workers, or let go of its order."""

import asyncio

import pytest
import torch

import tqasync
from tests.feeds import pieces
from tests.feeds.pieces import drain, numbers, real
from tqasync import Collocated, ConfigError, DataConfig, DatasetManager, ExecutionOptions, Processes


def manage(tq, rows, ranks=1, **options):
    return DatasetManager(tq, {"d": rows}, DataConfig("all", ExecutionOptions(**options)), ranks)


async def test_a_slow_batch_of_an_unordered_dataset_delays_no_other(tq):
    release = asyncio.Event()

    async def stall(columns):
        if columns["n"][0] == 0:
            await release.wait()
        return columns

    options = {"workers": Collocated(2), "transform": stall, "batch_size": 2, "ordered": False}
    async with manage(tq, numbers(12), **options) as manager:
        shard = await manager.get_dataset_shard("d", 0)
        async with aiter(shard) as stream:
            first, state = real(*await anext(stream)), shard.state_dict()
            release.set()
            assert first in ([n, n + 1] for n in range(2, 12, 2))  # whichever was put first
            assert sorted(first + await drain(stream)) == list(range(12))
        boundary = shard.state_dict()
        shard.load_state_dict(state)
        with pytest.raises(ConfigError, match="order"):
            await drain(shard)
        shard.load_state_dict(boundary)
        assert sorted(await drain(shard)) == list(range(12))


async def test_managers_must_agree_on_the_order(tq):
    async with manage(tq, numbers(2), 2), tqasync.connect(tq.address) as other:
        with pytest.raises(ConfigError, match="ordered=True"):
            await manage(other, numbers(2), 2, ordered=False).__aenter__()


@pytest.mark.parametrize(("limit", "workers"), [(2.5, 2), (0, 1)])
async def test_max_cpus_bounds_the_workers(tq, limit, workers):
    options = {"workers": Processes(4), "transform": pieces.with_pid, "batch_size": 1}
    async with manage(tq, numbers(30), max_cpus=limit, **options) as manager:
        assert len({*await drain(await manager.get_dataset_shard("d", 0), "pid")}) == workers


class Device:
    def __init__(self, worker_id, device):
        self.index = -1 if device.index is None else device.index

    def __call__(self, columns):
        return {"n": [self.index]}


@pytest.mark.parametrize(("limit", "used"), [(2, {1, 2}), (0, {-1})])
async def test_max_gpus_bounds_the_devices_that_training_leaves(tq, monkeypatch, limit, used):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr("tqasync._feeds.worker.select_gpu", lambda device: None)
    options = ExecutionOptions(Processes(3, start_method="fork"), Device, 1, max_gpus=limit)
    config = DataConfig("all", options)
    config.set_train_total_resources(0, 1)
    async with DatasetManager(tq, {"d": numbers(30)}, config) as manager:
        assert {*await drain(await manager.get_dataset_shard("d", 0))} == used


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_cpus": -1}, "max_cpus must be a number"),
        ({"max_gpus": "1"}, "max_gpus must be a number"),
        ({"ordered": "no"}, "ordered must be"),
        ({"keeps_row_count": "yes"}, "keeps_row_count must be"),
        ({"workers": Processes(2, devices=[0, 1]), "max_gpus": 1}, "more GPUs than max_gpus=1"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(ConfigError, match=message):
        ExecutionOptions(**options)

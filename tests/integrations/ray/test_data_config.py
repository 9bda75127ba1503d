"""What Ray Train does with a `DataConfig`. `test_trainer.py` runs a real trainer."""

import copy
import pickle

import pytest

import tqasync
from tests.feeds.pieces import drain, numbers


async def test_each_worker_gets_shards_of_a_running_queue(tq, ray):
    from tqasync.integrations.ray import DataConfig

    options = tqasync.ExecutionOptions(batch_size=2)
    config = copy.deepcopy(DataConfig(["train"], {"train": options}, address=tq.address))
    try:
        train, valid = [
            pickle.loads(pickle.dumps(config.configure({name: numbers(6)}, 2, None, None)))
            for name in ("train", "valid")
        ]
        assert [await drain(worker["train"]) for worker in train] == [[0, 1, 4], [2, 3, 5]]
        assert await drain(valid[1]["valid"]) == list(range(6))
    finally:
        config._queue.close()  # as the end of Ray Train's actor would


async def test_settings_for_opening_are_dropped_if_the_environment_has_an_address(
    tq, ray, monkeypatch, caplog
):
    from tqasync.integrations.ray import DataConfig

    monkeypatch.setenv("TQASYNC_ADDRESS", tq.address)
    config = DataConfig(capacity="1MB")
    try:
        [worker] = config.configure({"train": numbers(3)}, 1, None, None)
        assert await drain(worker["train"]) == [0, 1, 2]
    finally:
        config._queue.close()
    assert "capacity" not in caplog.text


def test_a_misspelt_dataset_is_refused(ray):
    class DatasetActor:
        """Like Ray Train's actor, which shows its config one dataset at a time."""

        def __init__(self):
            self._datasets = {"train": [], "valid": []}

        def configure(self):
            from tqasync.integrations.ray import DataConfig

            DataConfig(["trian"]).configure({"train": []}, 1, None, None)

    actor = ray.remote(num_cpus=0)(DatasetActor).remote()
    with pytest.raises(Exception, match="datasets_to_split names 'trian'"):
        ray.get(actor.configure.remote())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray Data's, of its own defaults
def test_rays_own_options_limit_the_default_workers_and_a_ray_dataset(ray):
    from ray.data import ExecutionOptions, ExecutionResources

    class OnProcesses(tqasync.DataConfig):
        @staticmethod
        def default_ingest_options():
            return tqasync.ExecutionOptions(tqasync.Processes(3), batch_size=5)

    dataset = ray.data.from_items(numbers(2))
    config = OnProcesses("all", ExecutionOptions(resource_limits=ExecutionResources(cpu=2)))
    configs = config.configure({"list": numbers(2), "ray": dataset}, 1, None)
    assert configs["list"].options == tqasync.ExecutionOptions(
        tqasync.Processes(3), batch_size=5, max_cpus=2
    )
    assert configs["ray"].source.context.execution_options.resource_limits.cpu == 2
    assert dataset.context.execution_options.resource_limits.cpu > 2

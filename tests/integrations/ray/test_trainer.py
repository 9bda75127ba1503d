"""A loop that was written for Ray Data, in a real `TorchTrainer`."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(400)


def test_a_ray_data_loop_runs_unchanged_and_its_gpus_are_left_alone(ray_cluster, tmp_path):
    # On a busy machine, Ray Train would otherwise give up on its workers and start them again.
    timeouts = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300"}
    ray_cluster.run(Path(__file__).with_name("trainer.py"), tmp_path, cwd=tmp_path, **timeouts)
    from_ray, *workers = [
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("ray", 0, 1)
    ]
    for got in workers:
        assert (got["valid"], got["device"]) == (from_ray, "meta")
        assert [[len(batch) for batch in epoch] for epoch in got["epochs"]] == [[4, 4, 3]] * 2
    for epoch in range(2):
        rows = [n for got in workers for batch in got["epochs"][epoch] for n in batch]
        assert sorted(rows) == list(range(22))
    assert {int(gpu) for got in workers for gpu in got["own_gpus"]} == {0, 1}
    assert [got["feed_gpus"] for got in workers] == [[{"gpu": 2}]] * 2

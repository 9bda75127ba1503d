"""Runs a loop that was written for Ray Data in a `TorchTrainer`, on tqasync's shards.

Each worker saves what it got in the folder that is given, and the driver saves what Ray Data's own
iterators give. The cluster must have four logical GPUs.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import ray
import ray.data
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.data.collate_fn import ArrowBatchCollateFn

import tqasync
from tqasync.integrations.ray import DataConfig


class Total(ArrowBatchCollateFn):
    def __call__(self, batch):
        return torch.tensor(batch["n"].to_pylist()).sum()


def describe(batch):
    return {
        name: [type(value).__name__, str(getattr(value, "dtype", "")), list(np.shape(value))]
        for name, value in batch.items()
    }


def train(shard):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    batches = shard.iter_torch_batches(
        batch_size=4, dtypes=torch.float32, local_shuffle_buffer_size=8, local_shuffle_seed=1
    )
    epochs = [[], []]
    for epoch in epochs:
        for batch in batches:
            model(batch["x"]).sum().backward()
            epoch.append(batch["n"].tolist())
    return epochs


def validate(shard):
    return {
        "torch": [describe(batch) for batch in shard.iter_torch_batches()],
        "numpy": [describe(batch) for batch in shard.iter_batches(batch_size=5, drop_last=True)],
        "rows": [describe(row) for row in shard.iter_rows()],
        "total": int(sum(shard.iter_torch_batches(batch_size=5, collate_fn=Total()))),
    }


def work(config):
    shard = ray.train.get_dataset_shard
    got = {"own_gpus": ray.get_gpu_ids(), "feed_gpus": list(shard("gpus").iter_rows())}
    with mock.patch("ray.train.torch.get_device", return_value=torch.device("meta")):
        got["device"] = next(iter(shard("valid").iter_torch_batches()))["n"].device.type
    # This worker's GPU is only a number.
    with mock.patch("ray.train.torch.get_device", return_value=torch.device("cpu")):
        got |= {"epochs": train(shard("train")), "valid": validate(shard("valid"))}
    Path(config["folder"], f"{dist.get_rank()}.json").write_text(json.dumps(got))


class Gpu:
    def __init__(self, worker_id, device):
        self.index = device.index

    def __call__(self, columns):
        return {"gpu": [self.index]}


def points(count):
    rows = [{"n": n, "x": np.full(2, n / 2)} for n in range(count)]
    return ray.data.from_items(rows, override_num_blocks=1)


def main(folder):
    datasets = {"train": points(22), "valid": points(11), "gpus": [{"n": 0}]}
    rays_own = ray.data.ExecutionOptions(resource_limits=ray.data.ExecutionResources(cpu=2))
    options = {"train": rays_own, "gpus": tqasync.ExecutionOptions(tqasync.Remote(1), Gpu)}
    ray.train.torch.TorchTrainer(
        work,
        train_loop_config={"folder": str(folder)},
        datasets=datasets,
        dataset_config=DataConfig(["train"], options),
        torch_config=ray.train.torch.TorchConfig(backend="gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=2, use_gpu=True, resources_per_worker={"GPU": 0.6}
        ),
        run_config=ray.train.RunConfig(storage_path=str(folder / "results")),
    ).fit()
    (folder / "ray.json").write_text(json.dumps(validate(datasets["valid"].iterator())))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Two producers, and two pairs of replicas that read through loaders, for either package."""

import sys

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict
from transfer_queue import RankAwareSampler, StreamingDataLoader, StreamingDataset


@ray.remote(num_cpus=0.1)
def produce(first):
    tq.init()
    for row in range(first, first + 20):
        tq.get_client().put(TensorDict({"row": torch.tensor([row])}, [1]), partition_id="train")


@ray.remote(num_cpus=0.1)
def train(dp_rank, workers):
    tq.init()
    controller = ray.get_actor("TransferQueueController", namespace="transfer_queue")
    dataset = StreamingDataset(
        config=ray.get(controller.get_config.remote()),
        batch_size=2,
        micro_batch_size=2,
        data_fields=["row"],
        partition_id="train",
        task_name="update",
        dp_rank=dp_rank,
    )
    rows = []
    for batch, _ in StreamingDataLoader(dataset, num_workers=workers, prefetch_factor=2):
        rows += batch["row"].tolist()
        if len(rows) == 10:
            break
    return rows


ray.init(log_to_driver=False)
config = {
    "controller": {"sampler": RankAwareSampler, "polling_mode": True},
    "backend": {"SimpleStorage": {"num_data_storage_units": 2}},
}
tq.init(OmegaConf.create(config, flags={"allow_objects": True}))
producers = [produce.remote(first) for first in (0, 100)]
read = ray.get([train.remote(dp_rank, int(sys.argv[1])) for dp_rank in (0, 0, 1, 1)])
ray.get(producers)
tq.close()

print("different rows:", [len(set(rows)) for rows in read])
print("the pairs agree:", read[0] == read[1] and read[2] == read[3])
print("the groups are disjoint:", set(read[0]).isdisjoint(read[2]))

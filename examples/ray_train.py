"""Fit a line under Ray Train, on shards that tqasync feeds.

    python examples/ray_train.py

It joins the cluster in RAY_ADDRESS, or else starts one on this machine. Both workers train on their
share of "train", and worker 0 alone validates on all of "valid".
"""

import tempfile

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

import tqasync
from tqasync.integrations.ray import DataConfig

EPOCHS, BATCH_SIZE = 3, 8


def points(count: int) -> list[dict[str, float]]:
    return [{"x": 4 * n / count - 2} for n in range(count)]


def label(columns: dict[str, list[float]]) -> dict[str, torch.Tensor]:
    x = torch.tensor(columns["x"]).unsqueeze(1)
    return {"x": x, "y": 3 * x + 1}


def train() -> None:
    line = torch.nn.Linear(1, 1)
    model = ray.train.torch.prepare_model(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rows = torch.tensor(0)
    with tqasync.StreamingDataLoader(ray.train.get_dataset_shard("train")) as loader:
        for _ in range(EPOCHS):
            for batch, meta in loader:
                real = ~torch.tensor(meta.padding)
                errors = (model(batch["x"]) - batch["y"])[real]
                optimizer.zero_grad()
                (errors.square().sum() / BATCH_SIZE).backward()
                optimizer.step()
                rows += real.sum()
    dist.all_reduce(rows)

    metrics = {"weight": line.weight.item(), "bias": line.bias.item(), "rows": int(rows)}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        checkpoint = None
        if dist.get_rank() == 0:
            valid = ray.train.get_dataset_shard("valid")
            errors = torch.cat([line(batch["x"]) - batch["y"] for batch, _ in valid])
            metrics |= {"error": errors.abs().max().item(), "validated": len(errors)}
            torch.save(line.state_dict(), f"{folder}/line.pt")
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint)


def main() -> None:
    options = tqasync.ExecutionOptions(transform=label, batch_size=BATCH_SIZE, shuffle=True)
    with tempfile.TemporaryDirectory() as results:
        trainer = ray.train.torch.TorchTrainer(
            train,
            datasets={"train": points(401), "valid": points(50)},
            dataset_config=DataConfig(datasets_to_split=["train"], execution_options=options),
            scaling_config=ray.train.ScalingConfig(
                num_workers=2, resources_per_worker={"CPU": 0.5}
            ),
            run_config=ray.train.RunConfig(storage_path=results),
        )
        metrics = trainer.fit().metrics
    print("fitted y = {weight:.2f} x + {bias:.2f} on {rows} rows".format(**metrics))
    print("off by at most {error:.2f} on {validated} other rows".format(**metrics))


if __name__ == "__main__":
    main()

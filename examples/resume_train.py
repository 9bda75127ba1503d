"""Save a model and its queue together, and resume after a crash on another number of ranks.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 \
        examples/resume_train.py run --kill-at 7
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/resume_train.py run

The rows stand for rollouts: they are made once, and freed when they have been trained on. So the
model's checkpoint is of no use without the queue's, which goes into the same folder.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import tqasync

ROWS, STEP_ROWS = 90, 8


def produce(tq: tqasync.sync.Queue) -> None:
    x = torch.linspace(-1, 1, ROWS, dtype=torch.float64).unsqueeze(1)
    tq.declare("points", tasks=["fit"])
    tq.put("points", {"x": x, "y": 3 * x + 1}, keys=[str(row) for row in range(ROWS)])
    tq.seal("points")


def save(tq: tqasync.sync.Queue, state: dict, folder: Path) -> None:
    """Save the model and the queue, and rename the folder once it is complete.

    Every rank calls this between two steps.
    """
    partial = folder.with_name("partial")
    dcp.save(state, checkpoint_id=partial / "model")  # which waits for every rank
    if dist.get_rank() == 0:
        tq.checkpoint(partial / "queue")
        partial.rename(folder)
    dist.barrier()  # the next step would free rows that the checkpoint must hold


def train(tq: tqasync.sync.Queue, saved: Path | None, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    line, rank = torch.nn.Linear(1, 1, dtype=torch.float64), tqasync.Rank.from_env()
    model = torch.nn.parallel.DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    dataset = tqasync.StreamingDataset(
        tq.address,
        "points",
        task="fit",
        fields=["x", "y"],
        batch_size=STEP_ROWS // rank.dp_size,
        micro_batch_size=1,
        rank=rank,
        sampler="shuffle",
    )
    with tqasync.StreamingDataLoader(dataset) as loader:
        state, keys = {"model": line, "loader": loader}, []
        if saved:
            dcp.load(state, checkpoint_id=saved / "model")
        for batch, meta in loader:
            if meta.step == options.kill_at:
                crash()
            errors = (model(batch["x"]) - batch["y"])[~torch.tensor(meta.padding)]
            (errors.square().sum() * rank.dp_size / STEP_ROWS).backward()
            keys += [
                key for key, padding in zip(meta.keys, meta.padding, strict=True) if not padding
            ]
            if not meta.last_in_step:
                continue
            optimizer.step()
            optimizer.zero_grad()
            report(meta.step, keys)
            if (meta.step + 1) % options.save_every == 0:
                save(tq, state, options.folder / str(meta.step + 1))
    if dist.get_rank() == 0:
        print(f"fitted y = {line.weight.item():.10f} x + {line.bias.item():.10f}")


def crash() -> None:
    """Kill this rank once all have reached this step, since the queue dies with rank 0."""
    try:
        dist.barrier()
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def report(step: int, keys: list[str]) -> None:
    shares: list[list[str]] = [[]] * dist.get_world_size()
    dist.all_gather_object(shares, keys)
    keys.clear()
    if dist.get_rank() == 0:
        print(f"step {step}: rows", *(key for share in shares for key in share), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where checkpoints go")
    parser.add_argument("--save-every", type=int, default=5, help="steps")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="crash before this step")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    saved = max(options.folder.glob("[0-9]*"), key=lambda path: int(path.name), default=None)
    with tqasync.sync.rendezvous(restore=saved and saved / "queue") as tq:
        if dist.get_rank() == 0 and not saved:
            produce(tq)
        train(tq, saved, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

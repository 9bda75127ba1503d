"""Fit a line with Accelerate, and resume exactly after a crash, on any number of processes.

    python examples/accelerate_train.py run --kill-at 12
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/accelerate_train.py run

`save_state` keeps the loader's state beside the model's. Each start puts the same rows into a new
queue, and loading the state passes over those that the model has seen.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from accelerate import Accelerator

import tqasync

ROWS, STEP_ROWS, EPOCHS = 60, 8, 3


def train(accelerator: Accelerator, address: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    line = torch.nn.Linear(1, 1, dtype=torch.float64)
    optimizer = torch.optim.SGD(line.parameters(), lr=0.05, momentum=0.5)
    model, optimizer = accelerator.prepare(line, optimizer)
    dataset = tqasync.StreamingDataset(
        address,
        "points",
        task="fit",
        fields=["x", "y"],
        batch_size=STEP_ROWS // accelerator.num_processes,
        rank=tqasync.Rank(accelerator.process_index, accelerator.num_processes),
        sampler="shuffle",
    )
    # The loader shards itself, and nothing reads ahead of this loop: no `prepare`, no `ack_lag`.
    with tqasync.StreamingDataLoader(dataset, device=accelerator.device) as loader:
        accelerator.register_for_checkpointing(loader)
        step = max((int(path.name) for path in options.folder.glob("[0-9]*")), default=0)
        if step:
            accelerator.load_state(options.folder / str(step))
        for epoch in range(loader.state_dict()["epoch"], EPOCHS):
            loader.set_epoch(epoch)
            for batch, meta in loader:
                if step == options.kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                errors = (model(batch["x"]) - batch["y"])[~torch.tensor(meta.padding)]
                accelerator.backward(errors.square().sum() * accelerator.num_processes / STEP_ROWS)
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if step % options.save_every == 0:
                    save(accelerator, options.folder / str(step))
    slope, offset = line.weight.item(), line.bias.item()
    accelerator.print(f"fitted y = {slope:.10f} x + {offset:.10f} in {step} steps")


def save(accelerator: Accelerator, folder: Path) -> None:
    """Save the state under another name, and rename the folder once it is complete."""
    accelerator.save_state(partial := folder.with_name("partial"))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        partial.rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where checkpoints go")
    parser.add_argument("--save-every", type=int, default=5, help="steps")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="crash before this step")
    options = parser.parse_args()

    accelerator = Accelerator(cpu=True)
    with tqasync.sync.rendezvous() as tq:
        if accelerator.is_main_process:
            x = torch.linspace(-1, 1, ROWS, dtype=torch.float64).unsqueeze(1)
            tq.put("points", {"x": x, "y": 3 * x + 1})
            tq.seal("points")
        train(accelerator, tq.address, options)
    accelerator.end_training()


if __name__ == "__main__":
    main()

"""Fit a line with Lightning, and resume exactly after a crash, on any number of devices.

    python examples/lightning_train.py run --kill-at 12
    python examples/lightning_train.py run --devices 2

The loader's state goes into Lightning's own checkpoint. Each start puts the same rows into a new
queue, and loading the state passes over those that the model has seen.
"""

import argparse
import os
import signal
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import tqasync

ROWS, STEP_ROWS, EPOCHS = 60, 8, 3


class Points(lightning.LightningDataModule):
    def setup(self, stage: str) -> None:
        trainer = self.trainer
        self.tq = tq = tqasync.sync.rendezvous()
        if trainer.is_global_zero:
            x = torch.linspace(-1, 1, ROWS, dtype=torch.float64).unsqueeze(1)
            tq.put("points", {"x": x, "y": 3 * x + 1})
            tq.seal("points")
        dataset = tqasync.StreamingDataset(
            tq.address,
            "points",
            task="fit",
            fields=["x", "y"],
            batch_size=STEP_ROWS // trainer.world_size,
            rank=tqasync.Rank(trainer.global_rank, trainer.world_size),
            sampler="shuffle",
            ack_lag=1,  # Lightning reads one batch ahead
        )
        self.loader = tqasync.StreamingDataLoader(dataset)

    def train_dataloader(self) -> tqasync.StreamingDataLoader:
        return self.loader

    # Lightning keeps the loader's state unasked, but loads it only in the middle of an epoch.

    def state_dict(self) -> dict:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict) -> None:
        self.loader.load_state_dict(state_dict)

    def teardown(self, stage: str) -> None:
        self.loader.close()  # which acks the last step
        self.tq.close()  # on rank 0, once every rank is done with it


class Line(lightning.LightningModule):
    def __init__(self, kill_at: int | None) -> None:
        super().__init__()
        self.line = torch.nn.Linear(1, 1, dtype=torch.float64)
        self.kill_at = kill_at

    def training_step(self, item: tuple, index: int) -> torch.Tensor:
        if self.global_step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        batch, meta = item
        errors = (self.line(batch["x"]) - batch["y"])[~torch.tensor(meta.padding)]
        return errors.square().sum() * self.trainer.world_size / STEP_ROWS

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where checkpoints go")
    parser.add_argument("--devices", type=int, choices=(1, 2, 4), default=1)
    parser.add_argument("--save-every", type=int, help="steps; by default, at each epoch's end")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="crash before this step")
    options = parser.parse_args()

    torch.manual_seed(0)
    model, latest = Line(options.kill_at), options.folder / "latest.ckpt"
    saver = ModelCheckpoint(
        options.folder,
        "latest",
        every_n_train_steps=options.save_every,
        enable_version_counter=False,
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=options.devices,
        precision="64-true",
        max_epochs=EPOCHS,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, Points(), ckpt_path=latest if latest.exists() else None, weights_only=True)
    if trainer.is_global_zero:
        slope, offset = model.line.weight.item(), model.line.bias.item()
        print(f"fitted y = {slope:.10f} x + {offset:.10f} in {trainer.global_step} steps")


if __name__ == "__main__":
    main()

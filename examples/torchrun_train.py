"""Fit a line with DistributedDataParallel, on rows that are produced while it trains.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/torchrun_train.py

`rendezvous` opens the queue on rank 0, and connects the other ranks. For rows that survive a
restart of the ranks, run `tqasync serve` outside torchrun, and give every rank TQASYNC_ADDRESS.
"""

import threading

import torch
import torch.distributed as dist

import tqasync

PUTS, ROWS_PER_PUT, BATCH_SIZE = 77, 13, 8


def produce(tq: tqasync.sync.Queue) -> None:
    try:
        for _ in range(PUTS):
            x = torch.randn(ROWS_PER_PUT, 1)
            tq.put("points", {"x": x, "y": 3 * x + 1})
    except Exception as error:
        tq.seal("points", error=error)  # every rank raises ProducerFailed, and none waits on
        raise
    tq.seal("points")


def train(address: str) -> None:
    line = torch.nn.Linear(1, 1)
    model = torch.nn.parallel.DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    dataset = tqasync.StreamingDataset(
        address,
        "points",
        task="fit",
        fields=["x", "y"],
        batch_size=BATCH_SIZE,
        micro_batch_size=4,
        rank=tqasync.Rank.from_env(),
    )
    rows = torch.tensor(0)
    with tqasync.StreamingDataLoader(dataset, num_workers=1) as loader:
        for batch, meta in loader:
            real = ~torch.tensor(meta.padding)
            errors = (model(batch["x"]) - batch["y"])[real]
            (errors.square().sum() / BATCH_SIZE).backward()
            rows += real.sum()
            if meta.last_in_step:
                optimizer.step()
                optimizer.zero_grad()

    dist.all_reduce(rows)
    if dist.get_rank() == 0:
        print(f"fitted y = {line.weight.item():.2f} x + {line.bias.item():.2f} on {rows} rows")


def main() -> None:
    dist.init_process_group("gloo")
    with tqasync.sync.rendezvous() as tq:
        if dist.get_rank() == 0:
            tq.declare("points", tasks=["fit"])
            threading.Thread(target=produce, args=(tq,), daemon=True).start()
        train(tq.address)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

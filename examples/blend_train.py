"""Train a tiny language model of bytes on a blend of two files, with two ranks under torchrun.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/blend_train.py \\
        70 prose.jsonl 30 code.jsonl.gz

The files need the same columns, with text in one of them. Without any, it writes two from what
every Python has: the language reference, and the source of some standard modules.

Every rank builds the same manager. The training set is split across the ranks; the validation set
is not, and only rank 0 asks for it.
"""

import argparse
import gzip
import inspect
import json
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

import tqasync

EPOCHS, BATCH_SIZE, LONGEST = 2, 32, 128
END = 256  # follows each text, and pads


def write_samples(folder: Path) -> list[str]:
    def lines(texts: list[str]) -> bytes:
        parts = [part for text in texts for part in text.split("\n\n") if part.strip()]
        return "".join(json.dumps({"text": part}) + "\n" for part in parts).encode()

    prose, code = folder / "prose.jsonl", folder / "code.jsonl.gz"
    prose.write_bytes(lines(list(topics.values())))
    code.write_bytes(gzip.compress(lines([*map(inspect.getsource, (argparse, gzip))])))
    return ["70", str(prose), "30", str(code)]


def tokenize(key: str, rows: dict) -> dict:
    return {"ids": [[*text.encode()[:LONGEST], END] for text in rows[key]]}


def loss_of(model: nn.Module, batch, meta: tqasync.BatchMeta) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum over the batch's tokens, and their number."""
    inputs, targets = batch["ids"][:, :-1], batch["ids"][:, 1:]
    real = (inputs != END) & ~torch.tensor(meta.padding)[:, None]
    loss = nn.functional.cross_entropy(model(inputs[real]), targets[real], reduction="sum")
    return loss, real.sum()


@torch.no_grad()
def validate(model: nn.Module, shard) -> float:
    with tqasync.StreamingDataLoader(shard) as loader:
        losses, counts = zip(*(loss_of(model, *pair) for pair in loader), strict=True)
    return float(sum(losses) / sum(counts))


def train(manager: tqasync.sync.DatasetManager, sources: int) -> None:
    rank = dist.get_rank()
    bigrams = nn.Embedding(END + 1, END + 1)
    nn.init.zeros_(bigrams.weight)
    model = nn.parallel.DistributedDataParallel(bigrams)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    shard = partial(manager.get_dataset_shard, rank=rank, fields=["ids"], pad={"ids": END})
    training = shard("train")
    for epoch in range(1, EPOCHS + 1):
        rows = torch.zeros(sources, dtype=torch.int64)
        with tqasync.StreamingDataLoader(training) as loader:
            for batch, meta in loader:
                loss, tokens = loss_of(model, batch, meta)
                optimizer.zero_grad()
                (loss / tokens.clamp(min=1)).backward()
                optimizer.step()
                for tags, repeat in zip(meta.tags, meta.padding, strict=True):
                    rows[tags["source"]] += not repeat
        dist.all_reduce(rows)
        if rank == 0:
            mix = " + ".join(map(str, rows.tolist()))
            valid = validate(bigrams, shard("valid"))
            print(f"epoch {epoch}: {mix} rows, validation loss {valid:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", nargs="*", metavar="[WEIGHT] FILE")
    parser.add_argument("--text-key", default="text", help="the column that holds the text")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        data = [args.data]
        if dist.get_rank() == 0 and not args.data:
            data = [write_samples(Path(stack.enter_context(tempfile.TemporaryDirectory())))]
        dist.broadcast_object_list(data)

        blend = tqasync.Blend.from_list(data[0])  # whichever rank is first builds each index
        parts = tqasync.split(blend, "95,5")
        options = tqasync.ExecutionOptions(
            transform=partial(tokenize, args.text_key), batch_size=BATCH_SIZE, shuffle=True
        )
        config = tqasync.DataConfig(datasets_to_split=["train"], execution_options=options)
        datasets = {"train": parts.train, "valid": parts.valid}
        with (
            tqasync.sync.rendezvous() as tq,
            tqasync.sync.DatasetManager(tq, datasets, config, dist.get_world_size()) as manager,
        ):
            train(manager, len(blend.sources))
            dist.barrier()  # any rank's manager may be the one that feeds rank 0's validation


if __name__ == "__main__":
    try:
        main()
    except tqasync.Error as error:
        sys.exit(f"blend_train: {error}")

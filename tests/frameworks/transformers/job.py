"""What each of two ranks runs: `job.py FOLDER PROGRAM...`. A program's result goes to a file."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainingArguments

import tqasync
from tests.frameworks.transformers import pieces
from tests.frameworks.transformers.pieces import DOCUMENTS, POINTS, make_args, managed
from tqasync.integrations.transformers import StreamingTrainer, stream_arguments


def save(folder, result):
    folder.mkdir(exist_ok=True)
    torch.save(result, folder / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()


def outcome(trainer):
    return {"steps": dict(trainer.recorder.steps), "weights": trainer.model.state_dict()}


def killed(folder, kind=TrainingArguments):
    def before_kill(steps):
        save(folder, {"steps": dict(steps)})

    pieces.train_on_shard(make_args(folder, kind), kill_after=12, before_kill=before_kill)


def killed_sft(folder):
    killed(folder, pieces.sft_classes()[1])


def resumed(folder):
    args = make_args(folder, dataloader_num_workers=2)
    return outcome(pieces.train_on_shard(args, folder.parent / "unbroken" / "checkpoint-5"))


def own_token_counts(folder):
    args = make_args(folder, average_tokens_across_devices=False, num_train_epochs=1)
    return outcome(pieces.train_on_shard(args))


def stream(folder, kind=TrainingArguments):
    args = make_args(folder, kind, max_steps=20)
    with tqasync.sync.rendezvous() as tq:
        if args.process_index == 0:
            tq.declare("train", tasks=["fit"])
            pieces.put_documents(tq)
            tq.seal("train")
        trainer = pieces.make_trainer(pieces.make_stream(tq, args), args)
        trainer.train()
        torch.distributed.barrier()
        return outcome(trainer) | {"rows_left": tq.status().partitions["train"].rows}


def stream_sft(folder):
    return stream(folder, pieces.sft_classes()[1])


def line(folder):
    args = make_args(folder, per_device_eval_batch_size=4)
    with managed({"train": POINTS, "valid": POINTS[:17]}, shuffle=False) as manager:
        shard = manager.get_dataset_shard("train", **stream_arguments(args))
        valid = manager.get_dataset_shard("valid", args.process_index, batch_size=4)
        trainer = StreamingTrainer(pieces.Line(), args, train_dataset=shard)
        trainer.train()
        labels = trainer.predict(valid).label_ids.tolist()
    return {"weights": trainer.model.state_dict(), "labels": labels}


class Adapter(IterableDataset):
    """The obvious way to give Trainer a shard's rows."""

    def __init__(self, shard):
        self.shard = shard

    def __iter__(self):
        for row in self.shard.iter_rows():
            yield {"input_ids": row["input_ids"]}


def refusal(call):
    try:
        call()
    except tqasync.ConfigError as error:
        return str(error)
    return "no refusal"


def sharded_again(folder):
    args = make_args(folder, max_steps=8, accelerator_config={"dispatch_batches": False})
    with managed({"train": DOCUMENTS}) as manager:
        shard = manager.get_dataset_shard("train", args.process_index)
        trainer = Trainer(pieces.make_model(), args, pieces.make_collator(), Adapter(shard))
        return refusal(trainer.train)


def sharded_again_sft(folder):
    import datasets
    import trl

    args = make_args(folder, trl.SFTConfig, max_steps=8)
    with managed({"train": pieces.TEXTS}) as manager:
        shard = manager.get_dataset_shard("train", args.process_index)
        shard.set_epoch(0)
        rows = datasets.IterableDataset.from_generator(lambda: iter(shard.iter_rows()))
        model, tokenizer = pieces.make_model(), pieces.make_tokenizer()
        return refusal(trl.SFTTrainer(model, args, None, rows, processing_class=tokenizer).train)


def dispatched(folder):
    """Only rank 0 reads, so only it is refused. Rank 1 would wait for it, and is left out."""
    args = make_args(folder, max_steps=8)
    with managed({"train": DOCUMENTS}) as manager:
        shard = manager.get_dataset_shard("train", args.process_index)
        loaders = [
            Trainer(pieces.make_model(), args, train_dataset=dataset).get_train_dataloader()
            for dataset in (shard, Adapter(shard))
        ]
        loaders.append(Accelerator(cpu=True).prepare(DataLoader(shard, batch_size=None)))
        if args.process_index == 0:
            return [refusal(lambda loader=loader: list(loader)) for loader in loaders]
    return None


if __name__ == "__main__":
    for name in sys.argv[2:]:
        folder = Path(sys.argv[1], name)
        save(folder, globals()[name](folder))

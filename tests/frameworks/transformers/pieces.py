"""Tiny models, documents that name themselves, and training without Trainer to compare with."""

import os
import signal
from collections import defaultdict
from contextlib import contextmanager

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DataCollatorForLanguageModeling,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    TrainerCallback,
    TrainingArguments,
)

import tqasync
from tqasync.integrations.transformers import StreamingTrainer, stream_arguments

WORDS, END, PAD = 120, 120, 121
STEP_ROWS, LEARNING_RATE = 16, 0.5
RANKS = int(os.environ.get("WORLD_SIZE", 1))

# A document's first word is its number. An epoch's last step has one row, so a rank gets none.
WORDS_OF = [[n, *((n * 7 + k) % WORDS for k in range(1 + n % 6))] for n in range(113)]
DOCUMENTS = [{"input_ids": [*words, END], "url": f"/{words[0]}"} for words in WORDS_OF]
TEXTS = [{"text": " ".join(f"w{word}" for word in words)} for words in WORDS_OF]
POINTS = [{"x": [n / 27, 1.0], "labels": float(n % 5)} for n in range(27)]


def make_tokenizer():
    vocabulary = {f"w{n}": n for n in range(WORDS)} | {"<end>": END, "<pad>": PAD}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token="<end>",
        pad_token="<pad>",
        model_input_names=["input_ids", "attention_mask"],
    )


def make_model(**config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tokens = {"bos_token_id": None, "eos_token_id": END, "pad_token_id": PAD}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=PAD + 1, num_hidden_layers=1, **sizes, **tokens, **config)
    )


def make_collator(**options):
    return DataCollatorForLanguageModeling(make_tokenizer(), **{"mlm": False} | options)


class Line(torch.nn.Module):
    """A model whose loss is a mean, and knows nothing of `num_items_in_batch`."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def forward(self, x, labels):
        return {"loss": (x @ self.weight - labels).square().mean(), "guess": x @ self.weight}


def make_args(folder, kind=TrainingArguments, **changes):
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": STEP_ROWS // 2 // RANKS,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "max_grad_norm": 0,
        "save_steps": 5,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": [],
        "dataloader_pin_memory": False,
    }
    return kind(str(folder), **settings | changes)


class Recorder(TrainerCallback):
    """Notes the documents that the model gets in each optimiser step, and may crash after one."""

    def __init__(self, model, kill_after=None, before_kill=None):
        self.steps = defaultdict(list)
        self._step, self._kill_after, self._before_kill = None, kill_after, before_kill
        model.get_input_embeddings().register_forward_pre_hook(self._note)

    def _note(self, embeddings, inputs):
        if embeddings.training:
            self.steps[self._step] += inputs[0][:, 0].tolist()

    def on_step_begin(self, args, state, control, **others):
        self._step = state.global_step

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self._kill_after:
            self._before_kill(self.steps)
            os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def managed(datasets, **options):
    config = tqasync.DataConfig(
        execution_options=tqasync.ExecutionOptions(**{"shuffle": True} | options)
    )
    with (
        tqasync.sync.rendezvous() as tq,
        tqasync.sync.DatasetManager(tq, datasets, config, RANKS) as manager,
    ):
        yield manager


def sft_classes():
    from trl import SFTConfig, SFTTrainer

    class StreamingSFTTrainer(StreamingTrainer, SFTTrainer):
        pass

    return StreamingSFTTrainer, SFTConfig


def make_trainer(dataset, args, model=None, **keywords):
    """A trainer of the language model, with its `recorder`. `args` tell whether it is TRL's."""
    model = model or make_model()
    if type(args) is TrainingArguments:
        kind, keywords = StreamingTrainer, {"data_collator": make_collator()} | keywords
    else:
        kind, keywords = sft_classes()[0], {"processing_class": make_tokenizer()} | keywords
    recorder = Recorder(model, keywords.pop("kill_after", None), keywords.pop("before_kill", None))
    trainer = kind(model, args, train_dataset=dataset, **keywords)
    trainer.add_callback(recorder)
    trainer.recorder = recorder
    return trainer


def train_on_shard(args, checkpoint=None, *, source=None, options=None, **keywords):
    source = source or (DOCUMENTS if type(args) is TrainingArguments else TEXTS)
    with managed({"train": source}, **options or {}) as manager:
        shard = manager.get_dataset_shard("train", **stream_arguments(args))
        trainer = make_trainer(shard, args, **keywords)
        trainer.train(checkpoint and str(checkpoint) if checkpoint is not True else True)
    return trainer


def make_stream(tq, args, **arguments):
    return tqasync.StreamingDataset(
        tq.address, "train", task="fit", fields=["input_ids"], **stream_arguments(args) | arguments
    )


def put_documents(tq, documents=DOCUMENTS):
    tq.put("train", {"input_ids": [torch.tensor(row["input_ids"]) for row in documents]})


def descend(model, batches, max_steps=None):
    """Train by plain SGD on the linear schedule, with each step as one batch."""
    for step, batch in enumerate(batches):
        model(**batch)["loss"].backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= LEARNING_RATE * (1 - step / (max_steps or len(batches))) * weight.grad
                weight.grad = None
    return model.state_dict()


def weights_after(steps, max_steps=None):
    """The language model's weights after training once on each step's documents."""
    collate = make_collator()
    rows = [[{"input_ids": DOCUMENTS[n]["input_ids"]} for n in step] for step in steps]
    batches = list(map(collate, rows))
    if transformers.__version__.startswith("4."):  # its Trainer also counts each row's first label
        batches = [{**each, "num_items_in_batch": (each["labels"] >= 0).sum()} for each in batches]
    return descend(make_model(), batches, max_steps)


def assert_same_weights(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=2e-5)

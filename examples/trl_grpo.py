"""Train with TRL's `GRPOTrainer`, while other processes generate the completions.

    GRPOTrainer --prompts, and weights by version--> rollout workers
         ^------- a group of completions for each prompt ------'

`rollout_workers` is the part to copy. docs/frameworks.md#trls-grpotrainer walks through it.
"""

import argparse
import itertools
import multiprocessing
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.utils.logging import disable_progress_bar
from trl import GRPOConfig, GRPOTrainer

import tqasync

FIELDS = ["prompt_ids", "completion_ids", "logprobs"]  # what `rollout_func` must return


@contextmanager
def rollout_workers(
    model_name: str, devices: Sequence[str], deadline: float = 120
) -> Iterator[Callable]:
    """Start a rollout worker on each device, and yield the `rollout_func` that uses them.

    A prompt goes to another worker if its own dies, or takes over `deadline` seconds.
    """
    if isinstance(model_name, torch.nn.Module):
        raise TypeError("each worker loads the model itself: give its name or its folder")
    with tqasync.sync.open() as tq:
        tq.declare("prompts", tasks=["generate"])
        tq.declare("rollouts", tasks=["train"], max_staleness=0)
        workers = [
            multiprocessing.get_context("spawn").Process(
                name=f"rollout worker {index}",
                target=serve_prompts,
                args=(tq.address, model_name, device, deadline),
                daemon=True,
            )
            for index, device in enumerate(devices)
        ]
        for worker in workers:
            worker.start()
        stopping = threading.Event()
        watcher = threading.Thread(target=report_exits, args=(tq, workers, stopping))
        watcher.start()
        try:
            yield partial(request_rollouts, tq, versions=itertools.count(), timeout=3 * deadline)
        finally:
            stopping.set()
            for worker in workers:
                worker.kill()
            watcher.join()


def request_rollouts(
    tq: "tqasync.sync.Queue",
    prompts: list,
    trainer: GRPOTrainer,
    *,
    versions: Iterator[int],
    timeout: float,
) -> dict[str, list]:
    """Return a completion by the trainer's current weights for each prompt, in their order."""
    tq.put("weights", {"state_dict": [dict(trainer.model.state_dict())]}, keys=["latest"])
    # Weights also change without a step, as by `load_best_model_at_end` or a second trainer.
    tq.set_version("rollouts", next(versions))

    # TRL repeats each prompt `num_generations` times. Its repeats make one request, and one group.
    repeats = [list(equal) for _, equal in itertools.groupby(prompts)]
    requests = {
        "prompt_ids": [tokenize(equal[0], trainer) for equal in repeats],
        "count": [len(equal) for equal in repeats],
        "seed": torch.randint(2**31, [len(repeats)]),  # so any worker gives the same completions
    }
    sent = tq.put("prompts", requests, shared={"generation": trainer.generation_kwargs})

    with tq.stream(
        "rollouts",
        task="train",
        fields=FIELDS,
        sampler="group",
        batch_size=1,
        max_steps=len(sent),
        timeout=timeout,
    ) as stream:
        groups = {meta.groups[0]: batch for batch, meta in stream}
    return {
        field: [row.tolist() for id in sent.ids for row in groups[id][field].unbind()]
        for field in FIELDS
    }


def tokenize(prompt: str | list[dict], trainer: GRPOTrainer) -> list[int]:
    tokenizer = trainer.processing_class
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"]
    options = {"add_generation_prompt": True, **trainer.chat_template_kwargs}
    return tokenizer.apply_chat_template(prompt, return_dict=True, **options)["input_ids"]


def serve_prompts(address: str, model_name: str, device: str, deadline: float) -> None:
    """Run a rollout worker, which answers each prompt with one group of completions."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer, which stops workers
    torch.set_num_threads(1)
    disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).to(device)
    loaded_version = None
    # A worker is idle during each optimiser step, which needs no warning.
    with tqasync.sync.connect(address, warn_after=3600) as tq:
        for request, meta in tq.stream(
            "prompts",
            task="generate",
            fields=["prompt_ids", "count", "seed", "generation"],
            batch_size=1,
            prefetch=0,
            ack="manual",  # by the group, as it completes
            lease_timeout=deadline,
        ):
            with (
                suppress(tqasync.LeaseLost),  # the deadline has passed, and the prompt is back
                tq.group("rollouts", meta.ids[0], consumes=meta) as group,
            ):
                if loaded_version != group.version:
                    model.load_state_dict(tq.get(tq.find("weights"))["state_dict"][0])
                    loaded_version = group.version
                torch.manual_seed(request["seed"][0])
                config = GenerationConfig(**request["generation"][0])
                group.put(generate(model, request["prompt_ids"][0], int(request["count"]), config))


def generate(
    model: PreTrainedModel, prompt_ids: torch.Tensor, count: int, config: GenerationConfig
) -> dict[str, list[torch.Tensor]]:
    """Sample `count` completions of a prompt, with the log-probability of each token."""
    inputs = prompt_ids.repeat(count, 1).to(model.device)
    config.update(output_scores=True, return_dict_in_generate=True)
    output = model.generate(inputs, config, attention_mask=torch.ones_like(inputs))
    tokens = output.sequences[:, len(prompt_ids) :]
    logprobs = model.compute_transition_scores(tokens, output.scores, normalize_logits=True)
    is_eos = torch.isin(tokens, tokens.new_tensor(config.eos_token_id))
    kept = is_eos.cumsum(dim=1) - is_eos.int() == 0  # up to and with the first EOS
    return {
        "prompt_ids": [prompt_ids] * count,
        "completion_ids": [row[mask] for row, mask in zip(tokens, kept, strict=True)],
        "logprobs": [row[mask] for row, mask in zip(logprobs, kept, strict=True)],
    }


def report_exits(
    tq: "tqasync.sync.Queue", workers: list[multiprocessing.Process], stopping: threading.Event
) -> None:
    """Print each worker's exit, and make the trainer raise `ProducerFailed` after the last."""
    running, exits = {worker.sentinel: worker for worker in workers}, []
    while running:
        worker = running.pop(wait(running)[0])
        worker.join()
        exits.append(f"{worker.name} stopped with exit code {worker.exitcode}")
        if not stopping.is_set():
            print(f"{exits[-1]}; {len(running)} left", file=sys.stderr)
    tq.seal("rollouts", error=f"no rollout worker is left: {', '.join(exits)}")


def sums() -> Dataset:
    return Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
            for a in range(2, 20)
            for b in range(2, 20)
        ]
    )


def reward(completions: list[list[dict]], answer: list[str], **_) -> list[float]:
    """Give 1 if a completion's last number is the answer, less 0.01 for each character."""
    texts = [completion[0]["content"] for completion in completions]
    return [
        (re.findall(r"\d+", text)[-1:] == [expected]) - len(text) / 100
        for text, expected in zip(texts, answer, strict=True)
    ]


def training_config(steps: int, output_dir: str) -> GRPOConfig:
    """Settings that suit two CPU cores: a step is 4 prompts with 4 short completions each."""
    return GRPOConfig(
        output_dir,
        max_steps=steps,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=16,
        learning_rate=1e-5,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        bf16=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", metavar="FOLDER", help="where to save the trained model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="NAME")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="default: 3")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    torch.set_num_threads(1)
    with rollout_workers(args.model, devices=["cpu", "cpu"]) as rollout_func:
        trainer = GRPOTrainer(
            args.model,
            reward_funcs=reward,
            args=training_config(args.steps, args.output),
            train_dataset=sums(),
            rollout_func=rollout_func,
        )
        trainer.train()
    trainer.save_model()
    print(f"saved the model in {args.output} after step {trainer.state.global_step}")


if __name__ == "__main__":
    main()

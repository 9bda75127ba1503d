"""examples/trl_grpo.py, inside TRL's own `GRPOTrainer`."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import GRPOTrainer

import tqasync
from tests.frameworks.documented import changed_code

pytestmark = pytest.mark.timeout(900)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDING = 1e-3  # between log-probabilities from a cache of keys and values, and from one pass


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """The folder of a random model with the real one's architecture and tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    sizes = {"hidden_size": 18, "head_dim": 2, "intermediate_size": 32, "num_hidden_layers": 1}
    config = AutoConfig.from_pretrained(MODEL, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def logprob_error(trainer, rollouts):
    """How far the workers' log-probabilities are from those of the trainer's model, at most."""
    errors = []
    for prompt, completion, reported in zip(*rollouts.values(), strict=True):
        logits = trainer.model(torch.tensor([prompt + completion]), use_cache=False).logits
        logprobs = (logits[0, len(prompt) - 1 : -1] / trainer.temperature).log_softmax(dim=1)
        assert len(reported) == len(completion)
        errors += (logprobs[range(len(completion)), completion] - torch.tensor(reported)).tolist()
    return max(map(abs, errors))


@pytest.fixture
def checked_rollouts(example, monkeypatch):
    """Checks each result of `rollout_func` against the trainer, and lists it with its step."""
    request_rollouts, results = example.request_rollouts, []

    def checked(tq, prompts, trainer, **options):
        rollouts = request_rollouts(tq, prompts, trainer, **options)
        assert rollouts["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        error, step = logprob_error(trainer, rollouts), trainer.state.global_step
        assert error < ROUNDING
        if results and results[-1][0] < step:  # so weights that are one step old would be noticed
            error_if_stale = logprob_error(trainer, results[-1][1])
            print(f"step {step}: error {error:.1e}, and {error_if_stale:.1e} a step later")
            assert error_if_stale > 10 * ROUNDING
        for completion in rollouts["completion_ids"]:
            assert not set(completion[:-1]) & set(trainer.eos_token_ids)
            is_cut = len(completion) == trainer.max_completion_length
            assert is_cut or completion[-1] in trainer.eos_token_ids
        results.append((step, rollouts))
        return rollouts

    monkeypatch.setattr(example, "request_rollouts", checked)
    return results


def test_smollm2_takes_three_steps_on_rollouts_from_its_current_weights(
    example, checked_rollouts, tmp_path, monkeypatch
):
    monkeypatch.setattr("sys.argv", ["trl_grpo.py", str(tmp_path)])
    example.main()

    assert [step for step, _ in checked_rollouts] == [0, 1, 2]
    completions = [ids for _, rollouts in checked_rollouts for ids in rollouts["completion_ids"]]
    assert len(completions) == 3 * 16
    assert len({len(ids) for ids in completions}) > 1
    before, after = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).state_dict()
        for name in (MODEL, tmp_path)
    )
    assert [name for name in before if torch.equal(before[name], after[name])] == []
    assert multiprocessing.active_children() == []


def test_the_documented_change_runs_with_text_prompts_accumulation_and_evaluation(
    example, checked_rollouts, tiny_model, tmp_path
):
    config = replace(
        example.training_config(2, str(tmp_path)),
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        generation_batch_size=None,
        steps_per_generation=None,
        num_generations_eval=2,
        temperature=0.7,
        learning_rate=0.01,
    )
    dataset = Dataset.from_dict({"prompt": ["One", "Two and", "Two and", "Three and then"]})
    names = {"model": tiny_model, "config": config, "dataset": dataset}
    names["reward"] = lambda completions, **_: [float(len(text)) for text in completions]

    code = changed_code("TRL's GRPOTrainer") + "\n    trainer.evaluate(dataset)"
    exec(code, names)

    sizes = [(step, len(rollouts["logprobs"])) for step, rollouts in checked_rollouts]
    assert sizes == [(0, 16), (1, 16), (2, 8)]


def test_workers_follow_weights_that_change_without_a_step(
    example, checked_rollouts, tiny_model, tmp_path
):
    config, dataset = example.training_config(1, str(tmp_path)), example.sums()
    trainer = GRPOTrainer(tiny_model, example.reward, config, dataset)
    with example.rollout_workers(tiny_model, ["cpu"]) as rollout_func:
        for step in (2, 2, 0):  # as after loading the best model, and for a second trainer
            trainer.state.global_step = step
            trainer.model.lm_head.weight.data *= 2
            rollout_func([dataset[0]["prompt"]], trainer)
    assert len(checked_rollouts) == 3
    with pytest.raises(TypeError, match="its name or its folder"):
        example.rollout_workers(trainer.model, ["cpu"]).__enter__()


def workers_task(tq):
    return tq.status().partitions["prompts"].tasks["generate"]


def wait_for_task(tq, condition):
    while not condition(workers_task(tq)):
        time.sleep(0.05)


def test_lost_workers_change_no_rollout_until_none_is_left(example, tiny_model, tmp_path, capfd):
    dataset = example.sums()
    prompts = [prompt for prompt in dataset[:6]["prompt"] for _ in range(2)]
    with (
        example.rollout_workers(tiny_model, ["cpu"] * 3, deadline=10) as rollout_func,
        ThreadPoolExecutor() as threads,
    ):
        config = example.training_config(1, str(tmp_path))
        trainer = GRPOTrainer(tiny_model, example.reward, config, dataset)
        (tq,) = rollout_func.args
        workers = sorted(multiprocessing.active_children(), key=lambda worker: worker.name)

        def roll_out(**options):
            torch.manual_seed(0)
            return rollout_func(prompts, trainer, **options)

        wait_for_task(tq, lambda task: task.consumers == 3)
        expected, before = roll_out(), workers_task(tq).redelivered
        assert len({tuple(ids) for ids in expected["completion_ids"]}) == len(prompts)

        while workers_task(tq).redelivered == before:  # a worker may freeze before it asks
            os.kill(workers[0].pid, signal.SIGSTOP)
            assert roll_out() == expected
            os.kill(workers[0].pid, signal.SIGCONT)
            assert roll_out() == expected
        assert workers[0].is_alive()

        os.kill(workers[1].pid, signal.SIGSTOP)  # so that it dies with a prompt in hand
        all_but_one = workers_task(tq).done + len(prompts) // 2 - 1
        rollouts = threads.submit(roll_out)
        wait_for_task(tq, lambda task: task.done >= all_but_one)
        workers[1].kill()
        assert rollouts.result() == expected
        assert "rollout worker 1 stopped with exit code -9; 2 left" in capfd.readouterr().err

        for worker in workers[::2]:
            os.kill(worker.pid, signal.SIGSTOP)
        with pytest.raises(tqasync.Timeout, match="task 'train' needs 1 group"):
            roll_out(timeout=3)

        for worker in workers[::2]:
            worker.kill()
        with pytest.raises(tqasync.ProducerFailed, match="no rollout worker is left"):
            roll_out()


def test_a_worker_that_cannot_start_fails_the_trainer(example, tiny_model, tmp_path, capfd):
    with example.rollout_workers(tiny_model, ["abacus"]) as rollout_func:
        config = example.training_config(1, str(tmp_path))
        trainer = GRPOTrainer(
            tiny_model, example.reward, config, example.sums(), rollout_func=rollout_func
        )
        with pytest.raises(tqasync.ProducerFailed, match="worker 0 stopped with exit code 1"):
            trainer.train()
    assert "abacus" in capfd.readouterr().err


def test_no_worker_outlives_a_killed_trainer(python, examples, tiny_model):
    arguments = "trained", "--model", tiny_model, "--steps", "1000"
    trainer = python(examples / "trl_grpo.py", *arguments, PYTHONUNBUFFERED="1")
    assert "grad_norm" in trainer.stdout.readline()
    trainer.kill()
    _, errors = trainer.communicate()  # which returns once the workers have closed the pipes
    assert "Disconnected" in errors

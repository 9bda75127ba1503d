"""Run the data path of verl's async trainer on Ray, and print what it saw as JSON.

The arguments are a folder for a checkpoint, and overrides of verl's config. Prompts, rollouts,
sampling, padding, log probabilities, advantages and the resume are verl's own code. Only the
model's answers are scripted.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import ray
import torch
import transfer_queue as tq
from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ
from verl.utils import tensordict_utils as tu
from verl.utils.transferqueue_utils import tqbridge

from tests.frameworks.verl.trainer import Trainer, compose


def package():
    return "shim" if tq.init.__module__.startswith("tqasync") else "original"


@ray.remote
class Worker(AgentLoopWorkerTQ.__ray_metadata__.modified_class.__ray_actor_class__):
    """verl's rollout worker with a scripted agent, and a model worker behind `tqbridge`."""

    def __init__(self, config):
        self.config, self.background_tasks = config, set()
        self.processor = self.reward_loop_worker_handles = None
        self.distillation_enabled = False
        tq.init()

    def package(self):
        return package()

    async def _run_agent_loop(self, sampling_params, *, trajectory, trace, **prompt):
        index, session = int(prompt["index"]), prompt["session_id"]
        response = list(range(index, 2 * index + session + 1))
        output = AgentLoopOutput(
            prompt_ids=[7] * (2 + index),
            response_ids=response,
            response_mask=[1] * len(response),
            response_logprobs=[-0.25] * len(response),
            reward_score=float(session * index),
            metrics=AgentLoopMetrics(),
        )
        await self._agent_loop_postprocess(output, trajectory["validate"], **prompt)

    def compute_log_prob(self, batch):
        @tqbridge()
        def forward(data):
            values = data["input_ids"].float() * -0.125 * tu.get(data, "temperature")
            return tu.get_tensordict({"log_probs": values, "entropy": -values})

        return forward(batch)


def prompts(indexes, step):
    columns = {
        "uid": np.array([f"p{index}" for index in indexes], object),
        "raw_prompt": [[{"role": "user", "content": f"Count to {index}"}] for index in indexes],
        "index": torch.tensor(indexes),
    }
    return tu.get_tensordict(columns, {"global_steps": step})


def step(trainer, size):
    """Take a step up to the advantages, and return each real trajectory's values."""
    batch, metrics = trainer.replay_buffer.sample(trainer.global_steps, "train", size)
    batch.reorder(np.argsort(batch.keys).tolist())  # rollouts end in any order
    batch.extra_info["temperature"] = 1.0
    batch = trainer._balance_batch(batch, metrics)
    batch = trainer._compute_advantage(trainer._compute_old_log_prob(batch, metrics), metrics)
    data = tq.kv_batch_get(batch.keys, "train")
    tq.kv_clear(batch.keys, "train")
    trainer.global_steps += 1
    fields = ["input_ids", "old_log_probs", "advantages"]
    rows = {
        key: {field: data[field][row].tolist() for field in fields}
        | {"raw_prompt": tu.get(data, "raw_prompt")[row], "tag": batch.tags[row]}
        for row, key in enumerate(batch.keys)
        if not batch.tags[row].get("is_padding")
    }
    return {"size": len(batch), "rows": rows, "metrics": {k: float(v) for k, v in metrics.items()}}


def main(folder, *overrides):
    config = compose(
        "trainer.v1.trainer_mode=colocate_async",
        "actor_rollout_ref.rollout.n=2",
        "actor_rollout_ref.actor.ppo_mini_batch_size=2",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
        *overrides,
    )
    ray.init(log_to_driver=False)
    tq.init(config.transfer_queue)
    worker, trainer = Worker.remote(config), Trainer(config)
    trainer.global_steps, trainer.tokenizer = 1, SimpleNamespace(eos_token_id=0)
    trainer.actor_rollout_wg = SimpleNamespace(
        _dispatch_info={"actor": [0, 1]},
        compute_log_prob=lambda batch: ray.get(worker.compute_log_prob.remote(batch)),
    )
    rollouts = trainer.agent_loop_manager = SimpleNamespace()
    rollouts.generate_sequences = lambda batch: ray.get(worker.generate_sequences.remote(batch))

    trainer._submit_batch_to_rollout(prompts([0, 1, 2], 1))
    steps = [step(trainer, 3)]

    # The checkpoint has two finished prompts, and two that no worker has begun.
    trainer._submit_batch_to_rollout(prompts([3, 4], 2))
    trainer.replay_buffer.wait_for_sampleable(2, "train", 2)
    trainer.agent_loop_manager = SimpleNamespace(generate_sequences=lambda batch: None)
    trainer._submit_batch_to_rollout(prompts([5, 6], 2))
    tq.save_checkpoint(folder, metadata={"global_steps": 2})
    tq.kv_clear(list(tq.kv_list("train")["train"]), "train")

    tq.load_checkpoint(folder)
    trainer.agent_loop_manager = rollouts
    reissued = trainer._reissue_inflight_prompts()
    steps.append(step(trainer, 4))

    seen = {
        "packages": [package(), ray.get(worker.package.remote())],
        "buffer": type(trainer.replay_buffer).__module__,
        "results": {"steps": steps, "reissued": reissued, "left": tq.kv_list("train")},
    }
    tq.close()
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])

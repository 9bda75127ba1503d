"""Measure how soon verl's replay buffer hands over a batch: its own, on both packages, and ours.

10,000 keys are held. In `handover` the trainer waits while a batch's prompts finish one by one, and
the time runs from the last one's put. The runs spread that moment evenly over verl's 2 s sleep. In
`ready` the batch has finished before the trainer asks. Needs verl, TransferQueue and the shim.
"""

import argparse
import asyncio
import sys
from contextlib import ExitStack
from pkgutil import resolve_name
from time import monotonic

import torch
from tensordict import TensorDict

from benchmarks import tables
from benchmarks.findings import rounded
from benchmarks.results import BASELINE, VERL_ON_SHIM, VERL_WOKEN, Result, missed
from benchmarks.shim import Pair, Side, start_pair
from benchmarks.worker import gather
from benchmarks.workloads.protocols import Unit

ROLLOUTS = 9  # for each prompt, whose own key is the tenth
PROMPTS = 1000
BATCH = 64
POLL_INTERVAL_S = 2.0

VERLS = "verl.trainer.ppo.v1.replay_buffer:ReplayBufferAsync"
OURS = "tqasync.integrations.verl:WokenReplayBufferAsync"
BUFFERS = {BASELINE: VERLS, VERL_ON_SHIM: VERLS, VERL_WOKEN: OURS}


def _trajectories(prompts: list[str]) -> list[str]:
    return [f"{prompt}_{session}_0" for prompt in prompts for session in range(ROLLOUTS)]


async def _submit(side: Side, prompts: list[str]) -> None:
    """Put running prompts and their trajectories, with the tags that verl gives them."""
    running = {"is_prompt": True, "status": "running", "global_steps": 1}
    side.tq.kv_batch_put(prompts, "train", tags=[running] * len(prompts))
    keys = _trajectories(prompts)
    tag = {"status": "success", "prompt_len": 16, "response_len": 48, "seq_len": 64}
    tag |= dict.fromkeys(["global_steps", "min_global_steps", "max_global_steps"], 1)
    fields = TensorDict({"input_ids": torch.ones(len(keys), 64, dtype=torch.int64)}, [len(keys)])
    side.tq.kv_batch_put(keys, "train", fields, [tag] * len(keys))


async def _finish(side: Side, prompts: list[str], seconds: float) -> float:
    """Finish the prompts evenly over so many seconds, and return when the last put began."""
    started = last = monotonic()
    for number, prompt in enumerate(prompts, 1):
        await asyncio.sleep(started + seconds * number / len(prompts) - monotonic())
        last = monotonic()
        side.tq.kv_put(prompt, "train", tag={"status": "finished"})
    return last


async def _sample(side: Side, class_name: str, prompts: list[str]) -> tuple[float, float]:
    """Sample and clear a batch, and return when the call began and ended."""
    buffer = resolve_name(class_name)(
        "colocate_async", {}, 8, "drop", {}, poll_interval=POLL_INTERVAL_S
    )
    started = monotonic()
    batch, _ = buffer.sample(1, "train", BATCH)
    ended = monotonic()
    if sorted(batch.keys) != sorted(_trajectories(prompts)):
        raise RuntimeError("the buffer gave other keys than those of the finished prompts")
    side.tq.kv_clear(batch.keys, "train")
    return started, ended


def measure(pair: Pair, class_name: str, prompts: list[str], seconds: float | None) -> float:
    """Time one batch, whose prompts finish over `seconds`, or else beforehand."""
    pair.producer.call(_submit, prompts)
    if seconds is None:
        pair.producer.call(_finish, prompts, 0)
        started, ended = pair.consumer.call(_sample, class_name, prompts)
    else:
        pair.consumer.start(_sample, class_name, prompts)
        started, (_, ended) = gather(pair.producer.start(_finish, prompts, seconds), pair.consumer)
    return ended - started


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.verl", description=__doc__)
    parser.add_argument("--runs", type=int, default=9, help="after the warm-up (default: 9)")
    parser.add_argument("--check", action="store_true", help="exit with 1 if the target is missed")
    options = parser.parse_args()
    spread = [POLL_INTERVAL_S * (0.25 + (run + 0.5) / options.runs) for run in range(options.runs)]
    workloads = {"ready": [None] * (1 + options.runs), "handover": [POLL_INTERVAL_S / 4, *spread]}
    results = []
    with ExitStack() as stack:
        original, shim = (start_pair(stack, system) for system in (BASELINE, "shim"))
        for pair in original, shim:
            pair.producer.call(_submit, [f"held-{number}" for number in range(PROMPTS - BATCH)])
        for name, durations in workloads.items():
            figures: dict[str, list[float]] = {system: [] for system in BUFFERS}
            for run, seconds in enumerate(durations):
                prompts = [f"{name}-{run}-{number}" for number in range(BATCH)]
                for system, class_name in BUFFERS.items():
                    pair = original if system == BASELINE else shim
                    figure = 1000 * measure(pair, class_name, prompts, seconds)
                    print(f"{name} {run}: {system} {rounded(figure)} ms", file=sys.stderr)
                    figures[system] += [figure] if run else []
            results += [
                Result(name, system, Unit.MILLISECONDS, figures[system]) for system in figures
            ]
    print(tables.figures(results), tables.ratios(results), sep="\n", end="")
    return int(options.check and missed(results))


if __name__ == "__main__":
    sys.exit(main())

"""Measures what `stream(record=)` costs a training loop.

Each step has 32 rollouts of about 2,000 tokens, with three ragged fields, text, a reward and tags.
Passes with and without a record take turns, and each is timed from opening its stream to closing
it. One loop trains a small transformer. The other only runs Python, and so never gives up the GIL.
On a busy machine the CPU time that recording adds, on all threads, is the steadier figure.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple
from uuid import uuid4

import torch
from tensordict import TensorDict

import tqasync
from benchmarks.feeds.timing import interleaved
from benchmarks.findings import Finding, report

MAX_PERCENT = 5
ROWS, MICRO_ROWS, VOCABULARY, CONTEXT = 32, 8, 1000, 192
FIELDS = ["ids", "log_probs", "mask", "reward", "text"]

Train = Callable[[TensorDict], object]


def rollouts(rows: int) -> dict[str, object]:
    lengths = torch.randint(1000, 3000, (rows,)).tolist()
    return {
        "ids": [torch.randint(150_000, (length,)) for length in lengths],
        "log_probs": [-torch.rand(length) for length in lengths],
        "mask": [torch.rand(length) < 0.8 for length in lengths],
        "reward": torch.rand(rows),
        "text": [" ".join(map(str, torch.randint(999, (n,)).tolist())) for n in lengths],
    }


def transformer() -> Train:
    """A policy-gradient update on the start of each rollout, so that a CPU makes it quickly."""
    layers = [torch.nn.TransformerEncoderLayer(64, 2, 256, 0, batch_first=True) for _ in range(2)]
    model = torch.nn.Sequential(
        torch.nn.Embedding(VOCABULARY, 64), *layers, torch.nn.Linear(64, VOCABULARY)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def train(batch: TensorDict) -> None:
        ids = torch.stack([row[:CONTEXT] for row in batch["ids"].unbind()]) % VOCABULARY
        log_probs = model(ids).log_softmax(-1).gather(-1, ids.roll(-1, 1)[..., None])
        optimizer.zero_grad()
        (-log_probs.mean((1, 2)) * batch["reward"]).mean().backward()
        optimizer.step()

    return train


def python_only(batch: TensorDict) -> None:
    for number in range(2_000_000):
        number *= 2


class Pass(NamedTuple):
    """The seconds of one step: in all, and of the process's CPU outside the loop's body."""

    wall: float
    other_cpu: float


def run_pass(tq: tqasync.sync.Queue, train: Train, *, records: bool) -> Pass:
    with tempfile.TemporaryDirectory() as folder:
        started, cpu_before, steps, body_cpu = time.perf_counter(), time.process_time(), 0, 0.0
        with tq.stream(
            "rollouts",
            task=uuid4().hex,
            fields=FIELDS,
            batch_size=ROWS,
            micro_batch_size=MICRO_ROWS,
            record=folder if records else None,
        ) as stream:
            for batch, meta in stream:
                body_cpu -= time.thread_time()
                train(batch)
                body_cpu += time.thread_time()
                steps += meta.last_in_step
        wall, cpu = time.perf_counter() - started, time.process_time() - cpu_before
        if records and sum(meta.last_in_step for _, meta in tqasync.replay(folder)) != steps:
            raise RuntimeError("the record lacks steps")
    return Pass(wall / steps, (cpu - body_cpu) / steps)


def costs(tq: tqasync.sync.Queue, name: str, train: Train, runs: int) -> list[Finding]:
    passes = {str(flag): partial(run_pass, tq, train, records=flag) for flag in (False, True)}
    pairs = list(zip(*interleaved(passes, runs).values(), strict=True))
    percents = [100 * (recorded.wall / plain.wall - 1) for plain, recorded in pairs]
    step = median(plain.wall for plain, _ in pairs)
    cpu = median(recorded.other_cpu - plain.other_cpu for plain, recorded in pairs)
    spread = f"{1000 * step:.0f} ms a step; pairs from {min(percents):.1f}% to {max(percents):.1f}%"
    return [
        Finding(f"{name}: time", median(percents), "%", spread, at_most=MAX_PERCENT),
        Finding(f"{name}: CPU", 100 * cpu / step, "%", f"{1000 * cpu:.1f} ms more for each step"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.recording", description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="in one pass")
    parser.add_argument("--runs", type=int, default=25, help="pairs of passes for each loop")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tqasync.sync.open() as tq:
        for step in range(options.steps):
            tags = [{"prompt": step * ROWS + row, "turns": 3} for row in range(ROWS)]
            tq.put("rollouts", rollouts(ROWS), tags=tags)
        tq.seal("rollouts")
        loops = {"a transformer": transformer(), "pure Python": python_only}
        findings = [row for loop in loops.items() for row in costs(tq, *loop, options.runs)]
    return report(findings, check=options.check)


if __name__ == "__main__":
    sys.exit(main())

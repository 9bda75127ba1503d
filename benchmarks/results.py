"""Holds a run's results, compares them in pairs, and saves and loads them as JSON."""

import json
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import psutil

from benchmarks.findings import Finding, rounded
from benchmarks.systems import ray_store
from benchmarks.systems.redis_streams import RedisStreams
from benchmarks.systems.torch_queue import TorchQueue
from benchmarks.systems.tqasync import BETWEEN_HOSTS, TqasyncOnLink
from benchmarks.systems.transfer_queue import TransferQueue
from benchmarks.workloads.protocols import Unit

BASELINE = TransferQueue.name
VERL_ON_SHIM, VERL_WOKEN = "verl's buffer on the shim", "the woken buffer"

# The pairs of systems that are compared, and how many times as fast the first must be, by workload.
TARGETS: dict[tuple[str, str], dict[str, float]] = {
    ("tqasync", RedisStreams.name): {
        "rollout1": 0.7,
        "rollout1_writer": 3,
        "rollout64": 2.5,
        "wake": 1,
    },
    (BETWEEN_HOSTS, RedisStreams.name): {
        "rollout1": 0.5,
        "rollout1_writer": 2,
        "rollout64": 1.5,
        "wake": 0.8,
    },
    ("tqasync", BASELINE): {
        "dense": 14,
        "mixed": 8,
        "rollout1": 25,
        "rollout64": 60,
        "wake": 8,
        "backlog": 1000,
    },
    (BETWEEN_HOSTS, BASELINE): {"dense": 4, "mixed": 4},
    (TqasyncOnLink.name, BASELINE): {},
    (TqasyncOnLink.name, ray_store.OWNED): {},
    ("tqasync", ray_store.OWNED): {"dense": 1},
    ("tqasync copy=False", ray_store.READ_ONLY): {"dense": 1 / 1.25},
    ("tqasync", TorchQueue.name): {"dense": 1},
    ("tqasync on redis", BASELINE): {"rollout64": 10},
    ("shim", BASELINE): {"kv_dense": 5, "kv_put64": 15, "kv_list": 1.5},
    (VERL_ON_SHIM, BASELINE): {},
    (VERL_WOKEN, BASELINE): {"handover": 10},
}

PACKAGES = {"tqasync", "transferqueue", "ray", "redis", "torch", "tensordict", "uvloop"}


class Result(msgspec.Struct, frozen=True):
    """One system on one workload, or the machine's limit for that workload."""

    workload: str
    system: str = msgspec.field(name="contender")
    unit: Unit
    runs: list[float]
    is_limit: bool = False

    @property
    def median(self) -> float:
        return median(self.runs)

    def __str__(self) -> str:
        return f"{rounded(self.median)} {self.unit}"


@dataclass(frozen=True)
class Comparison:
    """Two systems on one workload. `target` is the least speedup that `--check` accepts."""

    ours: Result
    peer: Result
    target: float | None

    @property
    def finding(self) -> Finding:
        """How many times as fast `ours` is as `peer`."""
        ratio = self.ours.unit.speedup(self.ours.median, self.peer.median)
        return Finding(self.ours.workload, ratio, "x", at_least=self.target)


def compare(results: Sequence[Result]) -> list[Comparison]:
    """Pair up the results as `TARGETS` lists them, and any other storage with the baseline."""
    pairs = dict(TARGETS)
    for result in results:
        if result.system.startswith("tqasync on "):
            pairs.setdefault((result.system, BASELINE), {})
    found = {(result.system, result.workload): result for result in results}
    return [
        Comparison(result, found[peer, result.workload], targets.get(result.workload))
        for (system, peer), targets in pairs.items()
        for result in results
        if result.system == system and (peer, result.workload) in found
    ]


def missed(results: Sequence[Result]) -> bool:
    return any(comparison.finding.missed for comparison in compare(results))


def save(results: Sequence[Result], path: Path) -> None:
    """Write every run's figure, with the machine and the versions that were measured."""
    installed = {package.name.lower(): package.version for package in distributions()}
    report = {
        "machine": {
            "platform": platform.platform(),
            "processor": _processor(),
            "cores": os.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
        },
        "versions": {"python": platform.python_version()}
        | {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
        "results": msgspec.to_builtins(results),
    }
    path.write_text(json.dumps(report, indent=2) + "\n")


def load(path: Path) -> tuple[list[Result], dict[str, Any]]:
    """The results, and the rest of what `save` wrote."""
    report = json.loads(path.read_text())
    return msgspec.convert(report.pop("results"), list[Result]), report


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.machine())

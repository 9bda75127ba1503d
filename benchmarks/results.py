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
from benchmarks.systems.torch_queue import TorchQueue
from benchmarks.systems.transfer_queue import TransferQueue
from benchmarks.workloads.protocols import Unit

BASELINE = TransferQueue.name

# The pairs of systems that are compared, and how many times as fast the first must be, by workload.
TARGETS: dict[tuple[str, str], dict[str, float]] = {
    ("tqasync", BASELINE): {
        "dense": 10,
        "mixed": 5,
        "rollout1": 20,
        "rollout64": 60,
        "wake": 6,
        "backlog": 1000,
    },
    ("tqasync", ray_store.OWNED): {"dense": 1},
    ("tqasync copy=False", ray_store.READ_ONLY): {"dense": 1 / 1.25},
    ("tqasync", TorchQueue.name): {"dense": 1},
    ("tqasync over http", BASELINE): {"dense": 2},
    ("tqasync on redis", BASELINE): {"rollout64": 10},
    ("shim", BASELINE): {"kv_dense": 5, "kv_put64": 15, "kv_list": 1.5},
}

PACKAGES = {"tqasync", "transferqueue", "ray", "torch", "tensordict", "uvloop"}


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

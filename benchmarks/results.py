"""The figures of a run, the comparisons that are drawn from them, and their file."""

import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.contenders import ray_store
from benchmarks.contenders.torch_queue import TorchQueue
from benchmarks.contenders.transfer_queue import TransferQueue
from benchmarks.findings import Finding, rounded
from benchmarks.workloads.protocols import Unit

BASELINE = TransferQueue.name

# Who is compared with whom, and how many times as fast the first must be, by workload.
FLOORS: dict[tuple[str, str], dict[str, float]] = {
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


@dataclass(frozen=True)
class Result:
    """One contender on one workload, or the machine's limit for that workload."""

    workload: str
    contender: str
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
    ours: Result
    peer: Result
    floor: float | None

    @property
    def finding(self) -> Finding:
        """Its figure is how many times as fast ours is."""
        ratio = self.ours.unit.speedup(self.ours.median, self.peer.median)
        return Finding(self.ours.workload, ratio, "x", at_least=self.floor)


def compare(results: Sequence[Result]) -> list[Comparison]:
    """Those of `FLOORS` that ran, and tqasync on any other storage beside the baseline."""
    pairs = dict(FLOORS)
    for it in results:
        if it.contender.startswith("tqasync on "):
            pairs.setdefault((it.contender, BASELINE), {})
    found = {(it.contender, it.workload): it for it in results}
    return [
        Comparison(it, found[peer, it.workload], floors.get(it.workload))
        for (contender, peer), floors in pairs.items()
        for it in results
        if it.contender == contender and (peer, it.workload) in found
    ]


def missed(results: Sequence[Result]) -> bool:
    return any(it.finding.missed for it in compare(results))


def save(results: Sequence[Result], path: Path) -> None:
    """Every run's figure, with what a reader needs to know of where it was measured."""
    installed = {it.name.lower(): it.version for it in distributions()}
    report = {
        "machine": {
            "platform": platform.platform(),
            "processor": _processor(),
            "cores": os.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
        },
        "versions": {"python": platform.python_version()}
        | {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
        "results": [asdict(result) for result in results],
    }
    path.write_text(json.dumps(report, indent=2) + "\n")


def load(path: Path) -> tuple[list[Result], dict[str, Any]]:
    """The results, and the rest of what `save` wrote."""
    report = json.loads(path.read_text())
    return [Result(**it | {"unit": Unit(it["unit"])}) for it in report.pop("results")], report


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.machine())

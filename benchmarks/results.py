"""The figures of a comparison, judged against their floors, as a table or as JSON."""

import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from statistics import median
from typing import Self

import psutil
from rich import box
from rich.table import Column, Table

from benchmarks.contenders.transfer_queue import TransferQueue
from benchmarks.findings import rounded
from benchmarks.workloads.protocols import Unit

BASELINE = TransferQueue.name

# How many times better than the baseline a contender must be, by workload.
FLOORS = {
    "tqasync": {"dense": 5, "mixed": 3, "rollout1": 12, "rollout64": 30, "wake": 4, "backlog": 200},
    "tqasync over http": {"dense": 2},
    "tqasync on redis": {"rollout64": 10},
    "shim": {"kv_dense": 5, "kv_put64": 15, "kv_list": 1.5},
}

PACKAGES = {"tqasync", "transferqueue", "ray", "torch", "tensordict"}


@dataclass(frozen=True)
class Result:
    """One contender on one workload. It has a ratio when the baseline ran beside it."""

    workload: str
    contender: str
    unit: Unit
    runs: list[float]
    median: float
    ratio: float | None
    floor: float | None

    @classmethod
    def compare(cls, workload: str, unit: Unit, figures: dict[str, list[float]]) -> list[Self]:
        """A result for each contender, from the figures of its runs."""
        results = []
        for contender, runs in figures.items():
            ratio = floor = None
            if BASELINE in figures and contender != BASELINE:
                ratio = unit.speedup(median(runs), median(figures[BASELINE]))
                floor = FLOORS.get(contender, {}).get(workload)
            results.append(cls(workload, contender, unit, runs, median(runs), ratio, floor))
        return results

    @property
    def missed(self) -> bool:
        return self.ratio is not None and self.floor is not None and self.ratio < self.floor


def as_table(results: Sequence[Result]) -> Table:
    numbers = (Column(title, justify="right") for title in ("median", "range", "ratio", "floor"))
    table = Table("workload", "contender", *numbers, "", box=box.MARKDOWN)
    for result in results:
        table.add_row(
            result.workload,
            result.contender,
            f"{rounded(result.median)} {result.unit}",
            f"{rounded(min(result.runs))} to {rounded(max(result.runs))}",
            "" if result.ratio is None else f"{rounded(result.ratio)}x",
            "" if result.floor is None else f"{result.floor:,}x",
            "" if result.floor is None else "MISSED" if result.missed else "met",
        )
    return table


def as_json(results: Sequence[Result]) -> str:
    """Every run's figure, with what a reader needs to know of where it was measured."""
    report = {
        "machine": {
            "platform": platform.platform(),
            "cores": os.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
        },
        "versions": {"python": platform.python_version()}
        | {
            found.name: found.version for found in distributions() if found.name.lower() in PACKAGES
        },
        "results": [asdict(result) for result in results],
    }
    return json.dumps(report, indent=2) + "\n"

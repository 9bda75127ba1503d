"""The controller's cost for a rank's step, beside that of another checkout of this project."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.feeds.timing import interleaved, of_runs
from benchmarks.findings import Finding
from benchmarks.scale.ranks import RANKS

MAX_RATIO = 1 / 3

# Each checkout runs its own case, since the simulated ranks must speak its controller's protocol.
PROGRAM = """
import asyncio, gc, sys
from benchmarks.scale import growth, ranks
gc.freeze()
meter = growth.Meter()
asyncio.run(ranks._run(meter, int(sys.argv[1]), 1))
print(*meter.costs[f"a rank's step, {growth.CONTROLLER}", "µs"])
"""


def measure(baseline: Path, size: float, runs: int) -> Finding:
    """Run the case of `ranks` at full size in both checkouts, in turns."""
    ranks = max(round(RANKS * size), 10)
    checkouts = {"ours": Path(__file__).parents[2], "baseline": baseline.resolve()}
    costs = interleaved({name: partial(_cost, at, ranks) for name, at in checkouts.items()}, runs)
    before = of_runs("the baseline", "µs", costs["baseline"])
    what = f"{ranks:,} ranks: a rank's step, beside the baseline"
    return of_runs(what, "µs", costs["ours"], before, at_most=MAX_RATIO)


def _cost(checkout: Path, ranks: int) -> float:
    variables = os.environ | {"PYTHONPATH": str(checkout / "src")}
    command = [sys.executable, "-c", PROGRAM, str(ranks)]
    return float(subprocess.check_output(command, cwd=checkout, env=variables))

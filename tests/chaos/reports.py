"""Runs one scenario or planted bug for the command, and prints what came of it."""

import asyncio
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.chaos.checks.common import deliveries
from tests.chaos.run import run
from tests.chaos.scenarios import SCENARIOS

_MAX_SHOWN = 20


def counted(title, counts):
    return [
        f"{counts.total():7} {title}",
        *(f"{n:14} {name}" for name, n in sorted(counts.items())),
    ]


def summary(history):
    steps = deliveries(history, "samples")
    lost = sum(len(call.given["numbers"]) for call in history.named("clear lost"))
    return [
        *counted("faults", Counter(note["name"] for note in history.noted("fault"))),
        *counted("calls failed", Counter(call.error for call in history.calls if call.error)),
        f"{len(history.calls):7} calls, of which {len(steps)} gave a rank its share of a step",
        *([f"{lost:7} rows were reported lost with a unit, and cleared"] if lost else []),
    ]


def run_scenario(name, seed, faults, patience):
    """Run a scenario and print its report. Returns whether it had no violation."""
    folder, start = Path(tempfile.mkdtemp(prefix=f"tqasync-chaos-{name}-")), time.monotonic()
    print(f"{name}: {faults} faults from seed {seed}, in {folder}", flush=True)
    history = asyncio.run(run(folder, SCENARIOS[name], seed, faults, timeout=patience))
    violations = SCENARIOS[name].checker.check(history)
    lines = [f"{name}:", *summary(history), *map(str, violations[:_MAX_SHOWN])]
    outcome = f"{len(history.noted('fault'))} faults, {len(violations)} violations"
    print(*lines, f"{name}: {outcome}, {time.monotonic() - start:.0f} s", sep="\n", flush=True)
    if not violations:
        shutil.rmtree(folder)
    return not violations


def run_planted(planted, seed):
    """Run a planted bug and print the outcome. Returns whether the checks caught it."""
    with tempfile.TemporaryDirectory(prefix="tqasync-chaos-") as folder:
        found = asyncio.run(planted.violations(Path(folder), seed))
    outcome = f"caught, as {str(found[0])[:200]}" if found else "MISSED"
    print(f"{planted.scenario}: {planted.bug.__name__}: {outcome}", flush=True)
    return bool(found)

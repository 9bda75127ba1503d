"""Kill, pause, cut off and silence the parts of running jobs, and check what their clients saw."""

import argparse
import asyncio
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.chaos.bugs import PLANTED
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


def divide(faults, names):
    """Divide a run's faults among scenarios by their shares. Each gets at least one."""
    total = sum(SCENARIOS[name].share for name in names)
    return {name: -(-faults * SCENARIOS[name].share // total) for name in names}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--faults", type=int, default=3000, help="in all; default: 3000")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--jobs", type=int, default=2, help="quick scenarios at a time; default: 2")
    parser.add_argument("--patience", type=float, default=60, help="seconds that make a hang")
    parser.add_argument("--planted", action="store_true", help="plant bugs, which must be caught")
    options = parser.parse_args()

    # Each scenario has a process of its own, and those that mostly wait run beside the others.
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        busy, waiting = (
            stack.enter_context(ProcessPoolExecutor(size, spawn, max_tasks_per_child=1))
            for size in (options.jobs, len(SCENARIOS))
        )
        outcomes = []
        for name, faults in divide(options.faults, options.scenarios).items():
            submit = (busy if SCENARIOS[name].faults == "quick" else waiting).submit
            if options.planted:
                bugs = [planted for planted in PLANTED if planted.scenario == name]
                outcomes += [submit(run_planted, planted, options.seed) for planted in bugs]
            else:
                outcomes.append(submit(run_scenario, name, options.seed, faults, options.patience))
    if not all(outcome.result() for outcome in outcomes):
        sys.exit(1 if options.planted else "a failed scenario keeps its folder, with history.jsonl")


if __name__ == "__main__":
    main()

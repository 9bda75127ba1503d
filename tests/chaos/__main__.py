"""Kill, pause, cut off and silence the parts of running jobs, and check what their clients saw."""

import argparse
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from tests.chaos.bugs import PLANTED
from tests.chaos.reports import run_planted, run_scenario
from tests.chaos.scenarios import SCENARIOS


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

"""Run fuzz targets one after another, each in a process whose memory is capped."""

import argparse
import faulthandler
import gc
import importlib
import itertools
import multiprocessing
import random
import resource
import sys
import time
import warnings

from tqasync._sizes import parse_size

TARGETS = ("wire", "blob", "checkpoint")
HANG_SECONDS = 120


def fuzz(target, options, current):
    run = importlib.import_module(f"tests.fuzz.{target}").run
    resource.setrlimit(resource.RLIMIT_DATA, (options.memory, options.memory))
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "ComplexHalf support is experimental")  # torch says so once
    faulthandler.enable()
    gc.freeze()
    deadline = time.monotonic() + options.seconds
    for seed in itertools.islice(itertools.count(options.seed), options.cases):
        current.value = seed
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        run(random.Random(seed))
        gc.collect()  # an error's traceback may hold a huge buffer, which the cap counts
        if time.monotonic() > deadline:
            break
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{target}: seeds {options.seed} to {seed} pass, within {peak} MB")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=600, help="for each; default: 600")
    parser.add_argument("--seed", type=int, default=random.randrange(10**12), help="the first")
    parser.add_argument("--cases", type=int, help="stop after so many")
    parser.add_argument("--memory", type=parse_size, default="2GB", help="default: 2GB")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()!r}")

    context, failures = multiprocessing.get_context("fork"), []
    for target in options.targets or TARGETS:
        current = context.RawValue("q", options.seed)  # outlives a crash
        child = context.Process(target=fuzz, args=(target, options, current))
        child.start()
        child.join()
        if child.exitcode:
            failures.append(f"failed: {parser.prog} {target} --seed {current.value} --cases 1")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

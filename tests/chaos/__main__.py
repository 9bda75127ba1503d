"""Kill, pause and cut off the parts of a running pipeline, and check what its clients saw."""

import argparse
import asyncio
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tests.chaos.checker import check
from tests.chaos.run import BACKENDS, run

_MAX_SHOWN = 20


def show_counts(title, counts):
    print(f"{counts.total():7} {title}")
    for name, count in sorted(counts.items()):
        print(f"{count:14} {name}")


def show(history):
    show_counts("faults", Counter(note["name"] for note in history.noted("fault")))
    show_counts("calls failed", Counter(call.error for call in history.calls if call.error))
    for name, title in [("put", "prompts"), ("roll", "samples")]:
        rows = sum(len(call.given["rows"]) for call in history.named(name) if call.succeeded)
        print(f"{rows:7} {title} were acknowledged")
    trained = Counter(n for call in history.named("samples") for n, _ in call.got.get("rows", ()))
    print(f"{len(trained):7} samples reached a rank, in {trained.total()} deliveries")


def show_progress(total, count):
    if sys.stderr.isatty():
        print(f"{count} of {total} faults", end="\r", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--faults", type=int, default=1000, help="in all; default: 1000")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--patience", type=float, default=60, help="seconds that make a hang")
    options = parser.parse_args()

    failed, faults = False, -(-options.faults // len(options.backends))
    for backend in options.backends:
        folder, start = Path(tempfile.mkdtemp(prefix="tqasync-chaos-")), time.monotonic()
        print(f"{backend}: {faults} faults from seed {options.seed}, in {folder}", flush=True)
        settings = {"timeout": options.patience, "progress": partial(show_progress, faults)}
        history = asyncio.run(run(folder, backend, options.seed, faults, **settings))
        show(history)
        violations = check(history)
        print(*violations[:_MAX_SHOWN], sep="\n", end="\n" * bool(violations))
        print(
            f"{backend}: {len(violations)} violations, {time.monotonic() - start:.0f} s", flush=True
        )
        if violations:
            failed = True
        else:
            shutil.rmtree(folder)
    sys.exit("a failed run keeps its folder, with history.jsonl" if failed else None)


if __name__ == "__main__":
    main()

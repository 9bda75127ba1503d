"""The command line of `python -m benchmarks.soak`: starts the load's processes, and reports."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import tqasync
from benchmarks import soak
from benchmarks.controller import serve
from benchmarks.findings import Finding, report
from benchmarks.soak import lifetimes, pipeline, processes
from benchmarks.soak.leaks import Monitor
from benchmarks.soak.pacing import TIMEOUT_S, Tally
from benchmarks.worker import Worker, gather

CAPACITY = 32 << 20  # of each arena, so that both are in use and short of memory
RANKS = [f"rank {rank}" for rank in range(pipeline.RANKS)]
PARTS = ("producer", "stage", "loader", "short-lived", "mixed", "repeated", *RANKS)


def measure(seconds: float, samples_file: Path | None) -> list[Finding]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        flags = ("--state-dir", str(folder / "state"), "--capacity", str(CAPACITY))
        last = stack.enter_context(ExitStack())  # a unit that leaves first causes a warning
        controller = stack.enter_context(serve(*flags))
        pids = {
            "controller": controller.pid,
            "unit": last.enter_context(_unit(controller.address)),
        }
        arenas = {f"the {name}'s arena": pid for name, pid in pids.items()}
        # Left to adapt, glibc keeps some tens of MB of the clients' own freed tensors at random.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 << 10)
        connect = partial(processes.connect, controller.address)
        workers = {name: stack.enter_context(Worker(name, connect)) for name in PARTS}
        gather(*(worker.start(pipeline.declare) for worker in workers.values()))
        pids |= {name: worker.pid for name, worker in workers.items()}

        print(f"running for {seconds / 60:g} minutes", file=sys.stderr)
        started, prompts = time.monotonic(), pipeline.Prompts(seconds)
        monitor, stop = Monitor(pids, arenas, started, until := started + seconds), Event()
        sampling = stack.enter_context(ThreadPoolExecutor(1)).submit(monitor.run, stop)
        stack.callback(stop.set)
        (rollouts, large), (scored, viewed), loaded, clients, mixed, repeats, *trained = gather(
            workers["producer"].start(processes.produce, until, prompts),
            workers["stage"].start(processes.stage),
            workers["loader"].start(pipeline.load),
            workers["short-lived"].start(processes.churn, until, folder / "checkpoint"),
            workers["mixed"].start(lifetimes.replace_rows, until),
            workers["repeated"].start(processes.repeat, until),
            *(workers[name].start(pipeline.train, rank) for rank, name in enumerate(RANKS)),
            timeout=seconds + 5 * TIMEOUT_S,
        )
        sampling.result()
        status = workers["short-lived"].call(tqasync.Queue.status)
    if samples_file:
        monitor.save(samples_file)
    return [
        *monitor.findings(most_resident=2 * CAPACITY),
        _arrivals("the updating stage", rollouts, scored),
        _arrivals("the ranks", rollouts, sum(trained, Tally())),
        _arrivals("the reader of views", large, viewed),
        _arrivals("the loader", prompts.tally(), loaded),
        _arrivals("the rows of mixed sizes and lifetimes", *mixed),
        *(
            Finding(f"{what} that finished", count, "", at_least=1)
            for what, count in zip(("epochs", "feeds", "passes"), repeats, strict=True)
        ),
        Finding("clients and partitions that came and went", clients, "", at_least=1),
        Finding("bytes that the queue holds at the end", status.bytes, "", at_most=0),
    ]


@contextmanager
def _unit(address: str) -> Iterator[int]:
    command = [sys.executable, "-m", "tqasync", "unit", "--capacity", str(CAPACITY)]
    with subprocess.Popen(command, env=os.environ | {"TQASYNC_ADDRESS": address}) as process:
        try:
            yield process.pid
        finally:
            process.terminate()


def _arrivals(reader: str, sent: Tally, received: Tally) -> Finding:
    """Compare what was sent and received. Checksums that differ count as one wrong row."""
    wrong = abs(sent.rows - received.rows) or int(sent != received)
    detail = f"{received.rows:,} of {sent.rows:,} arrived"
    return Finding(f"{reader}: rows lost, repeated or changed", wrong, "", detail, at_most=0)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=soak.__doc__)
    parser.add_argument("--minutes", type=float, default=45, help="how long to run (default: 45)")
    parser.add_argument("--samples", type=Path, metavar="FILE", help="write every sample as CSV")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()
    if not 0.5 <= options.minutes <= 7 * 24 * 60:
        parser.error("--minutes must be between 0.5 and a week")
    return report(measure(60 * options.minutes, options.samples), check=options.check)


if __name__ == "__main__":
    sys.exit(main())

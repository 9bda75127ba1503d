"""Run the same programs and the same random calls on TransferQueue and on the shim, and compare.

Each package gets a Ray cluster of its own, whose processes import it from the given folder.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.integrations.transfer_queue.compat.observing import WIDENED
from tests.integrations.transfer_queue.compat.sequences import names
from tests.servers.ray import ROOT, run_ray_cluster

HERE = Path(__file__).parent
PROGRAMS = HERE.parent / "programs"
RECORDED = HERE / "recorded.json"


def observe(folder: Path, sequences: list[str], programs: bool) -> dict:
    with run_ray_cluster(folder.resolve()) as cluster, tempfile.TemporaryDirectory() as scratch:
        cluster.run(HERE / "player.py", output := Path(scratch, "seen.json"), *sequences)
        seen = json.loads(output.read_text())
        if programs:
            # With more than one worker, the original repeats rows.
            for program in (["tour.py"], ["streaming.py", "1"]):
                printed = cluster.run(PROGRAMS / program[0], *program[1:])
                seen[program[0]] = printed.splitlines()
    return seen


def main() -> int:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("original", type=Path, help="the folder that holds TransferQueue 0.1.11")
    parser.add_argument("shim", type=Path, nargs="?", default=ROOT / "shim")
    parser.add_argument("--seeds", type=int, default=30, help="sequences of each kind")
    parser.add_argument("--no-programs", action="store_true")
    parser.add_argument("--record", action="store_true", help=f"renew {RECORDED.name}")
    options = parser.parse_args()
    theirs, ours = (
        observe(folder, names(options.seeds), not options.no_programs)
        for folder in (options.original, options.shim)
    )
    if theirs.pop("package").startswith("tqasync") or not ours.pop("package").startswith("tqasync"):
        parser.error("the first folder must hold the original, and the second the shim")
    if options.record:
        RECORDED.write_text(json.dumps({name: theirs[name] for name in names(1)}) + "\n")

    for name in names(options.seeds):
        for expected, got in zip(theirs[name], ours[name], strict=False):
            if got[1] == WIDENED:
                expected[1] = WIDENED
    differing = [name for name in theirs if theirs[name] != ours[name]]
    for name in differing:
        pairs = zip([*theirs[name], None], [*ours[name], None], strict=False)
        step, expected, got = next((n, a, b) for n, (a, b) in enumerate(pairs) if a != b)
        print(f"{name}, step {step}:\n  TransferQueue: {expected}\n  tqasync:       {got}")
    calls = sum(map(len, theirs.values()))
    print(f"{len(differing)} of {len(theirs)} sequences differ, in {calls} observations")
    return int(bool(differing))


sys.exit(main())

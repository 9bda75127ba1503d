"""Plays sequences against whichever `transfer_queue` it finds, and writes what it saw to a file."""

import json
import sys
import tempfile
from pathlib import Path

import ray
import transfer_queue as tq

from tests.integrations.transfer_queue.compat.sequences import play

if __name__ == "__main__":
    output, *names = sys.argv[1:]
    ray.init(log_to_driver=False)
    tq.init({"controller": {"polling_mode": True}})
    with tempfile.TemporaryDirectory() as folder:
        tq.save_checkpoint(empty := Path(folder, "empty"))
        seen = {"package": tq.init.__module__}
        for name in names:
            tq.load_checkpoint(empty)
            seen[name] = play(tq, name)
    tq.close()
    Path(output).write_text(json.dumps(seen))

"""Two ranks that all-reduce with gloo at every step, until one of them skips it and stays away.

Run with the queue's address and a file for the ranks to meet in. It ends with its standard input.
"""

import multiprocessing
import sys
import threading

import torch
import torch.distributed as dist

import tqasync

LAST_STEP = 9


def train(index, address, meeting_file):
    dist.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=index, world_size=2)
    options = {"task": "update", "fields": ["x"], "batch_size": 2, "rank": tqasync.Rank(index, 2)}
    with tqasync.sync.connect(address) as tq:
        for batch, meta in tq.stream("train", **options):
            if (index, meta.step) == (1, LAST_STEP):
                threading.Event().wait()
            dist.all_reduce(torch.sum(batch["x"]))


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    for index in range(2):
        fork.Process(target=train, args=(index, *sys.argv[1:]), daemon=True).start()
    sys.stdin.read()

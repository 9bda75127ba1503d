"""Prepares a worker process, of a loader or of a feed, before it runs the user's code."""

import gc
import random
import signal

import numpy as np
import torch


def detach_from_parent() -> None:
    """Leave Ctrl-C, and the objects that a fork inherits, to the parent process."""
    gc.freeze()  # a collection would copy them, and freeing a CUDA tensor would abort the process
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def init_worker(seed: int) -> None:
    """Keep torch to one thread, and seed the generators of the CPU and of every GPU."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)  # a GPU's is seeded when it is first used
    random.seed(seed)
    np.random.seed(seed % 2**32)

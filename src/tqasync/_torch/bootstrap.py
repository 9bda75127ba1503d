"""Chooses how a worker process starts, and prepares it before it runs the user's code."""

import gc
import multiprocessing
import random
import signal
from multiprocessing.context import BaseContext

import numpy as np
import torch


def process_context(start_method: str | None) -> BaseContext:
    """Return the context of a start method. None is the program's, or else the platform's default.

    `get_context(None)` would fix that default, so that a later `set_start_method` raises.
    """
    method = start_method or multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(method or multiprocessing.get_all_start_methods()[0])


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

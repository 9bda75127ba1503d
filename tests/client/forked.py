"""Children for tests that kill processes. Forking spares them the import of torch."""

import gc
import multiprocessing
import signal
from contextlib import contextmanager

import psutil

FORK = multiprocessing.get_context("fork")


def _run(work, *arguments):
    # A fork empties fsspec's cache. Collecting an S3 client would then take its sockets out of the
    # epoll that the parent shares, and the parent's next write would never see its answer.
    gc.freeze()
    work(*arguments)


class Child:
    def __init__(self, work, arguments):
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=_run, args=(work, theirs, *arguments))
        with theirs:
            self.process.start()

    def hear(self):
        return self.pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()


@contextmanager
def child(work, *arguments):
    """Run `work(pipe, *arguments)` in a process, which gets `kill -9` when the block is left."""
    started = Child(work, arguments)
    try:
        yield started
    finally:
        started.kill()
        started.pipe.close()


def say_and_hang(pipe, message):
    pipe.send(message)
    while True:
        signal.pause()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

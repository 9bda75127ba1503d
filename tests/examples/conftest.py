import os
import runpy
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def examples():
    return Path(__file__).parents[2] / "examples"


@pytest.fixture
def load(examples, monkeypatch):
    """Gives the names that an example defines, without running it."""
    monkeypatch.syspath_prepend(examples)
    return lambda name: runpy.run_path(str(examples / name))


@pytest.fixture
def python(tmp_path):
    """Starts Python as a terminal does, in a process group of its own.

    Every descendant inherits the output pipes, so `communicate` returns only once all are gone.
    """

    def kill(process):
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def start(*arguments, **variables):
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(kill, process)
        return process

    # A handler, unlike the "ignore" of a background job, gives children the default for Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, handler)
        yield start


@pytest.fixture
def output_of(python):
    """Runs Python to a successful end, and gives the lines that it printed."""

    def run(*arguments, **variables):
        process = python(*arguments, **variables)
        output, errors = process.communicate()
        assert process.returncode == 0, output + errors
        return output.splitlines()

    return run


@pytest.fixture
def torchrun(output_of, examples):
    """Runs an example on two ranks."""
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return lambda name: output_of(*command, "--nproc-per-node=2", examples / name, **loopback)


@pytest.fixture
def rerun(output_of, examples):
    """Runs an example in each of these ways, which reruns.py explains."""
    runner = Path(__file__).with_name("reruns.py")
    # As under torchrun: ranks that each took a thread for every core would spin against each other.
    return lambda name, *runs: output_of(runner, examples / name, *runs, OMP_NUM_THREADS="1")

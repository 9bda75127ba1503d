"""Runs programs of job.py on two ranks, and puts their results together."""

import os
import subprocess
import sys

import torch

from tests.frameworks.transformers import pieces


def run_on_two_ranks(folder, *programs):
    """Return the job's output. Its last program must be one that is killed."""
    torchrun = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    job = "tests.frameworks.transformers.job"
    command = [sys.executable, "-m", *torchrun.split(), "-m", job, folder, *programs]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(command, env=variables, stdout=output, stderr=output) as agent,
    ):
        try:
            agent.wait()
        finally:
            agent.terminate()  # unlike a kill, this stops its ranks too
    text = (folder / "output").read_text()
    assert "SIGKILL" in text, text
    return text


def results(folder):
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


def documents_by_step(*records):
    """Each step's documents on all ranks. One that is repeated as padding counts once."""
    return {step: sorted({n for each in records for n in each[step]}) for step in records[0]}


def assert_resumes_as_unbroken(killed_folder, unbroken, args):
    """Resume a job of two ranks, which was killed after step 12 of 16, in this one process."""
    expected = documents_by_step(unbroken.recorder.steps)
    before = documents_by_step(*(result["steps"] for result in results(killed_folder)))
    assert before == {step: expected[step] for step in range(12)}

    resumed = pieces.train_on_shard(args, True)
    after = documents_by_step(resumed.recorder.steps)
    assert after == {step: expected[step] for step in range(10, 16)}
    # These weights have the padding of the first epoch's last step in them, if it had any effect.
    pieces.assert_same_weights(resumed.model.state_dict(), pieces.weights_after(expected.values()))


def assert_stream_was_trained_on_once(folder):
    first, second = results(folder)
    steps = documents_by_step(first["steps"], second["steps"]).values()
    assert [n for step in steps for n in step] == list(range(113))
    assert first["rows_left"] == 0
    pieces.assert_same_weights(second["weights"], pieces.weights_after(steps, max_steps=20))

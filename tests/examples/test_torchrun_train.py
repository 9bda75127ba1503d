import sys

import pytest

pytestmark = pytest.mark.example


def test_two_ranks_fit_the_line_on_every_row(output_of, examples):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    lines = output_of(
        *torchrun,
        "--nproc-per-node=2",
        examples / "torchrun_train.py",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    assert lines[-1] == "fitted y = 3.00 x + 1.00 on 1001 rows"

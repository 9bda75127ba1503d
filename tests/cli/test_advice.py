"""A command's advice names its flags, and following it succeeds."""

import os
import socket
import sys

import pytest
import trustme

import tqasync
from tests.client.forked import child
from tqasync.cli import main

# The flags that `serve` refuses, its advice, and flags that follow that.
SERVE = [
    ("--capacity much", "--capacity (or TQASYNC_CAPACITY)", "--capacity 64MB"),
    ("--spill-capacity 1GB", "set --spill to a URL", "--spill-capacity 1GB --spill file://{at}/a"),
    ("--storage a --spill b", "leave out --spill, or --storage", "--storage a"),
    ("--spill memory://", "--spill must be outside memory: give a path", "--spill a"),
    ("--storage a:b", "start a folder's name with './'", "--storage ./a:b"),
    ("--storage tape://a", "use one of", "--storage memory://"),
    ("--tls-key key.pem", "set --tls-cert too", "--tls-key key.pem --tls-cert cert.pem"),
    (
        "--tls-cert key.pem --tls-key cert.pem",
        "with --tls-key=cert.pem",
        "--tls-cert cert.pem --tls-key key.pem",
    ),
    ("--port {taken}", "choose another host or port", "--port 0"),
]


def run_command(pipe, folder, arguments):
    os.chdir(folder)
    sys.argv[1:] = arguments.split()
    sys.stdout = sys.stderr = os.fdopen(pipe.fileno(), "w", buffering=1, closefd=False)
    main()


@pytest.fixture
def outcome(tmp_path):
    """Runs a command in a new folder. Gives its first line, and then stops it."""

    def run(arguments):
        with (
            child(run_command, tmp_path, arguments) as command,
            os.fdopen(command.pipe.fileno(), closefd=False) as output,
        ):
            return output.readline()

    return run


@pytest.mark.parametrize(("refused", "advice", "followed"), SERVE)
def test_serve_starts_once_its_advice_is_followed(outcome, tmp_path, refused, advice, followed):
    certificate = trustme.CA().issue_cert("localhost")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert advice in outcome(f"serve {refused.format(taken=listener.getsockname()[1])}")
    assert outcome(f"serve {followed.format(at=tmp_path)}").startswith("serving ")


def test_serve_says_how_to_go_on_from_a_state_folder_or_a_checkpoint(outcome, tmp_path):
    with tqasync.sync.open(tmp_path / "blobs", state_dir=tmp_path / "state_dir") as tq:
        tq.put("p", {"x": [list(range(1000))]})
        tq.checkpoint(tmp_path / "saved")
        assert "is using --state-dir" in outcome("serve --state-dir state_dir")
    line = outcome("serve --state-dir state_dir --restore saved")
    assert f"--state-dir {tmp_path}/state_dir has" in line
    assert "leave out --restore to go on, or give an empty --state-dir" in line
    assert "leave out --storage and --spill" in outcome("serve --state-dir state_dir --storage new")
    assert "raise --capacity" in outcome("serve --restore saved --capacity 1KB")
    for followed in ("--state-dir state_dir", "--state-dir new --restore saved --capacity 1MB"):
        assert outcome(f"serve {followed}").startswith("serving ")


@pytest.mark.parametrize(
    ("command", "success"),
    [("status", "has no partition yet"), ("unit", "unit "), ("checkpoint saved", "")],
)
def test_a_command_says_how_to_give_the_address(outcome, command, success):
    with tqasync.sync.open(capacity="1MB") as tq:
        assert "give the controller's as --address" in outcome(command)
        assert "looks like tq://TOKEN@host:port" in outcome(f"{command} --address here")
        wrong = tq.address.replace("@", "x@")
        assert "use its whole address" in outcome(f"{command} --address {wrong}")
        line = outcome(f"{command} --address {tq.address}")
    assert success in line
    assert not line.startswith("tqasync:")

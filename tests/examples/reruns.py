"""Runs an example several times, and pays for its imports once: reruns.py EXAMPLE RUN...

A run is a number of ranks and the example's arguments, in one string. Ranks are forked with the
environment that torchrun gives them. After each run's own output comes a line of exit codes.
"""

import multiprocessing
import os
import runpy
import socket
import sys

import torch._dynamo  # noqa: F401 - which an optimizer would import in every child
from torch.distributed import TCPStore

import tqasync


def rank_main(main, arguments, rank, ranks, port):
    if ranks > 1:
        os.environ.update(
            dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)),
            GROUP_RANK="0",
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            TORCHELASTIC_RUN_ID="test",
            TORCHELASTIC_USE_AGENT_STORE="True",
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        )
    sys.argv[1:] = arguments
    main()


def run(main, ranks, arguments):
    listener = socket.create_server(("127.0.0.1", 0))
    fork, port = multiprocessing.get_context("fork"), listener.getsockname()[1]
    children = [
        fork.Process(target=rank_main, args=(main, arguments, rank, ranks, port))
        for rank in range(ranks)
    ]
    for child in children:
        child.start()
    # Only now: the store's thread looks up each client's name, and a child that is forked meanwhile
    # inherits the resolver's lock, which nothing there releases.
    _store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    for child in children:
        child.join()
    print("exit", *(child.exitcode for child in children), flush=True)


if __name__ == "__main__":
    example, *runs = sys.argv[1:]
    _ = tqasync.StreamingDataLoader, tqasync.sync.open
    main = runpy.run_path(example)["main"]
    for ranks, *arguments in map(str.split, runs):
        run(main, int(ranks), arguments)

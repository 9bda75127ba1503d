"""What several commands share: the address option, logging, and stopping on a signal."""

import asyncio
import logging
import signal
from typing import Annotated

from typer import Option

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

AddressOption = Annotated[
    str | None,
    Option(
        help="The controller's address. Other users can read a flag, so prefer the variable.",
        show_default="TQASYNC_ADDRESS",
    ),
]


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")


def cancel_on_signal() -> list[int]:
    """Let SIGINT and SIGTERM cancel the running task. Returns a list that records them."""
    task, received = asyncio.current_task(), list[int]()
    assert task

    def cancel(number: int) -> None:
        received.append(number)
        task.cancel()

    for number in STOP_SIGNALS:
        task.get_loop().add_signal_handler(number, cancel, number)
    return received

"""What several commands share: the address option, messages, and stopping on a signal."""

import asyncio
import inspect
import logging
import re
import signal
from collections.abc import Callable
from typing import Annotated

from typer import Option

from tqasync._settings import Settings

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# A message names a setting in backticks, by a word with an underscore, or before its variable.
_SETTING = re.compile(
    r"`(?P<quoted>\w+)(?:=True)?`"
    r"|(?<!\S)(?P<plain>[a-z]+_[a-z_]+(?=[ ,:=]|$)|\w+(?= \(or TQASYNC_))"
)

AddressOption = Annotated[
    str | None,
    Option(
        help="The controller's address. Other users can read a flag, so prefer the variable.",
        show_default="TQASYNC_ADDRESS",
    ),
]


def with_flags(message: str, command: Callable[..., None]) -> str:
    """Reword a message of the library, so that it names the command's flags for its settings."""
    own = inspect.signature(command).parameters

    def flag(match: re.Match[str]) -> str:
        name = match["quoted"] or match["plain"]
        is_setting = match["quoted"] or name in Settings.model_fields  # and not a user's own word
        return f"--{name.replace('_', '-')}" if is_setting and name in own else match[0]

    return _SETTING.sub(flag, message)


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

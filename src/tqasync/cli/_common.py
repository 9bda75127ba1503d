"""What several commands share: the address options, messages, and stopping on a signal."""

import asyncio
import inspect
import logging
import re
import signal
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated

from typer import Option

from tqasync._formatting import abbreviate
from tqasync._net.address import Address
from tqasync._settings import Settings
from tqasync.errors import ConfigError, Disconnected, NotFound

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
AddressFileOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="Read the address from this file, as `serve` writes it."),
]


def given_address(address: str | None, file: Path | None) -> str | None:
    """The address that either flag gives. With None, TQASYNC_ADDRESS applies."""
    if file is None:
        return address
    if address is not None:
        raise ConfigError("give --address or --address-file, and not both")
    try:
        text = file.read_text("utf-8-sig", errors="replace").strip()
        Address.parse(text)
    except FileNotFoundError:
        raise Disconnected(
            f"there is no address file {file}: `tqasync serve` writes it once it is ready, and "
            "removes it when it stops"
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot read the address file {file}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{file} holds no address: {error}") from None
    return text


def no_partition(name: str, partitions: Collection[str]) -> NotFound:
    known = abbreviate(map(repr, partitions), len(partitions)) or "none"
    return NotFound(f"there is no partition {name!r}; the queue has {known}")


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

"""`tqasync status` and `tqasync top`: show the status of a running queue."""

import asyncio
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Annotated

import aiohttp
import msgspec
from typer import Option

from tqasync._net import http
from tqasync._net.address import Address
from tqasync._net.websocket import no_controller, token_refused
from tqasync._settings import Settings
from tqasync.cli._common import AddressOption, cancel_on_signal
from tqasync.errors import Disconnected, Error, Unauthorized
from tqasync.status import Status

if TYPE_CHECKING:
    from rich.console import RenderableType

_HISTORY_MIN_WIDTH = 96  # columns


def status(
    address: AddressOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole snapshot as JSON.")] = False,
) -> None:
    """Show what a queue holds, and what holds it up."""
    settings = Settings.load(address=address)

    async def fetch() -> Status:
        async with http.open_session(settings.connect_timeout) as session:
            return await _fetch(session, settings, "/status")

    snapshot = asyncio.run(fetch())
    if as_json:
        print(json.dumps(msgspec.to_builtins(snapshot), indent=2))
    elif sys.stdout.isatty():
        from rich.console import Console

        Console().print(snapshot)
    else:
        print(snapshot)


def top(
    address: AddressOption = None,
    interval: Annotated[float, Option(min=0.01, metavar="SECONDS", help="Between updates.")] = 1.0,
) -> None:
    """Watch a queue live, until q or Ctrl-C. It outlasts a restart of the controller."""
    asyncio.run(_watch(Settings.load(address=address), interval))


async def _fetch(session: aiohttp.ClientSession, settings: Settings, path: str) -> Status:
    address = settings.controller()
    try:
        async with (
            asyncio.timeout(settings.connect_timeout),
            session.get(address.url(path), **http.credentials(address)) as response,
        ):
            if response.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                raise Error(await response.text())
            if response.status != http.STATUSES[Unauthorized]:
                return msgspec.json.decode(await response.read(), type=Status)
    except http.CERTIFICATE_ERRORS:
        raise http.certificate_error(address) from None
    except (aiohttp.ClientError, OSError, msgspec.DecodeError):
        raise no_controller(address) from None
    raise token_refused(address)


async def _watch(settings: Settings, interval: float) -> None:
    address, task = settings.controller(), asyncio.current_task()
    assert task is not None
    cancel_on_signal()
    with suppress(asyncio.CancelledError), _screen(on_quit=task.cancel) as show:
        async with http.open_session(settings.connect_timeout) as session:
            last_seen: str | None = None
            while True:
                try:
                    wide = shutil.get_terminal_size().columns >= _HISTORY_MIN_WIDTH
                    path = "/status?history" if wide else "/status"
                    result: Status | Error = await _fetch(session, settings, path)
                    last_seen = time.strftime("%X")
                except Error as error:
                    if last_seen is None and isinstance(error, Unauthorized):
                        raise
                    result = error
                show(_render_frame(address, result, last_seen))
                await asyncio.sleep(interval)


def _render_frame(
    address: Address, result: Status | Error, last_seen: str | None
) -> "RenderableType":
    from rich.console import Group
    from rich.table import Table

    from tqasync.status._terminal import plain

    title = Table.grid("", "", expand=True)
    title.columns[1].justify = "right"
    title.add_row(
        plain("tqasync", "bold") + plain(f"  {address.endpoint}", "not bold dim"),
        plain(f"{time.strftime('%X')} · q quits", "dim"),
    )
    if isinstance(result, Status):
        return Group(title, "", result)
    notice = Table.grid(padding=(0, 1))
    if not isinstance(result, Disconnected | Unauthorized):
        summary = "the controller has no snapshot to give"
    elif last_seen:
        summary = f"lost the controller, last seen at {last_seen}"
    else:
        summary = "waiting for the controller"
    notice.add_row(plain("▲", "red"), plain(summary, "bold"))
    notice.add_row("", plain(result))
    return Group(title, "", notice)


@contextmanager
def _screen(on_quit: Callable[[], object]) -> Iterator[Callable[["RenderableType"], None]]:
    """Yield a function that shows a frame: in place on a terminal, and else below the last one."""
    from rich.console import Console
    from rich.live import Live

    if not sys.stdout.isatty():
        console = Console(width=120)
        yield lambda frame: console.print(frame, "")
        return
    with ExitStack() as stack:
        live = stack.enter_context(Live(screen=True, auto_refresh=False))
        if sys.stdin.isatty():
            stack.enter_context(_keyboard(on_quit))
        yield lambda frame: live.update(frame, refresh=True)


@contextmanager
def _keyboard(on_quit: Callable[[], object]) -> Iterator[None]:
    """Call `on_quit` when the user presses q, or the input closes."""
    import termios
    import tty

    keys, loop = sys.stdin.fileno(), asyncio.get_running_loop()

    def read() -> None:
        if b"q" in (os.read(keys, 64).lower() or b"q"):
            on_quit()

    mode = termios.tcgetattr(keys)
    tty.setcbreak(keys)
    loop.add_reader(keys, read)
    try:
        yield
    finally:
        loop.remove_reader(keys)
        termios.tcsetattr(keys, termios.TCSADRAIN, mode)

"""`tqasync status`, `top` and `peek`: show the status and the rows of a running queue."""

import asyncio
import json
import os
import reprlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Annotated, Any

import aiohttp
import msgspec
from typer import Argument, Option

import tqasync
from tqasync._formatting import show_count
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._schema import dotted, field_name
from tqasync._settings import Settings
from tqasync.cli._common import (
    AddressFileOption,
    AddressOption,
    cancel_on_signal,
    given_address,
    no_partition,
    with_flags,
)
from tqasync.errors import Disconnected, Error, NotFound, Unauthorized
from tqasync.status import Status

if TYPE_CHECKING:
    from rich.console import RenderableType

_HISTORY_MIN_WIDTH = 96  # columns
_PEEK_VALUES = 6
_PEEK_ATTEMPTS = 5


def status(
    address: AddressOption = None,
    address_file: AddressFileOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole snapshot as JSON.")] = False,
) -> None:
    """Show what a queue holds, and what holds it up."""
    settings = Settings.load(address=given_address(address, address_file))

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
    address_file: AddressFileOption = None,
    interval: Annotated[float, Option(min=0.01, metavar="SECONDS", help="Between updates.")] = 1.0,
) -> None:
    """Watch a queue live, until q or Ctrl-C. It outlasts a restart of the controller."""
    asyncio.run(
        _watch(lambda: Settings.load(address=given_address(address, address_file)), interval)
    )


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
        raise http.no_controller(address) from None
    raise http.token_refused(address)


async def _watch(load: Callable[[], Settings], interval: float) -> None:
    """Show frames until cancelled. Each loads the address, which a restart may have changed."""
    with suppress(Disconnected):  # an address file may be still to come
        load().controller()
    address, task = None, asyncio.current_task()
    assert task is not None
    cancel_on_signal()
    with suppress(asyncio.CancelledError), _screen(on_quit=task.cancel) as show:
        async with http.open_session(Settings.load().connect_timeout) as session:
            last_seen: str | None = None
            while True:
                try:
                    settings = load()
                    address = settings.controller()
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
    address: Address | None, result: Status | Error, last_seen: str | None
) -> "RenderableType":
    from rich.console import Group
    from rich.table import Table

    from tqasync.status._terminal import plain

    title = Table.grid("", "", expand=True)
    title.columns[1].justify = "right"
    title.add_row(
        plain("tqasync", "bold")
        + plain(f"  {address.endpoint if address else ''}", "not bold dim"),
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
    keyboard = _keyboard(on_quit) if sys.stdin.isatty() else nullcontext()
    with Live(screen=True, auto_refresh=False) as live, keyboard:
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


def peek(
    partition: Annotated[str, Argument(help="The partition to look into.")],
    rows: Annotated[int, Option("--rows", "-n", min=1, help="How many of the oldest rows.")] = 3,
    key: Annotated[list[str] | None, Option(help="Show this row instead. Repeatable.")] = None,
    address: AddressOption = None,
    address_file: AddressFileOption = None,
    allow_pickle: Annotated[
        bool | None, Option(help="Load pickled values, which can run code.", show_default="off")
    ] = None,
) -> None:
    """Show a few rows with their shapes, values and tags. It consumes nothing."""
    from rich.console import Console

    address = given_address(address, address_file)
    Settings.load(address=address).controller()  # a mistake need not wait for torch to load
    shown = asyncio.run(_render_rows(address, allow_pickle, partition, rows, key))
    Console(width=None if sys.stdout.isatty() else 120).print(*shown, sep="\n")


async def _render_rows(
    address: str | None, allow_pickle: bool | None, name: str, rows: int, keys: list[str] | None
) -> list["RenderableType"]:
    from tqasync.status._terminal import plain

    # `tqasync.connect` loads torch on first use, so importing this module does not.
    async with tqasync.connect(address, allow_pickle=allow_pickle) as tq:
        partitions = (await tq.status()).partitions
        if name not in partitions:
            raise no_partition(name, partitions)
        for _ in range(_PEEK_ATTEMPTS):  # consumers may free the oldest rows before they are read
            meta = await tq.find(name, keys=keys, limit=None if keys else rows)
            read = await asyncio.gather(*(_render_row(tq, meta[row]) for row in range(len(meta))))
            if all(read):
                break
    shown = list(filter(None, read))
    held = show_count(max(partitions[name].rows, len(shown)), "row")
    return [plain(name, "bold") + plain(f"  {len(shown)} of {held}", "not bold dim"), *shown]


async def _render_row(tq: "tqasync.Queue", meta: "tqasync.BatchMeta") -> "RenderableType | None":
    """One row's fields and tags, or None if the row has been freed."""
    from rich.console import Group
    from rich.table import Column, Table

    from tqasync.status._terminal import plain

    grid = Table.grid(Column(no_wrap=True, max_width=26), Column(no_wrap=True), "", padding=(0, 2))
    try:
        batch = await tq.get(meta)
        for key in batch.keys(include_nested=True, leaves_only=True, is_leaf=_is_field):
            kind, value = _describe(batch[key][0])
            grid.add_row(plain(f"  {dotted(field_name(key))}"), plain(kind, "dim"), plain(value))
    except NotFound:
        return None
    except Error as error:
        advice = with_flags(str(error), peek)
        grid.add_row(plain("  fields"), plain("unread", "dim"), plain(advice, "yellow"))
    for tag, value in meta.tags[0].items():
        grid.add_row(plain(f"  {tag}"), plain("tag", "dim"), plain(_short_repr(value)))
    labels = {"key": meta.keys[0], "group": meta.groups[0], "version": meta.versions[0] or None}
    details = " · ".join(
        f"{label} {value!r}" for label, value in labels.items() if value is not None
    )
    return Group(
        "", plain(f"id {meta.ids[0]}", "blue") + plain(f"  {details}", "default dim"), grid
    )


def _is_field(kind: type) -> bool:
    return kind.__name__ != "TensorDict"


def _describe(value: Any) -> tuple[str, str]:
    """A value's type and shape, and how it starts."""
    if not hasattr(value, "untyped_storage"):  # no tensor
        return type(value).__name__, _short_repr(value)
    kind = str(value.dtype).removeprefix("torch.")
    first = value.flatten()[:_PEEK_VALUES].tolist()
    numbers = ", ".join(f"{n:.4g}" if isinstance(n, float | complex) else str(n) for n in first)
    more = ", …" if value.numel() > _PEEK_VALUES else ""
    return (f"{kind} {list(value.shape)}", f"[{numbers}{more}]") if value.ndim else (kind, numbers)


def _short_repr(value: object) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 160
    return short.repr(value)

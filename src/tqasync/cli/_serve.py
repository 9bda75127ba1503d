"""The commands that operate a queue: `serve`, `unit`, `checkpoint` and `delete`."""

import asyncio
import atexit
import gc
import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tqasync import _wire as wire
from tqasync._client.checkpoints import CheckpointClient, restore_at_start
from tqasync._client.connection import Connection
from tqasync._formatting import show_count
from tqasync._net.address import Address
from tqasync._server.malloc import trimming_malloc
from tqasync._server.service import run_service
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings
from tqasync._sizes import show_size
from tqasync.cli._common import (
    STOP_SIGNALS,
    AddressFileOption,
    AddressOption,
    given_address,
    log_to_stderr,
    no_partition,
)
from tqasync.errors import ConfigError, Disconnected

PortOption = Annotated[int | None, Option(help="Listen on this port.", show_default="any")]
AdvertiseHostOption = Annotated[
    str | None, Option(help="The name by which clients reach this host.")
]
SharedMemoryOption = Annotated[
    bool | None, Option(help="Share the arena with this host.", show_default="on")
]
TlsCertOption = Annotated[
    Path | None, Option(metavar="FILE", help="Serve with TLS, and this PEM certificate.")
]
TlsKeyOption = Annotated[
    Path | None, Option(metavar="FILE", help="Its key.", show_default="in the same file")
]

_DUPLICATE_SECONDS = 1.0  # some supervisors send one signal twice: to the process, and to its group


class Signals:
    """Turns the first SIGINT or SIGTERM into a clean stop. A later one ends the process at once.

    Until the program calls `wait` it is starting, and a signal cancels that.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._starting = asyncio.current_task()
        self._received: asyncio.Future[str] = self._loop.create_future()
        for number in STOP_SIGNALS:
            self._loop.add_signal_handler(number, self._receive, number)

    async def wait(self, unless: asyncio.Future[Any]) -> str | None:
        """The reason to stop, which peers are to be told; None if `unless` is done first."""
        self._starting = None
        await asyncio.wait([self._received, unless], return_when=asyncio.FIRST_COMPLETED)
        return None if unless.done() else self._received.result()

    def _receive(self, number: signal.Signals) -> None:
        if not self._received.done():
            self._received.set_result(f"it received {number.name}")
            self._loop.call_later(_DUPLICATE_SECONDS, self._restore_defaults)
            if self._starting:
                self._starting.cancel()

    def close(self) -> None:
        """Go on ignoring a duplicate once the loop has closed, which restores the defaults."""
        deadline = time.monotonic() + _DUPLICATE_SECONDS

        def end_if_late(number: int, _: object) -> None:
            if time.monotonic() > deadline:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        for number in STOP_SIGNALS:
            if self._loop.remove_signal_handler(number):
                signal.signal(number, end_if_late)
                atexit.register(signal.signal, number, signal.SIG_IGN)  # Python drops handlers last

    def _restore_defaults(self) -> None:
        for number in STOP_SIGNALS:
            self._loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)


def run_server(main: Callable[[Signals], Awaitable[None]]) -> None:
    """Run `main` with logging, signal handling, a trimmed heap, and the highest limit on files."""

    async def run() -> None:
        with suppress(asyncio.CancelledError), closing(Signals()) as signals, trimming_malloc():
            await main(signals)

    log_to_stderr()
    # A client takes up to three descriptors, and the usual soft limit is 1024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    asyncio.run(run())


def serve(
    storage: Annotated[
        str | None, Option(metavar="URL", help="Where payloads live.", show_default="memory://")
    ] = None,
    capacity: Annotated[
        str | None,
        Option(metavar="SIZE", help="Puts wait beyond this.", show_default="a quarter of memory"),
    ] = None,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keep a journal here, and go on from it.")
    ] = None,
    fsync: Annotated[
        bool | None, Option(help="Outlast a power cut, and not only a kill.", show_default="off")
    ] = None,
    restore: Annotated[
        str | None, Option(metavar="URL", help="Begin from this checkpoint.")
    ] = None,
    spill: Annotated[
        str | None, Option(metavar="URL", help="Where to keep what does not fit in memory.")
    ] = None,
    spill_capacity: Annotated[
        str | None, Option(metavar="SIZE", help="How much may spill.", show_default="no limit")
    ] = None,
    host: Annotated[str | None, Option(help="Listen here.", show_default="127.0.0.1")] = None,
    port: PortOption = None,
    advertise_host: AdvertiseHostOption = None,
    address_file: Annotated[
        Path | None, Option(help="Write the address here, with mode 0600, once ready.")
    ] = None,
    grace: Annotated[
        float | None, Option(help="Seconds that a client has to reconnect.", show_default="3 to 30")
    ] = None,
    warn_after: Annotated[
        float | None, Option(help="Seconds until a wait explains itself.", show_default="30")
    ] = None,
    shared_memory: SharedMemoryOption = None,
    public_metrics: Annotated[
        bool | None, Option(help="Serve /metrics without the token.", show_default="off")
    ] = None,
    tls_cert: TlsCertOption = None,
    tls_key: TlsKeyOption = None,
) -> None:
    """Run a controller until SIGTERM or Ctrl-C.

    Every option but --address-file is also a TQASYNC_* variable. Set TQASYNC_TOKEN to choose the
    token: as a flag, other users could read it.
    """
    options = dict(locals())  # each is the setting of its name
    del options["address_file"]
    run_server(partial(_serve_controller, Settings.load(**options), address_file))


async def _serve_controller(
    settings: Settings, address_file: Path | None, signals: Signals
) -> None:
    async with run_service(settings, {}) as service:
        await restore_at_start(service.own_address, settings)
        gc.freeze()  # or each full collection would go over every module, and hold up all clients
        address = service.address
        with _address_file(address_file, address.reveal()) if address_file else nullcontext():
            capacity = show_size(settings.capacity)
            print(f"serving {address} with a capacity of {capacity}", file=sys.stderr)
            if sys.stderr.isatty():  # the link holds the token, which a log must not
                print(f"watch it at {address.page_url()}", file=sys.stderr)
            if not address_file and not settings.token:  # there is no other way to learn it
                print(address.reveal(), flush=True)
            if (reason := await signals.wait(unless=service.stopped)) is None:
                raise Disconnected(f"the controller has stopped: {service.stopped.result()}")
            service.stopped.set_result(reason)


@contextmanager
def _address_file(path: Path, address: str) -> Iterator[None]:
    """Write the address file atomically, and remove it on exit unless it has been replaced."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.touch(mode=0o600)
            draft.write_text(address + "\n")
            os.replace(draft, path)
    except OSError as error:
        raise ConfigError(f"cannot write the address file {path}: {error.strerror}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if path.read_text().strip() == address:
                path.unlink()


def unit(
    address: AddressOption = None,
    address_file: AddressFileOption = None,
    capacity: Annotated[
        str | None,
        Option(metavar="SIZE", help="Memory to add.", show_default="a quarter of memory"),
    ] = None,
    host: Annotated[
        str | None, Option(help="Listen here.", show_default="facing the controller")
    ] = None,
    port: PortOption = None,
    advertise_host: AdvertiseHostOption = None,
    shared_memory: SharedMemoryOption = None,
    tls_cert: TlsCertOption = None,
    tls_key: TlsKeyOption = None,
) -> None:
    """Add this host's memory to a queue, until its controller stops, SIGTERM or Ctrl-C.

    The rows that a unit holds go with it. Every option but --address-file is also a TQASYNC_*
    variable.
    """
    options = dict(locals())  # each is the setting of its name
    options["address"] = given_address(address, options.pop("address_file"))
    settings = Settings.load(**options)
    run_server(partial(_serve_unit, settings.controller(), settings))


async def _serve_unit(controller: Address, settings: Settings, signals: Signals) -> None:
    async with run_unit(controller, settings) as attachment:
        info = attachment.unit
        endpoint, size = info.address("").endpoint, show_size(info.capacity)
        print(f"unit {info.id} at {endpoint} adds {size} to {controller}", file=sys.stderr)
        if reason := await signals.wait(unless=attachment.ended):
            attachment.close_reason = reason
        elif reason := attachment.ended.result():
            print(f"the controller at {controller} has stopped: {reason}", file=sys.stderr)
        else:
            raise Disconnected(f"lost the controller at {controller}, so this unit has stopped")


def checkpoint(
    url: Annotated[str, Argument(metavar="URL", help="A folder, or any fsspec URL.")],
    address: AddressOption = None,
    address_file: AddressFileOption = None,
    timeout: Annotated[float | None, Option(help="Seconds that any one wait may take.")] = None,
) -> None:
    """Write a consistent copy of a running queue, for `serve --restore`."""
    settings = Settings.load(address=given_address(address, address_file))

    async def save() -> None:
        async with CheckpointClient.connect(settings.controller(), settings) as checkpoints:
            await checkpoints.save(url, timeout=timeout)

    asyncio.run(save())


def delete(
    partition: Annotated[str, Argument(help="The partition to remove.")],
    address: AddressOption = None,
    address_file: AddressFileOption = None,
) -> None:
    """Remove a partition with its rows, seal, tasks and feeds. Its consumers raise NotFound."""
    settings = Settings.load(address=given_address(address, address_file))

    async def remove() -> int:
        connection, timeout = Connection(settings.controller(), settings), settings.connect_timeout
        try:
            await connection.open()
            partitions = (await connection.request(timeout, wire.GetStatus)).status.partitions
            if partition not in partitions:
                raise no_partition(partition, partitions)
            await connection.request(timeout, wire.Delete, partition)
            return partitions[partition].rows
        finally:
            await connection.aclose(lost=False, no_orphans=True)

    print(f"deleted partition {partition!r}, which held {show_count(asyncio.run(remove()), 'row')}")

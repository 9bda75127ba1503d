"""`tqasync unit`: this host's memory, for a running queue."""

import sys
from functools import partial
from typing import Annotated

from typer import Option

from tqasync._net.address import Address
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings
from tqasync._sizes import show_size
from tqasync.cli._options import (
    AddressOption,
    AdvertiseHostOption,
    PortOption,
    SharedMemoryOption,
    TlsCertOption,
    TlsKeyOption,
)
from tqasync.cli._signals import Signals, run_server
from tqasync.errors import Disconnected


def unit(
    address: AddressOption = None,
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

    The rows that a unit holds go with it. Every option is also a TQASYNC_* variable.
    """
    settings = Settings.load(
        address=address,
        capacity=capacity,
        host=host,
        port=port,
        advertise_host=advertise_host,
        shared_memory=shared_memory,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )
    run_server(partial(_lend, settings.controller(), settings))


async def _lend(controller: Address, settings: Settings, signals: Signals) -> None:
    async with run_unit(controller, settings) as attachment:
        info, ended, close_reason = attachment.unit, attachment.ended, attachment.close_reason
        endpoint, size = info.address("").endpoint, show_size(info.capacity)
        print(f"unit {info.id} at {endpoint} adds {size} to {controller}", file=sys.stderr)
        if reason := await signals.wait(unless=ended):
            close_reason.said = reason
        elif ended.result():
            print(
                f"the controller at {controller} has stopped: {close_reason.heard}", file=sys.stderr
            )
        else:
            raise Disconnected(f"lost the controller at {controller}, so this unit has stopped")

"""`tqasync unit`: this host's memory, for a running queue."""

import asyncio
import logging
import signal
import sys
from typing import Annotated

from typer import Option

from tqasync.address import Address
from tqasync.errors import Disconnected
from tqasync.server.attachment import run_unit
from tqasync.settings import Settings
from tqasync.sizes import show_size


def unit(
    address: Annotated[
        str | None, Option(help="The controller's address.", show_default="TQASYNC_ADDRESS")
    ] = None,
    capacity: Annotated[
        str | None,
        Option(metavar="SIZE", help="Memory to add.", show_default="a quarter of memory"),
    ] = None,
    host: Annotated[
        str | None, Option(help="Listen here.", show_default="facing the controller")
    ] = None,
    port: Annotated[int | None, Option(help="Listen on this port.", show_default="any")] = None,
    advertise_host: Annotated[
        str | None, Option(help="The name by which clients reach this host.")
    ] = None,
    shared_memory: Annotated[
        bool | None, Option(help="Share the arena with this host.", show_default="on")
    ] = None,
) -> None:
    """Add this host's memory to a queue, until its controller stops, SIGTERM or Ctrl-C.

    The rows that a unit holds go with it. Every option is also a TQASYNC_* variable. Prefer
    TQASYNC_ADDRESS to the flag, whose token other users could read.
    """
    settings = Settings.load(
        address=address,
        capacity=capacity,
        host=host,
        port=port,
        advertise_host=advertise_host,
        shared_memory=shared_memory,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    asyncio.run(_lend(settings.controller(), settings))


async def _lend(controller: Address, settings: Settings) -> None:
    async with run_unit(controller, settings) as attachment:
        info, ended = attachment.unit, attachment.ended
        stop = asyncio.Event()
        ended.add_done_callback(lambda _: stop.set())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        endpoint = Address(info.host, info.port, "").endpoint
        size = show_size(info.capacity)
        print(f"unit {info.id} at {endpoint} adds {size} to {controller}", file=sys.stderr)
        await stop.wait()
        if ended.done() and not ended.result():
            raise Disconnected(f"lost the controller at {controller}, so this unit has stopped")

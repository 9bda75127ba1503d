"""`tqasync serve`: the controller as a process."""

import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from tqasync._client.checkpoints import restore_at_start
from tqasync._server.service import run_service
from tqasync._settings import Settings
from tqasync._sizes import show_size
from tqasync.cli._options import (
    AdvertiseHostOption,
    PortOption,
    SharedMemoryOption,
    TlsCertOption,
    TlsKeyOption,
)
from tqasync.cli._signals import Signals, run_server
from tqasync.errors import ConfigError, Disconnected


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
        float | None, Option(help="Seconds that a client has to reconnect.", show_default="3")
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
    settings = Settings.load(
        storage=storage,
        capacity=capacity,
        state_dir=state_dir,
        fsync=fsync,
        restore=restore,
        spill=spill,
        spill_capacity=spill_capacity,
        host=host,
        port=port,
        advertise_host=advertise_host,
        grace=grace,
        warn_after=warn_after,
        shared_memory=shared_memory,
        public_metrics=public_metrics,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )
    run_server(partial(_serve, settings, address_file))


async def _serve(settings: Settings, address_file: Path | None, signals: Signals) -> None:
    async with run_service(settings, {}) as service:
        await restore_at_start(service.own_address, settings)
        gc.freeze()  # or each full collection would go over every module, and hold up all clients
        address = service.address
        with _published(address_file, address.reveal()) if address_file else nullcontext():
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
def _published(path: Path, address: str) -> Iterator[None]:
    """The file appears whole, and goes when the address stops being of use."""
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

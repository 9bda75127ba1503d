"""The options that several commands take. Each defaults to its `TQASYNC_*` variable."""

from pathlib import Path
from typing import Annotated

from typer import Option

AddressOption = Annotated[
    str | None,
    Option(
        help="The controller's address. Other users can read a flag, so prefer the variable.",
        show_default="TQASYNC_ADDRESS",
    ),
]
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

"""`tqasync checkpoint`: saves a copy of a running queue."""

import asyncio
from typing import Annotated

from typer import Argument, Option

from tqasync._client.checkpoints import CheckpointClient
from tqasync._settings import Settings
from tqasync.cli._common import AddressOption


def checkpoint(
    url: Annotated[str, Argument(metavar="URL", help="A folder, or any fsspec URL.")],
    address: AddressOption = None,
    timeout: Annotated[float | None, Option(help="Seconds that any one wait may take.")] = None,
) -> None:
    """Write a consistent copy of a running queue, for `serve --restore`."""
    settings = Settings.load(address=address)

    async def save() -> None:
        async with CheckpointClient.connect(settings.controller(), settings) as checkpoints:
            await checkpoints.save(url, timeout=timeout)

    asyncio.run(save())

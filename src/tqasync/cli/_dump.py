"""`tqasync dump`: writes a partition's rows to a Parquet file."""

import asyncio
from importlib import import_module
from typing import Annotated

from typer import Argument, Option

import tqasync
from tqasync._checks import require_pyarrow
from tqasync._formatting import show_count
from tqasync._settings import Settings
from tqasync.cli._common import AddressFileOption, AddressOption, given_address, no_partition


def dump(
    partition: Annotated[str, Argument(help="The partition to read.")],
    file: Annotated[str, Argument(help="The Parquet file to write: a path, or any fsspec URL.")],
    dropped: Annotated[
        bool, Option("--dropped", help="Write the rows that `keep_dropped` keeps instead.")
    ] = False,
    address: AddressOption = None,
    address_file: AddressFileOption = None,
) -> None:
    """Write the rows that a partition holds now to a Parquet file. It consumes nothing."""
    address = given_address(address, address_file)
    Settings.load(address=address).controller()  # a mistake need not wait for torch to load
    require_pyarrow("dump")
    print(asyncio.run(_dump(address, partition, file, dropped)))


async def _dump(address: str | None, name: str, file: str, dropped: bool) -> str:
    # It loads torch, which the commands that serve must not.
    write = import_module("tqasync._client.records.dump").dump
    async with tqasync.connect(address) as tq:
        if name not in (partitions := (await tq.status()).partitions):
            raise no_partition(name, partitions)
        meta = await tq.find(name, dropped=dropped)
        rows, freed = await write(tq._client, meta, file, dropped=dropped)
    lost = f", and left out {freed} that were freed meanwhile" if freed else ""
    return f"wrote {show_count(rows, 'row')}{lost}"

"""`tqasync feed`: fills a partition of a running queue from files."""

import asyncio
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import tqasync
from tqasync._settings import Settings
from tqasync.cli._common import AddressOption, cancel_on_signal, log_to_stderr
from tqasync.errors import ConfigError

if TYPE_CHECKING:
    from tqasync.sources._base import IndexedSource


class Format(StrEnum):
    JSONL = "jsonl"
    PARQUET = "parquet"
    MEGATRON = "megatron"


def feed(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Paths, globs or URLs, read one after another.")
    ],
    partition: Annotated[str, Option(help="The partition to fill.")],
    address: AddressOption = None,
    task: Annotated[
        list[str] | None, Option(help="Free a row once these have acked it. Repeatable.")
    ] = None,
    format: Annotated[
        Format | None, Option(help="The files' format.", show_default="by suffix")
    ] = None,
    field: Annotated[
        list[str] | None, Option(help="Read only this key or column. Repeatable.")
    ] = None,
    seq_length: Annotated[
        int | None, Option(help="Cut Megatron's documents into samples of so many tokens.")
    ] = None,
    batch_size: Annotated[int, Option(help="Rows for each put.")] = 64,
    epochs: Annotated[int, Option(help="Passes over the files.")] = 1,
    shuffle: Annotated[bool, Option(help="Give each epoch its own order.")] = False,
    seed: Annotated[int, Option(help="The shuffle's seed.")] = 0,
    workers: Annotated[
        int, Option(min=0, help="Processes that read and put. With 0, this one does.")
    ] = 0,
) -> None:
    """Fill a partition from files, as fast as it has room, and seal it.

    If this is stopped before the end, the partition's consumers raise ProducerFailed.
    """
    from rich.console import Console

    Settings.load(address=address).controller()  # before an index takes its time
    log_to_stderr()
    with Console(stderr=True).status("indexing"):
        source = _open_source(files, format, field, seq_length)
        if not len(source):
            raise ConfigError(f"{source!r} has no rows")
    options = {"tasks": task, "batch_size": batch_size, "epochs": epochs}
    options |= {"shuffle": shuffle, "seed": seed}
    placement = tqasync.Processes(workers, devices="cpu") if workers else tqasync.Collocated()
    raise Exit(asyncio.run(_fill(address, partition, source, workers=placement, **options)))


def _open_source(
    files: list[str], format: str | None, fields: list[str] | None, seq_length: int | None
) -> "IndexedSource":
    from tqasync.sources import jsonl, megatron, parquet
    from tqasync.sources._resolve import detect_format

    if format is None:
        format, files = detect_format(files)  # type: ignore[assignment]
    if format == Format.MEGATRON:
        if fields:
            raise ConfigError("Megatron's files have only the column 'tokens': leave out --field")
        return megatron(files, seq_length)
    if seq_length is not None:
        raise ConfigError(f"--seq-length is for Megatron's files, and these are {format}")
    return (jsonl if format == Format.JSONL else parquet)(files, fields=fields)


async def _fill(
    address: str | None, partition: str, source: "IndexedSource", **options: Any
) -> int:
    """Run the feed until it ends or a signal stops it, and return the exit status."""
    from tqasync.cli._feed_bar import FeedBar

    received = cancel_on_signal()
    try:
        async with tqasync.connect(address) as tq, tq.feed(partition, source, **options) as feeding:
            with FeedBar(feeding):
                await feeding.wait()
    except asyncio.CancelledError:
        print(f"tqasync: stopped before partition {partition!r} was full", file=sys.stderr)
        return 128 + received[0]
    print(f"fed {feeding.total:,} rows to partition {partition!r}, and sealed it")
    return 0

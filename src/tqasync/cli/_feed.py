"""`tqasync feed`: fills a partition of a running queue from files."""

import asyncio
import inspect
import shlex
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import tqasync
from tqasync._settings import Settings
from tqasync.cli._advice import advice_as_flags, cause_of
from tqasync.cli._common import (
    AddressFileOption,
    AddressOption,
    cancel_on_signal,
    given_address,
    log_to_stderr,
)
from tqasync.errors import ConfigError, ProducerFailed

if TYPE_CHECKING:
    from tqasync.sources._base import IndexedSource

# The flag that stands for each Python argument.
_FLAGS = {
    "fields": "--field",
    "encoding": "--encoding",
    "key": "--key",
    "delimiter": "--delimiter",
    "columns": "--column",
    "skip_rows": "--skip-rows",
    "quoted": "--quoted",
    "decimal": "--decimal",
    "seq_length": "--seq-length",
    "cache_dir": "--cache-dir",
    "dtypes": "--dtype",
    "ragged": "--ragged",
    "allow_pickle": "--allow-pickle",
}


class Format(StrEnum):
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    TEXT = "text"
    PARQUET = "parquet"
    ARROW = "arrow"
    MEGATRON = "megatron"


def feed(
    files: Annotated[
        list[str],
        Argument(metavar="FILE...", help="Paths, folders, globs or URLs, read one after another."),
    ],
    partition: Annotated[str, Option(help="The partition to fill.")],
    address: AddressOption = None,
    address_file: AddressFileOption = None,
    task: Annotated[
        list[str] | None, Option(help="Free a row once these have acked it. Repeatable.")
    ] = None,
    format: Annotated[
        Format | None, Option(help="The files' format. TSV is csv.", show_default="by suffix")
    ] = None,
    field: Annotated[
        list[str] | None, Option(help="Read only this key or column. Repeatable.")
    ] = None,
    encoding: Annotated[
        str | None, Option(help="The encoding of a text format.", show_default="UTF-8")
    ] = None,
    key: Annotated[str | None, Option(help="JSON: the key whose array holds the rows.")] = None,
    delimiter: Annotated[
        str | None,
        Option(help=r"CSV: the character between cells, or \t.", show_default="by the first rows"),
    ] = None,
    column: Annotated[
        list[str] | None, Option(help="CSV without a header: the next column's name. Repeatable.")
    ] = None,
    skip_rows: Annotated[
        int | None, Option(min=0, help="CSV: the lines to skip at the top of each file.")
    ] = None,
    quoted: Annotated[
        bool | None,
        Option(help="CSV: whether double quotes enclose a cell.", show_default="unless in doubt"),
    ] = None,
    decimal: Annotated[
        str | None, Option(help="CSV: the decimal mark of numbers.", show_default="a point")
    ] = None,
    seq_length: Annotated[
        int | None, Option(min=1, help="Megatron: cut documents into samples of so many tokens.")
    ] = None,
    cache_dir: Annotated[
        str | None, Option(help="The folder for indexes.", show_default="TQASYNC_CACHE_DIR")
    ] = None,
    dtype: Annotated[
        list[str] | None,
        Option(metavar="FIELD=DTYPE", help="Declare a dtype, such as int32 or str. Repeatable."),
    ] = None,
    ragged: Annotated[
        list[str] | None,
        Option(metavar="FIELD[=AXIS]", help="Declare that rows vary in length. Repeatable."),
    ] = None,
    allow_pickle: Annotated[
        bool | None,
        Option(
            "--allow-pickle",
            help="Load the objects that Ray pickled, which can run any code.",
            show_default="TQASYNC_ALLOW_PICKLE",
        ),
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Rows for each put.")] = 64,
    epochs: Annotated[int, Option(min=1, help="Passes over the files.")] = 1,
    shuffle: Annotated[bool, Option(help="Give each epoch its own order.")] = False,
    seed: Annotated[int, Option(min=0, help="The shuffle's seed.")] = 0,
    workers: Annotated[
        int, Option(min=0, help="Processes that read and put. With 0, this one does.")
    ] = 0,
) -> None:
    """Fill a partition from files, as fast as it has room, and seal it.

    If this is stopped before the end, the same command goes on from there. Until then, consumers
    that run out of rows raise ProducerFailed.
    """
    from rich.console import Console

    address = given_address(address, address_file)
    Settings.load(address=address).controller()  # before an index takes its time
    log_to_stderr()
    reading = {
        "fields": field,
        "encoding": encoding,
        "key": key,
        "delimiter": "\t" if delimiter == r"\t" else delimiter,
        "columns": column,
        "skip_rows": skip_rows,
        "quoted": quoted,
        "decimal": decimal,
        "seq_length": seq_length,
        "cache_dir": cache_dir,
    }
    feeding = {
        "tasks": task,
        "batch_size": batch_size,
        "epochs": epochs,
        "shuffle": shuffle,
        "seed": seed,
        "dtypes": dict(map(_parse_dtype, dtype or ())),
        "ragged": dict(map(_parse_ragged, ragged or ())),
        "workers": tqasync.Processes(workers, devices="cpu") if workers else tqasync.Collocated(),
    }
    with advice_as_flags(_FLAGS):
        with Console(stderr=True).status("indexing"):
            source = _open_source(files[0] if len(files) == 1 else files, format, reading)
            if not len(source):
                raise ConfigError(f"{source!r} has no rows")
        raise Exit(asyncio.run(_fill(address, allow_pickle, partition, source, feeding)))


def _parse_dtype(text: str) -> tuple[str, str]:
    name, _, dtype = text.rpartition("=")
    if not name:
        raise ConfigError(f"--dtype takes FIELD=DTYPE, such as reward=float32, not {text!r}")
    return name, dtype


def _parse_ragged(text: str) -> tuple[str, int]:
    name, _, axis = text.rpartition("=")
    return (name, int(axis)) if name and axis.removeprefix("-").isdecimal() else (text, 0)


def _open_source(
    files: str | list[str], format: str | None, options: dict[str, Any]
) -> "IndexedSource":
    """Call the format's reader with the options that were given, if it takes them."""
    from tqasync.sources._resolve import READERS, detect_format

    format, found = (format, files) if format else detect_format(files)
    given = {name: value for name, value in options.items() if value is not None}
    for name in given:
        takers = [
            key for key, read in READERS.items() if name in inspect.signature(read).parameters
        ]
        if format not in takers:
            raise ConfigError(
                f"{_FLAGS[name]} is for {', '.join(takers)} files, and these are {format}: "
                "leave it out"
            )
    return READERS[format](found, **given)


async def _fill(
    address: str | None,
    allow_pickle: bool | None,
    partition: str,
    source: "IndexedSource",
    options: dict[str, Any],
) -> int:
    """Run the feed until it ends or a signal stops it, and return the exit status."""
    from tqasync.cli._feed_bar import FeedBar

    received = cancel_on_signal()
    try:
        async with (
            tqasync.connect(address, allow_pickle=allow_pickle) as tq,
            tq.feed(partition, source, **options)._resuming_stopped() as feeding,
        ):
            batches = -(-len(source) // options["batch_size"])
            epoch, batch = divmod(feeding._first_batch, batches)
            earlier = epoch * len(source) + batch * options["batch_size"]
            with FeedBar(feeding, earlier):
                await feeding.wait()
    except ProducerFailed as error:
        advice = (
            f"This partition is now sealed, so run `tqasync delete {shlex.quote(partition)}` "
            "before the next try, or give that another --partition"
        )
        raise ProducerFailed(f"{cause_of(error)}. {advice}") from None
    except asyncio.CancelledError:
        print(f"tqasync: stopped before partition {partition!r} was full", file=sys.stderr)
        return 128 + received[0]
    part = f"the last {feeding.rows:,} of " if earlier else ""
    print(f"fed {part}{feeding.total:,} rows to partition {partition!r}, and sealed it")
    return 0

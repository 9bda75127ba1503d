"""`tqasync peek`: shows a few rows, as a consumer would get them."""

import asyncio
import reprlib
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import tqasync
from tqasync._formatting import abbreviate, show_count
from tqasync._schema import dotted, field_name
from tqasync._settings import Settings
from tqasync.cli._common import AddressOption
from tqasync.errors import Error, NotFound

if TYPE_CHECKING:
    from rich.console import RenderableType

_MAX_VALUES = 6
_ATTEMPTS = 5


def peek(
    partition: Annotated[str, Argument(help="The partition to look into.")],
    rows: Annotated[int, Option("--rows", "-n", min=1, help="How many of the oldest rows.")] = 3,
    key: Annotated[list[str] | None, Option(help="Show this row instead. Repeatable.")] = None,
    address: AddressOption = None,
    allow_pickle: Annotated[
        bool | None, Option(help="Load pickled values, which can run code.", show_default="off")
    ] = None,
) -> None:
    """Show a few rows with their shapes, values and tags. It consumes nothing."""
    from rich.console import Console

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
            known = abbreviate(map(repr, partitions), len(partitions)) or "none"
            raise NotFound(f"there is no partition {name!r}; the queue has {known}")
        for _ in range(_ATTEMPTS):  # consumers may free the oldest rows before they are read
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
        grid.add_row(plain("  fields"), plain("unread", "dim"), plain(error, "yellow"))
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
    first = value.flatten()[:_MAX_VALUES].tolist()
    numbers = ", ".join(f"{n:.4g}" if isinstance(n, float | complex) else str(n) for n in first)
    more = ", …" if value.numel() > _MAX_VALUES else ""
    return (f"{kind} {list(value.shape)}", f"[{numbers}{more}]") if value.ndim else (kind, numbers)


def _short_repr(value: object) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 160
    return short.repr(value)

"""Renders a snapshot for a terminal or a notebook, with rich.

Every string goes through `plain`, so no name is ever read as markup or as a control code.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from tqasync._formatting import abbreviate, printable, show_count, show_duration, show_rate
from tqasync._sizes import show_size
from tqasync.status._snapshot import (
    Finding,
    PartitionStatus,
    StatusData,
    TaskStatus,
    top_partitions,
)

_SPARKS = "▁▂▃▄▅▆"  # taller ones would touch the line above
_STEPS_SHOWN = 5
_FINDINGS_SHOWN = 8  # at the top. The others are under their partitions.
_PARTITIONS_SHOWN = 24
_NAME_WIDTH = 32
_NAME_END = 12  # the columns that are kept of a long name's end
_OF_PRODUCERS = ("silent_host", "abandoned_feed", "slow_producers")

# Black, red, green, yellow, blue, magenta, cyan and white, legible in light and dark notebooks.
_NOTEBOOK = TerminalTheme(
    (150, 150, 150),
    (120, 120, 120),
    [
        (120, 120, 120), (220, 70, 70), (40, 150, 100), (200, 125, 10),
        (70, 125, 230), (170, 90, 200), (30, 150, 170), (150, 150, 150),
    ],
)  # fmt: skip


def plain(text: object, style: str = "") -> Text:
    """Styled text that is shown literally."""
    return Text(printable(str(text)), style)


def overview(status: StatusData) -> RenderableType:
    """Lay out the diagnosis, the memory in use, and the tables of the top partitions."""
    parts: list[RenderableType] = [_diagnosis(status), Text(), _memory(status)]
    shown = top_partitions(status.partitions, status.diagnosis, _PARTITIONS_SHOWN)
    listed = status.diagnosis[:_FINDINGS_SHOWN]
    for name, partition in status.partitions.items():
        if name not in shown:
            continue
        findings = [finding for finding in status.diagnosis if finding.partition == name]
        parts += [Text(), _heading(name, partition, status)]
        if unlisted := [each for each in findings if each not in listed]:
            parts += [Text(), _findings(unlisted)]
        tables = _stages(partition, findings), _fields(partition), _ranks(partition)
        names = "producers", *partition.tasks, *partition.fields
        longest = max(plain(each).cell_len for each in names)
        for table in (*tables, _notes(partition)):
            table.columns[0].width = min(longest + 2, _NAME_WIDTH)  # so that the tables line up
            if table.row_count:
                parts += [Text(), table]
    if hidden := len(status.partitions) - len(shown):
        parts += [Text(), plain(f"and {show_count(hidden, 'quieter partition')}", "dim")]
    return Group(*parts)


def as_text(status: StatusData) -> str:
    lines = _record(status).export_text().splitlines()
    return "\n".join(line.rstrip() for line in lines)


def as_html(status: StatusData) -> str:
    frame = '<pre style="line-height: 1.4; white-space: pre; overflow-x: auto">{code}</pre>'
    return _record(status).export_html(theme=_NOTEBOOK, inline_styles=True, code_format=frame)


def _record(status: StatusData) -> Console:
    console = Console(file=io.StringIO(), width=100, record=True, force_jupyter=False)
    console.print(overview(status))
    return console


def _colour(finding: Finding) -> str:
    return "yellow" if finding.kind.startswith(("slow_", "dropped_")) else "red"


def _findings(findings: Sequence[Finding]) -> Table:
    grid = Table.grid(Column(), Column(overflow="fold"), padding=(0, 1))
    for finding in findings:
        grid.add_row(plain("▲", _colour(finding)), plain(finding.summary, "bold"))
        grid.add_row("", plain(finding.reason))
    return grid


def _diagnosis(status: StatusData) -> Table:
    grid = _findings(status.diagnosis[:_FINDINGS_SHOWN])
    if more := status.diagnosis[_FINDINGS_SHOWN:]:
        grid.add_row("", plain(f"and {len(more):,} more", "dim"))
    if not status.diagnosis:
        message = "nothing is held up" if status.partitions else "the queue has no partition yet"
        grid.add_row(plain("●", "green"), plain(message, "bold"))
    return grid


def _bar(fraction: float, width: int, style: str) -> Text:
    full = min(max(round(fraction * width), fraction > 0), width)
    return Text.assemble(("━" * full, style), ("─" * (width - full), "dim"))


def _memory(status: StatusData) -> Table:
    lines = [("memory", status.bytes, status.capacity or None, "")]
    if len(units := status.units) > 1:
        lines += [(f"  {id}", unit.bytes, unit.capacity, unit.host) for id, unit in units.items()]
    grid = Table.grid(padding=(0, 2))
    for name, used, capacity, host in lines:
        fraction = used / capacity if capacity else 0.0
        limit = f" of {show_size(capacity)}" if capacity else ""
        grid.add_row(
            plain(f"  {name}", "dim"),
            _bar(fraction, 20, "yellow" if fraction > 0.9 else "blue"),
            plain(show_size(used)) + plain(limit, "dim"),
            plain(host, "dim"),
        )
    return grid


def _heading(name: str, partition: PartitionStatus, status: StatusData) -> Text:
    size = show_size(partition.bytes)
    if partition.capacity < status.capacity:
        size += f" of {show_size(partition.capacity)}"
    details = [show_count(partition.rows, "row"), size]
    if partition.version:
        details.append(f"version {partition.version}")
    if partition.rows:
        oldest = f"oldest {show_duration(partition.age)}"
        behind = show_count(partition.staleness, "version")
        details.append(f"{oldest}, {behind} behind" if partition.staleness else oldest)
    if partition.sealed:
        details.append("sealed" if partition.error is None else "failed")
    return Text.assemble(plain(name, "bold"), "  ", plain(" · ".join(details), "dim"))


def _table(first: str, numbers: Sequence[str], *texts: str) -> Table:
    """An empty table: a name column, number columns that are never cut, and text that may be."""
    columns = [Column(f"  {first}", no_wrap=True)]
    columns += (Column(title, justify="right", no_wrap=True) for title in numbers)
    columns += (Column(title, overflow="ellipsis") for title in texts)
    # No padding on the left, which older releases of rich add to a first column of fixed width.
    return Table(*columns, box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")


def _line(*parts: Text | str) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _count(rows: int) -> Text:
    return plain(f"{rows:,}", "" if rows else "dim")


def _name(name: str, mark: str = " ", style: str = "") -> Text:
    """A name for the first column. A long one loses its middle, since ends tell names apart."""
    text = printable(f"{mark} {name}")
    if cell_len(text) > _NAME_WIDTH:
        end = set_cell_size(text[::-1], _NAME_END)[::-1]
        text = f"{set_cell_size(text, _NAME_WIDTH - _NAME_END - 1)}…{end}"
    return Text(text, style)


def _stage_name(name: str, findings: Sequence[Finding]) -> Text:
    """A stage's name, highlighted if there are findings about it."""
    return _name(name, "▲", f"bold {_colour(findings[0])}") if findings else _name(name)


def _stages(partition: PartitionStatus, findings: list[Finding]) -> Table:
    """The table of a partition's producers and tasks."""
    history = partition.history
    numbers = ("rows/s", "pending", "ready", "leased", "done")
    table = _table("stage", numbers, "waiting", *(["last minute"] if history else []))
    if partition.put or partition.blocked_puts:
        slow = [each for each in findings if each.task is None and each.kind in _OF_PRODUCERS]
        table.add_row(
            _stage_name("producers", slow),
            *(show_rate(partition.rate), "", "", "", _count(partition.put)),
            _waiting(partition.blocked_for),
            *([_sparkline(history.put)] if history else []),
        )
    for name, task in partition.tasks.items():
        table.add_row(
            _stage_name(name, [finding for finding in findings if finding.task == name]),
            show_rate(task.rate),
            *map(_count, (task.pending, task.ready, task.leased, task.done)),
            _waiting(task.waited_for) if task.consumers else _line(plain("no consumer", "dim")),
            *([_sparkline(history.done.get(name, []))] if history else []),
        )
    return table


def _waiting(shares: Mapping[str, float]) -> Text:
    """A line for each cause of waiting, with its share of the time."""
    lines = [
        _line(f"{share:4.0%}", plain(f" for {cause}", "dim"))
        for cause, share in shares.items()
        if share >= 0.005
    ]
    return _line("\n").join(lines) if lines else _line(plain("  0%", "dim"))


def _sparkline(values: Sequence[int]) -> Text:
    """Plot values per second, with a character for every five seconds."""
    starts = range(max(len(values) - 60, len(values) % 5), len(values), 5)
    sums = [sum(values[start : start + 5]) for start in starts]
    top = max(sums, default=0) or 1
    bars = "".join(_SPARKS[round(5 * total / top)] for total in sums)
    return _line(plain(bars.rjust(12), "blue"))


def _fields(partition: PartitionStatus) -> Table:
    table = _table("field", ("rows/s", "rows"), "", "written by", "holds")
    for name, field in partition.fields.items():
        table.add_row(
            _name(name),
            show_rate(field.rate),
            _count(field.rows),
            _line(_bar(field.rows / (partition.rows or 1), 10, "blue")),
            _line(plain(field.writer) if field.writer else plain("-", "dim")),
            _line(plain(field.type.replace(" rows of shape", "").removesuffix(" ()"), "dim")),
        )
    return table


def _ranks(partition: PartitionStatus) -> Table:
    """The table of ranks: a line for those at the same step, the furthest behind first."""
    table = _table("task", ("step", "lag"), "dp_rank", "host")
    for name, task in partition.tasks.items():
        ranks = sorted(task.ranks, key=lambda rank: -rank.lag)
        lines = [(key, list(run)) for key, run in groupby(ranks, attrgetter("step", "lag"))]
        if len(lines) > _STEPS_SHOWN:
            del lines[_STEPS_SHOWN - 1 : -1]
        if absent := {dp_rank for dp_rank, _ in task.absent_ranks}:
            ranges = _line(_show_ranges(absent))
            table.add_row(_name(name), "-", "-", ranges, plain("absent", "bold red"))
        for index, ((step, lag), peers) in enumerate(lines):
            hosts = dict.fromkeys(rank.host for rank in peers)
            table.add_row(
                _name("" if index or absent else name),
                "-" if step is None else f"{step:,}",
                plain(f"{lag:,}", "bold yellow") if lag > 1 else _count(lag),
                _line(_show_ranges({rank.dp_rank for rank in peers})),
                _line(plain(abbreviate(hosts, len(hosts), limit=2), "dim")),
            )
    return table


def _show_ranges(numbers: set[int]) -> str:
    """Write numbers as ranges, as in "0-2, 5"."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    spans = [str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return abbreviate(spans, len(spans), limit=4)


def _notes(partition: PartitionStatus) -> Table:
    """The table of each task's epoch, dropped and redelivered rows, and staleness."""
    table = _table("", (), "")
    table.show_header = False
    for name, task in partition.tasks.items():
        if events := list(_events(task)):
            table.add_row(_name(name), plain(" · ".join(events), "dim"))
    return table


def _events(task: TaskStatus) -> Iterator[str]:
    if task.epoch:
        yield f"epoch {task.epoch}"
    if dropped := [f"{rows:,} {reason}" for reason, rows in task.dropped.items() if rows]:
        yield f"dropped {', '.join(dropped)}"
    if task.redelivered:
        yield f"{task.redelivered:,} redelivered"
    if task.staleness:
        yield f"rows are {task.staleness:.1f} versions behind"

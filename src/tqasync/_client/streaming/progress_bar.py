"""Draws a stream's progress bar."""

import io
import math
import sys
import time
from contextlib import suppress

from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TextColumn

from tqasync import _wire as wire
from tqasync._formatting import printable, show_duration, show_rate

_REDRAW = 0.1  # seconds
_RELOG = 30.0
_LABEL = TextColumn("{task.description} ", markup=False)


class ProgressBar:
    """A bar on stderr. It counts the whole task's rows, so is right on any rank or restart.

    rich estimates and renders it, but rich's live display is never started. That would send the
    loop body's prints to stderr, write nothing to a log until the end, need ipywidgets in a
    notebook, and exit the program at a broken pipe.
    """

    def __init__(self, task: str) -> None:
        self._file = file = sys.stderr
        # A notebook is no terminal, but it redraws a line as one does.
        self._in_place = file.isatty() or type(file).__module__.startswith("ipykernel")
        console = Console(file=io.StringIO(), force_terminal=file.isatty(), force_jupyter=False)
        console.width = console.width - 1 if file.isatty() else 100 + len(task)
        self._progress = Progress(console=console, disable=True, speed_estimate_period=math.inf)
        self._id = self._progress.add_task(printable(task), total=None)
        self._due = 0.0  # the time of the next drawing; 0 before the first and after the last
        self._drawn = ""

    def follow(self, reply: wire.Begin | wire.End) -> None:
        if (progress := reply.progress) is None:
            return
        # `update(total=)` would discard the samples from which rich estimates the rate.
        self._progress.tasks[0].total = progress.total
        self._progress.update(self._id, completed=progress.rows)
        if isinstance(reply, wire.End):
            self._draw(last=True)
        elif time.monotonic() >= self._due:
            self._draw(last=False)

    def close(self) -> None:
        """Leave the last figures on a line of their own. Closing twice is harmless."""
        if self._due:
            self._draw(last=True)

    def _draw(self, *, last: bool) -> None:
        self._due = 0.0 if last else time.monotonic() + (_REDRAW if self._in_place else _RELOG)
        line = self._render()
        # A closed or broken stderr is no reason to stop a job.
        with suppress(OSError, ValueError):
            if self._in_place:
                self._file.write(f"\r{line}" + "\n" * last)
            elif line != self._drawn:
                self._file.write(f"{line.rstrip()}\n")
            self._file.flush()
        self._drawn = line

    def _render(self) -> str:
        """The bar as one line, padded with spaces so that it covers the previous one."""
        progress, [task] = self._progress, self._progress.tasks
        rows, total = task.completed, task.total
        text = f"{rows:,} rows" if total is None else f"{rows:,}/{total:,} rows"
        if task.speed:
            text += f" · {show_rate(task.speed)} rows/s"
        if task.time_remaining:
            text += f" · {show_duration(task.time_remaining)} left"
        if total is None:
            progress.columns = _LABEL, TextColumn(text)
        else:
            percent = 100 * rows // total if total else 100
            progress.columns = _LABEL, BarColumn(24), TextColumn(f"{percent:3}%  {text}")
        with progress.console.capture() as capture:
            progress.console.print(Padding(progress, 0))
        return capture.get().rstrip("\n")

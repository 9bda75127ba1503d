"""Draws a stream's progress bar as steps begin, and so needs no thread."""

import math
import os
import sys
import time
from contextlib import suppress

from tqasync import _wire as wire
from tqasync.status._formatting import printable, show_duration, show_rate

_REDRAW = 0.1  # seconds
_RELOG = 30.0
_BAR = 24


class ProgressBar:
    """A bar on stderr. It counts the whole task's rows, so is right on any rank or restart."""

    def __init__(self, task: str) -> None:
        self._label = printable(task)
        self._file = file = sys.stderr
        # A notebook is no terminal, but it redraws a line as one does.
        self._in_place = file.isatty() or type(file).__module__.startswith("ipykernel")
        self._first: tuple[float, int] | None = None
        self._latest: wire.TaskProgress | None = None
        self._due = 0.0
        self._drawn = ""

    def follow(self, reply: wire.Begin | wire.End) -> None:
        if (progress := reply.progress) is None:
            return
        now, self._latest = time.monotonic(), progress
        self._first = self._first or (now, progress.rows)
        if isinstance(reply, wire.End):
            self.close()
        elif now >= self._due:
            self._due = now + (_REDRAW if self._in_place else _RELOG)
            self._draw(progress)

    def close(self) -> None:
        """Leave the last figures on a line of their own. Closing twice is harmless."""
        latest, self._latest = self._latest, None
        if latest:
            self._draw(latest, last=True)

    def _draw(self, progress: wire.TaskProgress, *, last: bool = False) -> None:
        line = self._line(progress)
        # A closed or broken stderr is no reason to stop a job.
        with suppress(OSError, ValueError):
            if self._in_place:
                line = line[: self._columns() - 1]
                self._file.write(f"\r{line:{len(self._drawn)}}" + "\n" * last)
            elif line != self._drawn:
                self._file.write(f"{line}\n")
            self._file.flush()
        self._drawn = line

    def _line(self, progress: wire.TaskProgress) -> str:
        assert self._first is not None
        rows, total = progress.rows, progress.total
        seconds, moved = time.monotonic() - self._first[0], rows - self._first[1]
        rate = moved / seconds if moved > 0 and seconds else 0.0
        parts = [f"{rows:,} rows" if total is None else f"{rows:,}/{total:,} rows"]
        if rate:
            parts.append(f"{show_rate(rate)} rows/s")
        if total is None:
            return f"{self._label}  {' · '.join(parts)}"
        if rate and rows < total:
            parts.append(f"{show_duration((total - rows) / rate)} left")
        share = rows / total if total else 1.0
        bar = ("━" * math.floor(share * _BAR)).ljust(_BAR, "─")
        return f"{self._label}  {bar} {math.floor(100 * share):3}%  {' · '.join(parts)}"

    def _columns(self) -> int:
        with suppress(OSError, ValueError):
            return os.get_terminal_size(self._file.fileno()).columns or 100
        return 100

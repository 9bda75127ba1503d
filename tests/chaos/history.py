"""Records the calls of a run's processes, and collects the records into a history.

All write to one pipe, a call before it begins and again once it has ended. A record's index in the
pipe is thus a clock that they share, and `kill -9` loses nothing that was written.
"""

import itertools
import json
import logging
import os
import select
import traceback
from bisect import bisect
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

_LONGEST_TEXT = 1500


class Recorder:
    """Writes one process's records to the pipe."""

    def __init__(self, pipe, who, serial):
        self.who = who
        self._pipe = pipe
        self.unique = itertools.count(serial * 10**7).__next__
        """Gives numbers that no other process of the run does."""

    def note(self, what, **details):
        line = json.dumps({"who": self.who, "what": what, **details}).encode() + b"\n"
        assert len(line) <= select.PIPE_BUF, "a longer write could mix with another"
        os.write(self._pipe, line)

    @contextmanager
    def call(self, name, **given):
        """Record a call's start and end. Yields a dict for the call's results."""
        number, got = self.unique(), {}
        self.note("begin", number=number, name=name, given=given)
        try:
            yield got
        except BaseException as error:
            text = str(error)[:_LONGEST_TEXT]
            self.note("end", number=number, error=type(error).__name__, got={"text": text})
            raise
        self.note("end", number=number, error=None, got=got)

    def crash(self):
        self.note("crash", text=traceback.format_exc()[-_LONGEST_TEXT:])


class LogHandler(logging.Handler):
    """Records tqasync's warnings, and its errors as crashes."""

    def __init__(self, recorder):
        super().__init__(logging.WARNING)
        self._recorder = recorder

    def emit(self, record):
        what = "crash" if record.levelno >= logging.ERROR else "warning"
        self._recorder.note(what, text=self.format(record)[-_LONGEST_TEXT:])


@dataclass
class Call:
    who: str
    name: str
    given: dict
    began: int
    ended: int | None = None
    error: str | None = None
    got: dict = field(default_factory=dict)

    def __str__(self):
        return f"the {self.name} of {self.who} at record {self.began}"

    @property
    def succeeded(self):
        return self.ended is not None and self.error is None


class History:
    """The calls and notes of a run, in the order of their records."""

    def __init__(self, records=()):
        self.length = 0
        self.calls = []
        self._notes = defaultdict(list)
        self.in_flight = {}
        """The calls that have not ended, of processes that were not killed."""

        self.latest = {}
        """For each process, the last call of each name that succeeded."""

        for record in records:
            self.add(record)

    def add(self, record):
        self.length += 1
        who = record["who"]
        match record["what"]:
            case "begin":
                call = Call(who, record["name"], record["given"], self.length)
                self.calls.append(call)
                self.in_flight[record["number"]] = call
            case "end":
                call = self.in_flight.pop(record["number"])
                call.ended, call.error, call.got = self.length, record["error"], record["got"]
                if call.succeeded:
                    self.latest[who, call.name] = call
            case what:
                self._notes[what].append(record | {"index": self.length})
                if what == "killed":
                    calls = self.in_flight.items()
                    self.in_flight = {n: call for n, call in calls if call.who != who}

    def named(self, *names):
        return [call for call in self.calls if call.name in names]

    def noted(self, what):
        return self._notes[what]

    def burst_of(self, index):
        """The number of the burst of faults to which a record belongs, recovery included."""
        return bisect(self.noted("recovered"), index, key=lambda note: note["index"])

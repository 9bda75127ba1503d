"""Tracks which buffered puts may have been made of a stream's step, so that its ack can wait.

An ack waits for two kinds of puts, which is how far context variables reach:

- those of the step's loop body, and of the tasks that the body starts;
- those that its caller has made since the stream was opened, as a worker or a wrapped loop does.

Waiting for every buffered put instead would deadlock a process whose producer waits for the room
that its consumer's ack would free.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from time import monotonic
from typing import Protocol, TypeAlias

AWAITED_OUTPUTS = "the rows that were put in a writer, before acking their input"

_MAX_STREAMS = 8  # that one loop reads side by side


class Buffer(Protocol):
    """What an ack needs of a writer's buffer."""

    @property
    def is_closed(self) -> bool: ...

    async def written(self, position: int) -> None: ...


Puts: TypeAlias = dict[Buffer, int]
"""Some buffered puts: the position of the last one in each buffer."""


class Outputs:
    """The buffered puts that were made in the loop's body for one step."""

    __slots__ = ("puts", "stream")

    def __init__(self, stream: tuple[str, str]) -> None:
        self.stream = stream
        self.puts: Puts = {}


_outputs: ContextVar[tuple[Outputs, ...]] = ContextVar("outputs", default=())
"""Those of the latest step that each stream has yielded to this task or thread."""

_own_puts: ContextVar[dict[Buffer, tuple[int, float]]] = ContextVar("own_puts")
"""The position and the time of this task's last put into each buffer. A new task gets a copy."""


def track_outputs(partition: str, task: str) -> Outputs:
    """Count the caller's further buffered puts as the outputs of a new step of this stream."""
    outputs, others = Outputs((partition, task)), []
    for earlier in _outputs.get():
        if earlier.stream != outputs.stream:
            others.append(earlier)
        elif earlier.puts:  # a manual ack of an earlier step may still come
            puts = list(earlier.puts.items())
            outputs.puts = {buffer: position for buffer, position in puts if not buffer.is_closed}
    _outputs.set((outputs, *others[: _MAX_STREAMS - 1]))
    return outputs


def outputs_of(partition: str, task: str) -> Outputs | None:
    """The outputs that the caller has made of this stream's steps, for a manual ack."""
    return next((each for each in _outputs.get() if each.stream == (partition, task)), None)


def note_put(buffer: Buffer, position: int) -> None:
    """Have the acks that the caller's put may concern wait for it."""
    for outputs in _outputs.get():
        outputs.puts[buffer] = position
    own = {each: put for each, put in _own_puts.get({}).items() if not each.is_closed}
    own[buffer] = position, monotonic()
    _own_puts.set(own)


def forget_puts(buffer: Buffer) -> None:
    """Let the caller's acks go ahead without a buffer's puts, whose refusal it has been told."""
    for outputs in _outputs.get():
        outputs.puts.pop(buffer, None)
    _own_puts.get({}).pop(buffer, None)  # in place, since a blocking call runs in a copied context


def puts_to_await(steps: Iterable[Outputs | None], opened_at: float) -> Puts:
    """The puts that the caller's ack of these steps waits for, in a stream opened at this time."""
    puts: Puts = {}
    for buffer, (position, time) in list(_own_puts.get({}).items()):
        if time >= opened_at and not buffer.is_closed:
            puts[buffer] = position
    for outputs in filter(None, steps):
        for buffer, position in list(outputs.puts.items()):
            puts[buffer] = max(position, puts.get(buffer, 0))
    return puts


async def committed(puts: Puts) -> None:
    """Wait until the puts are committed. If one was refused, raise that error."""
    for buffer, position in puts.items():
        await buffer.written(position)

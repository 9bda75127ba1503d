"""Tracks which buffered puts were made of a stream's step, so that its ack can wait for them.

A put counts as the output of a step if it is made in the loop's body, or in a task that the body
starts: that is how far a context variable reaches. Waiting for every buffered put instead would
deadlock a process whose producer waits for the room that its consumer's ack would free.
"""

from contextvars import ContextVar
from typing import Protocol

_MAX_STREAMS = 8  # that one loop reads side by side


class Buffer(Protocol):
    """What an ack needs of a writer's buffer."""

    @property
    def is_closed(self) -> bool: ...

    async def written(self, position: int) -> None: ...


class Outputs:
    """The buffered puts that were made of one step."""

    __slots__ = ("puts", "stream")

    def __init__(self, stream: tuple[str, str]) -> None:
        self.stream = stream
        self.puts: dict[Buffer, int] = {}
        """The position of the last one in each buffer."""

    async def committed(self) -> None:
        """Wait until the puts are committed. If one was refused, raise that error."""
        for buffer, position in list(self.puts.items()):
            await buffer.written(position)


current_outputs: ContextVar[tuple[Outputs, ...]] = ContextVar("current_outputs", default=())
"""Those of the latest step that each stream has yielded to this task or thread."""


def track_outputs(partition: str, task: str) -> Outputs:
    """Count the caller's further buffered puts as the outputs of a new step of this stream."""
    outputs, others = Outputs((partition, task)), []
    for earlier in current_outputs.get():
        if earlier.stream != outputs.stream:
            others.append(earlier)
        elif earlier.puts:  # a manual ack of an earlier step may still come
            puts = list(earlier.puts.items())
            outputs.puts = {buffer: position for buffer, position in puts if not buffer.is_closed}
    current_outputs.set((outputs, *others[: _MAX_STREAMS - 1]))
    return outputs


def outputs_of(partition: str, task: str) -> Outputs | None:
    """The outputs that the caller has made of this stream's steps, for a manual ack."""
    return next((each for each in current_outputs.get() if each.stream == (partition, task)), None)

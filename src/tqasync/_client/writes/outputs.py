"""Tracks which buffered puts may have been made of a stream's step, so that its ack can wait.

An ack waits for two kinds of the puts since its stream was opened. Context variables reach no more:

- those of the step's loop body, and of the tasks that the body starts;
- those of the ack's caller, such as a worker, or a loop that awaits each step in a new task.

Waiting for every buffered put instead would deadlock a process whose producer waits for the room
that its consumer's ack would free.

The same context tells which step a plain put was made of, so that a restore can refuse it.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from time import monotonic
from typing import Protocol, TypeAlias

from tqasync._client.connection import Connection

AWAITED_OUTPUTS = "the rows that were put in a writer, before acking their input"

_MAX_STREAMS = 8  # that one loop reads side by side


class Buffer(Protocol):
    """What an ack needs of a writer's buffer."""

    @property
    def is_closed(self) -> bool: ...

    async def written(self, position: int) -> None: ...


Puts: TypeAlias = dict[Buffer, tuple[int, float]]
"""Some buffered puts: the position and the time of the last one in each buffer."""


class StepSource:
    """The queue and the lineage from which a consumer's steps come."""

    __slots__ = ("earlier", "is_open", "lineage", "queue")

    def __init__(self, queue: str, lineage: int, earlier: "StepSource | None") -> None:
        """`earlier` is that of the same stream's consumer before a restore."""
        self.queue = queue
        self.lineage = lineage
        self.earlier = earlier
        self.is_open = True

    def close(self) -> None:
        """Count no further put as made of the stream's steps, since its loop is over."""
        self.is_open = False
        if self.earlier:
            self.earlier.close()


class Outputs:
    """The buffered puts that were made in the loop's body for one step."""

    __slots__ = ("opened_at", "puts", "restored_by", "source", "stream")

    def __init__(self, stream: tuple[str, str], opened_at: float, source: StepSource) -> None:
        self.stream = stream
        self.source = source
        self.restored_by = ""  # the session through which the body has restored the queue
        self.opened_at = opened_at
        self.puts: Puts = {}


_outputs: ContextVar[tuple[Outputs, ...]] = ContextVar("outputs", default=())
"""Those of the latest step that each stream has yielded to this task or thread."""

_own_puts: ContextVar[Puts] = ContextVar("own_puts")
"""Those of this task or thread. A new task starts with a copy."""


def track_outputs(partition: str, task: str, opened_at: float, source: StepSource) -> Outputs:
    """Count the caller's further buffered puts as the outputs of a new step of this stream."""
    outputs, others = Outputs((partition, task), opened_at, source), []
    for earlier in _outputs.get():
        if earlier.stream != outputs.stream:
            others.append(earlier)
        elif earlier.puts and earlier.opened_at == opened_at:  # a manual ack may still come
            outputs.puts = _still_open(earlier.puts)
    _outputs.set((outputs, *others[: _MAX_STREAMS - 1]))
    return outputs


def outputs_of(partition: str, task: str) -> Outputs | None:
    """The outputs that the caller has made of this stream's steps, for a manual ack."""
    return next((each for each in _outputs.get() if each.stream == (partition, task)), None)


def lineage_in_hand(connection: Connection) -> int | None:
    """The oldest lineage of the steps that the caller has in hand from a queue, if any."""
    oldest = None
    for outputs in _outputs.get():
        if not (source := outputs.source).is_open:
            continue
        if source.queue == connection.welcome.queue and outputs.restored_by != connection.session:
            oldest = source.lineage if oldest is None else min(oldest, source.lineage)
    return oldest


def forget_steps_in_hand(connection: Connection) -> None:
    """Let the caller go on through the connection by which it has restored the queue."""
    for outputs in _outputs.get():
        outputs.restored_by = connection.session  # in place, as in `forget_puts`


def streams_of_caller() -> tuple[tuple[str, str], ...]:
    """The partition and the task of each stream that has yielded a step to the caller."""
    steps = _outputs.get()
    return tuple([outputs.stream for outputs in steps if outputs.source.is_open]) if steps else ()


def note_put(buffer: Buffer, position: int) -> None:
    """Have the acks that the caller's put may concern wait for it."""
    put = position, monotonic()
    for outputs in _outputs.get():
        outputs.puts[buffer] = put
    own = _own_puts.get({})
    is_only_buffer = len(own) == 1 and buffer in own
    _own_puts.set({buffer: put} if is_only_buffer else {**_still_open(own), buffer: put})


def forget_puts(buffer: Buffer) -> None:
    """Let the caller's acks go ahead without a buffer's puts, whose refusal it has been told."""
    for outputs in _outputs.get():
        outputs.puts.pop(buffer, None)
    _own_puts.get({}).pop(buffer, None)  # in place, since a blocking call runs in a copied context


def puts_to_await(steps: Iterable[Outputs | None], opened_at: float) -> Puts:
    """The puts that the caller's ack of these steps waits for, in a stream opened at this time."""
    awaited: Puts = {}
    for puts in (_still_open(_own_puts.get({})), *(each.puts for each in steps if each)):
        for buffer, (position, time) in list(puts.items()):
            if time >= opened_at:
                awaited[buffer] = max((position, time), awaited.get(buffer, (0, 0.0)))
    return awaited


async def committed(puts: Puts) -> None:
    """Wait until the puts are committed. If one was refused, raise that error."""
    for buffer, (position, _) in puts.items():
        await buffer.written(position)


def _still_open(puts: Puts) -> Puts:
    return {buffer: put for buffer, put in list(puts.items()) if not buffer.is_closed}

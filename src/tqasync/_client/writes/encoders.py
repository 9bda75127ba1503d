"""Caches an encoder for each partition that a client writes to, while that partition exists."""

from contextlib import suppress

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet
from tqasync._client.connection import Connection
from tqasync._codec.encode import Encoder
from tqasync._codec.objects import ObjectCodec
from tqasync._schema import Schema
from tqasync.errors import Error

_FIRST_SWEEP = 32  # encoders
_NAMES_AT_ONCE = 1024


class EncoderCache:
    """The encoders for the schemas that a client last saw.

    Nobody tells a client of a partition that another has deleted. So each time that the cache has
    doubled, it asks which of its partitions are gone.
    """

    def __init__(self, connection: Connection, objects: ObjectCodec, tasks: TaskSet) -> None:
        self._connection = connection
        self._objects = objects
        self._tasks = tasks
        self._encoders: dict[str, Encoder] = {}
        self._next_sweep: int | None = _FIRST_SWEEP  # None during one

    def get(self, partition: str) -> Encoder:
        """The partition's encoder, or else one for a partition that has no fields yet."""
        return self._encoders.get(partition) or Encoder(partition, Schema(), self._objects)

    def learn(self, partition: str, schema: Schema) -> None:
        """Cache a partition's schema, to encode its next writes for."""
        self._encoders[partition] = Encoder(partition, schema, self._objects)
        if self._next_sweep is not None and len(self._encoders) >= self._next_sweep:
            self._next_sweep = None
            self._tasks.start(self._sweep(list(self._encoders)))

    def forget(self, partition: str) -> None:
        self._encoders.pop(partition, None)

    async def _sweep(self, names: list[str]) -> None:
        """Forget the deleted ones of these partitions. A mistake costs one write a round trip."""
        with suppress(Error):  # the client's own calls report a lost controller
            for start in range(0, len(names), _NAMES_AT_ONCE):
                some = names[start : start + _NAMES_AT_ONCE]
                reply = await self._connection.request(None, wire.FindDeleted, some)
                for name in reply.partitions:
                    self.forget(name)
        self._next_sweep = max(2 * len(self._encoders), _FIRST_SWEEP)

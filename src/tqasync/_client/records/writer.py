"""Writes one stream's files in a record's folder. Every call here blocks."""

import secrets
from collections.abc import Mapping, Sequence

import pyarrow as pa
from msgspec.structs import replace

from tqasync._client.records.folder import Folder, Manifest, Origin, Part, StreamId
from tqasync._client.records.parts import RecordedStep, write_steps
from tqasync._client.records.schemas import unify_schemas
from tqasync.errors import ConfigError


class RecordWriter:
    """Adds a stream to a record: its manifest, its parts, and its manifest again."""

    def __init__(
        self,
        folder: Folder,
        origin: Origin,
        rank_id: tuple[int, int],
        pad: bytes,
        *,
        resumed: bool,
        is_restored: bool,
    ) -> None:
        """Begin the stream, unless the folder holds the record of another job.

        `resumed` is as in its manifest, and `is_restored` says that its queue has loaded a
        checkpoint. Either lets it add to the record of an earlier queue.
        """
        folder.create()
        streams = folder.streams()
        if last := _last_origin(folder, streams, rank_id):
            if other := last.differs_from(origin):
                raise ConfigError(
                    f"{folder} is of {other}, and a record holds one task with one dp_size: "
                    "give `record` a new folder, or remove that one"
                )
            if last.queue != origin.queue:
                if not (resumed or is_restored):
                    raise ConfigError(
                        f"{folder} is of another queue, whose job this one does not resume: "
                        "restore its checkpoint or load its state first, or give `record` a new "
                        "folder"
                    )
                resumed = True
        number = max((s.number + 1 for s in streams if s[:2] == rank_id), default=0)
        self._folder = folder
        self._stream = stream = StreamId(*rank_id, number, secrets.token_hex(4))
        self._manifest = Manifest(stream=str(stream), origin=origin, resumed=resumed)
        self._pad = pad
        self._parts = 0
        self._schemas: set[str] = set()
        folder.write_manifest(stream, self._manifest)
        pa.array([0])  # the first array imports pandas, which would hold up a training step

    def write(self, steps: Sequence[RecordedStep]) -> None:
        """Write the next part, of steps whose fields have the same types."""
        part = write_steps(self._folder, self._stream, self._parts, steps, self._pad)
        self._parts += 1
        if self._schemas and part.schema not in self._schemas:
            unify_schemas(self._folder, rewrite=False)  # now, in case this process is killed
        self._schemas.add(part.schema)

    def close(self, batches: int) -> None:
        """Mark the stream as complete, with so many batches yielded."""
        manifest = replace(self._manifest, parts=self._parts, batches=batches)
        self._folder.write_manifest(self._stream, manifest)
        unify_schemas(self._folder, rewrite=True)


def _last_origin(
    folder: Folder, streams: Mapping[StreamId, list[Part]], rank_id: tuple[int, int]
) -> Origin | None:
    """The origin of a rank's last stream, or else of another's. Empty streams do not count."""
    for stream in sorted(streams, key=lambda each: (each[:2] == rank_id, each), reverse=True):
        manifest = folder.read_manifest(stream)
        if streams[stream] or manifest.parts is None:
            return manifest.origin
    return None

"""`replay`, which yields the batches of a record again, with no queue."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from tensordict import TensorDict

from tqasync import _checks as checks
from tqasync._client.records.folder import Folder, Manifest, Part, StreamId, checked_url
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.stored_columns import BatchDecoder
from tqasync._codec.tags import decode_tags
from tqasync._formatting import abbreviate
from tqasync._plugins import scheme_of
from tqasync._settings import Settings, StrPath
from tqasync.errors import ConfigError, DataLost, NotFound
from tqasync.meta import BatchMeta
from tqasync.rank import Rank

if TYPE_CHECKING:
    from tqasync._client.records.parts import PartReader

logger = logging.getLogger("tqasync.client.reading.consumer")


def replay(
    url: StrPath,
    *,
    rank: Rank | None = None,
    storage_options: Mapping[str, Any] | None = None,
    allow_pickle: bool | None = None,
) -> Iterator[tuple[TensorDict, BatchMeta]]:
    """Yield each `(batch, meta)` that `stream(record=url)` yielded, in order and on the CPU.

    A loader's batches come as they were before its `transform`. If several streams wrote to the
    folder, as after a restart, they come one after another.

    Args:
        url: The record's folder, or its fsspec URL.
        rank: Whose batches to yield. A record of several data-parallel ranks needs it.
        storage_options: For the URL's file system. By default TQASYNC_STORAGE_OPTIONS.
        allow_pickle: Load pickled values, which can run code. By default TQASYNC_ALLOW_PICKLE.

    Raises:
        NotFound: There is no record at `url`, or it has nothing of `rank`.
        ConfigError: The record is of other ranks, of several jobs, or of a newer release.
        DataLost: The record is damaged. Iterating raises it at a damaged file, and after the last
            batch of a stream that was never closed. Iterating further goes on with the next stream.
    """
    url = checked_url(url, "the record's place")
    checks.instance("rank", rank, Rank | None, "a Rank(dp_rank, dp_size)")
    checks.require_pyarrow("replay")
    settings = Settings.load(storage_options=storage_options, allow_pickle=allow_pickle)
    folder = Folder(url, {} if scheme_of(url) == "file" else settings.storage_options)
    objects = ObjectCodec(allow_pickle=settings.allow_pickle)
    streams = _streams_of(folder, rank)
    pairs = zip_longest(streams, streams[1:])
    return chain.from_iterable([stream.batches(objects, later) for stream, later in pairs])


@dataclass(frozen=True)
class _RecordedStream:
    """The files of one stream."""

    folder: Folder
    id: StreamId
    manifest: Manifest
    parts: list[Part]

    @property
    def is_empty(self) -> bool:
        """Whether it closed without a step."""
        return self.manifest.parts == 0 and not self.parts

    def check_parts(self) -> None:
        count = len(self.parts) if self.manifest.parts is None else self.manifest.parts
        numbers = [part.number for part in self.parts]
        if missing := set(range(count)).difference(numbers):
            raise self.folder.damaged(f"the file {self.id}-{min(missing):08}-*.parquet is missing")
        if len(numbers) != count:
            raise self.folder.damaged(f"stream {self.id} has more files than it wrote")

    def batches(
        self, objects: ObjectCodec, later: "_RecordedStream | None"
    ) -> Iterator[tuple[TensorDict, BatchMeta]]:
        """Yield the batches, and then check what lies between this stream and the next."""
        last, count = None, 0
        for part in self.parts:
            reader = self._read(part)
            decoder = BatchDecoder(reader.columns(), objects)
            pad = objects.decode(memoryview(reader.index.pad))
            for start, step, metas in reader.steps():
                for rows, last in zip(step.rows, metas, strict=True):
                    if count == self.manifest.batches:  # it was left within this step
                        break
                    tags = decode_tags([step.tags[row] for row in rows], len(rows))
                    batch = decoder.decode([start + row for row in rows], pad)
                    count += 1
                    yield batch, replace(last, tags=tags)
        self._check_end(last, later)

    def _check_end(self, last: BatchMeta | None, later: "_RecordedStream | None") -> None:
        """Raise if steps may be missing after the `last` one, and warn if some come again."""
        first = next(later._read(later.parts[0]).steps())[2][0] if later and later.parts else None
        is_continued = False
        if later and last and first and _task_of(first) == _task_of(last):
            # Competing consumers run side by side, so an earlier number tells nothing of them.
            goes_back = self.manifest.origin.ranked or later.manifest.resumed
            is_continued = (0 if goes_back else last.step) <= first.step <= last.step + 1
            if first.step <= last.step:
                logger.warning(
                    "%s goes from step %d to step %d, where stream %s begins: it is of a "
                    "restarted trainer, or of a competing consumer",
                    *(self.folder, last.step, first.step, later.id),
                )
        if self.manifest.parts is None and not is_continued:
            steps = f"steps after step {last.step}" if last else "all its steps"
            raise DataLost(
                f"{self.folder} is incomplete: stream {self.id} has not closed, so {steps} may be "
                "missing. Its process still runs, was killed, or could not write"
                + (". Iterate further for the next stream" if later else "")
            )

    def _read(self, part: Part) -> "PartReader":
        from tqasync._client.records.parts import PartReader

        return PartReader(self.folder, part)


def _task_of(meta: BatchMeta) -> object:
    """The partition, task and epoch of a streamed meta."""
    return meta._lease_ref and meta._lease_ref.task


def _streams_of(folder: Folder, rank: Rank | None) -> list[_RecordedStream]:
    """Find a rank's streams, and check all that needs no part to be read."""
    listed = [
        _RecordedStream(folder, stream, folder.read_manifest(stream), parts)
        for stream, parts in folder.streams().items()
    ]
    if not listed:
        raise NotFound(
            f"{folder.safe_url} holds no record: name the folder that `record=` was given"
        )
    written = [stream for stream in listed if not stream.is_empty] or listed[-1:]
    origin = written[0].manifest.origin
    for stream in written:
        if other := stream.manifest.origin.differs_from(origin):
            raise ConfigError(
                f"{folder} mixes two jobs, since stream {stream.id} is of {other}: move the files "
                "of each job to a folder of their own"
            )
    dp_ranks = sorted({stream.id.dp_rank for stream in listed})
    if rank is None:
        if (origin.dp_size or len(dp_ranks)) > 1:
            raise ConfigError(
                f"{folder} is of several ranks: pass rank=Rank({dp_ranks[0]}, {origin.dp_size})"
            )
    elif rank.dp_size != (size := origin.dp_size if origin.ranked else 1):
        raise ConfigError(
            f"{folder} was made with dp_size={size}, not {rank.dp_size}: replay it with the same"
        )
    own = [stream for stream in listed if rank is None or stream.id.dp_rank == rank.dp_rank]
    if not own:
        known = abbreviate(map(str, dp_ranks), len(dp_ranks))
        raise NotFound(f"{folder} has nothing of {rank}, only of dp_rank {known}")
    replicas = {stream.id.replica for stream in own}
    replica = rank.replica if rank and rank.replica in replicas else min(replicas)
    own = [stream for stream in own if stream.id.replica == replica]
    if missing := set(range(own[-1].id.number)).difference(stream.id.number for stream in own):
        raise folder.damaged(f"all files of the stream number {min(missing)} are missing")
    for stream in own:
        stream.check_parts()
    return [stream for stream in own if not stream.is_empty]

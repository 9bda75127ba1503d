"""`replay`, which yields the batches of a record again, with no queue."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec.structs import replace
from tensordict import TensorDict

from tqasync import _checks as checks
from tqasync._client.records.folder import Folder, Manifest, Part, StreamId
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.stored_columns import BatchDecoder
from tqasync._codec.tags import decode_tags
from tqasync._formatting import abbreviate
from tqasync._plugins import scheme_of
from tqasync._settings import Settings, StrPath, checked_url
from tqasync._wire import TaskKey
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
    # Unlike one generator, a chain goes on with its next stream after an error.
    return chain.from_iterable(_replay(streams, index, objects) for index in range(len(streams)))


class _StepName(NamedTuple):
    task: TaskKey | None
    number: int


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

    def batches(self, objects: ObjectCodec) -> Iterator[tuple[TensorDict, BatchMeta]]:
        """Yield its batches, short of those of its last step that it never yielded."""
        every = (item for part in self.parts for item in self._batches_in(part, objects))
        return islice(every, self.manifest.batches)

    def _batches_in(
        self, part: Part, objects: ObjectCodec
    ) -> Iterator[tuple[TensorDict, BatchMeta]]:
        reader = self._read(part)
        decoder = BatchDecoder(reader.columns(), objects)
        pad = objects.decode(memoryview(reader.index.pad))
        for start, step, metas in reader.steps():
            for rows, meta in zip(step.rows, metas, strict=True):
                tags = decode_tags([step.tags[row] for row in rows], len(rows))
                yield decoder.decode([start + row for row in rows], pad), replace(meta, tags=tags)

    def step(self, end: Literal[0, -1]) -> _StepName:
        """Its first or its last step."""
        meta = list(self._read(self.parts[end]).steps())[end][2][0]
        return _StepName(meta._lease_ref.task if meta._lease_ref else None, meta.step)

    def _read(self, part: Part) -> "PartReader":
        from tqasync._client.records.parts import PartReader

        return PartReader(self.folder, part)


def _replay(
    streams: list[_RecordedStream], index: int, objects: ObjectCodec
) -> Iterator[tuple[TensorDict, BatchMeta]]:
    """Yield one stream's batches. Then raise if steps may be missing before the next stream's."""
    stream, folder = streams[index], streams[index].folder
    yield from stream.batches(objects)
    later = next((each for each in islice(streams, index + 1, None) if each.parts), None)
    if stream.manifest.parts is not None and not later:
        return
    last = next((streams[at].step(-1) for at in range(index, -1, -1) if streams[at].parts), None)
    is_continued = False
    if later:
        first = later.step(0)
        number = last.number if last else -1
        if last is None or last.task == first.task:
            # Competing consumers run side by side, so an earlier number tells nothing of them.
            may_go_back = stream.manifest.origin.ranked or later.manifest.resumed
            is_continued = (0 if may_go_back else number) <= first.number <= number + 1
            if stream.parts and first.number != number + 1:
                logger.warning(
                    "%s goes from step %d to step %d, where stream %s begins: it is of a "
                    "restarted trainer, or of a competing consumer",
                    *(folder, number, first.number, later.id),
                )
    if stream.manifest.parts is None and not is_continued:
        steps = f"steps after step {last.number}" if last else "its steps"
        raise DataLost(
            f"{folder} is incomplete: stream {stream.id} has not closed, so {steps} may be "
            "missing. Its process still runs, was killed, or could not write"
            + (". Iterate further for the next stream" if later else "")
        )


def _streams_of(folder: Folder, rank: Rank | None) -> list[_RecordedStream]:
    """Find a rank's streams, and check all that needs no part to be read."""
    listed = [
        _RecordedStream(folder, stream, folder.read_manifest(stream), parts)
        for stream, parts in folder.streams().items()
    ]
    if not listed:
        raise NotFound(
            f"{folder.location} holds no record: name the folder that `record=` was given"
        )
    written = [stream for stream in listed if not stream.is_empty] or listed[-1:]
    _check_one_job(written, listed)
    origin = written[0].manifest.origin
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


def _check_one_job(written: list[_RecordedStream], listed: list[_RecordedStream]) -> None:
    """Refuse written streams of several tasks, or of several queues that resumed nothing."""
    resuming = {stream.manifest.origin.queue for stream in listed if stream.manifest.resumed}
    first_queue = None
    for stream in written:
        origin = stream.manifest.origin
        other = origin.differs_from(written[0].manifest.origin)
        if origin.queue not in resuming:
            first_queue = first_queue or origin.queue
            other = other or ("another queue" if origin.queue != first_queue else None)
        if other:
            raise ConfigError(
                f"{stream.folder} mixes two jobs, since stream {stream.id} is of {other}: move the "
                "files of each job to a folder of their own"
            )

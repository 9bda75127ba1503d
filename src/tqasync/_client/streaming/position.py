"""Tracks a stream's position, and saves it as the `state_dict` of docs/resume.md."""

import json
from collections import deque
from collections.abc import Mapping
from typing import Annotated, Any, Final, Self, TypeAlias

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._client.connection import Connection
from tqasync._client.streaming.options import StreamOptions
from tqasync.errors import ConfigError

VERSION: Final = 1

Count: TypeAlias = Annotated[int, Meta(ge=0, lt=2**53)]


class SavedState(Struct, frozen=True, kw_only=True):
    """The base of what a `state_dict` returns.

    It is flat, with the same keys always, since torch.distributed.checkpoint loads in place.
    """

    version: int = field(name="version", default=VERSION)

    @classmethod
    def read(cls, state: object, owner: object) -> Self:
        """Parse a state that a user gives. Errors name `owner`."""
        if not isinstance(state, Mapping):
            raise ConfigError(f"{owner!r} expected a state_dict(), not a {type(state).__name__}")
        if isinstance(version := state.get("version"), int) and version > VERSION:
            raise ConfigError(
                f"{owner!r} was given a state of version {version}, but this release of tqasync "
                f"reads up to version {VERSION}: upgrade it"
            )
        try:
            if version != VERSION:
                raise ValueError(f"its `version` is {version!r}")
            return msgspec.convert(dict(state), cls)
        except (ValueError, msgspec.ValidationError) as error:
            raise ConfigError(
                f"{owner!r} was given a state that is damaged, or not of its kind: {error}"
            ) from None

    def as_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


class FeedDetails(Struct, frozen=True, omit_defaults=True):
    """What a stream's state has of a watermark beyond its keys, which must stay as they are.

    It is stored as JSON, on a second line of `sampler`. Attributes that a later release adds are
    passed over.
    """

    recipe: wire.Recipe | None = field(name="recipe", default=None)
    checksum: Count = field(name="checksum", default=0)


class StreamState(SavedState, frozen=True, kw_only=True):
    """A stream's saved position. It names no rank, so that all of a cohort save the same."""

    partition: str = field(name="partition")
    task: str = field(name="task")
    step_size: Count = field(name="step_size")
    sampler: str = field(name="sampler")
    epoch: Count = field(name="epoch")
    step: Count = field(name="step")
    rows: Count = field(name="rows")
    digest: Count = field(name="digest")
    cursor: Annotated[float, Meta(ge=-1, le=2**53)] = field(name="cursor")
    reach: Count = field(name="reach")
    recipe: Count = field(name="recipe")
    batch: Count = field(name="batch")
    base: Count = field(name="base")

    @classmethod
    def of(cls, options: StreamOptions, epoch: int, mark: wire.Watermark) -> Self:
        partition, task, _ = options.key
        config = options.config
        sampler = f"{config.sampler} {json.dumps(config.sampler_options, sort_keys=True)}"
        if mark.feed:
            details = FeedDetails(mark.feed, mark.checksum)
            sampler += f"\n{msgspec.json.encode(details).decode()}"
        return cls(
            partition=partition,
            task=task,
            epoch=epoch,
            sampler=sampler,
            step_size=config.step_size,
            step=mark.steps,
            rows=mark.rows,
            digest=mark.digest,
            cursor=mark.cursor,
            reach=mark.reach,
            recipe=mark.recipe,
            batch=mark.batch,
            base=mark.base,
        )

    def __post_init__(self) -> None:
        self._details()  # so that `read` finds it if they are damaged

    def _details(self) -> FeedDetails:
        try:
            details = msgspec.json.decode(self.sampler.partition("\n")[2] or "{}", type=FeedDetails)
            msgspec.msgpack.encode(details)  # which has no integers beyond 64 bits
        except (msgspec.DecodeError, OverflowError, RecursionError) as error:
            raise ValueError(f"the second line of `sampler` cannot be read: {error}") from None
        return details

    @property
    def mark(self) -> wire.Watermark:
        details = self._details()
        feed = self.recipe, self.batch, self.base, details.checksum, details.recipe
        return wire.Watermark(self.step, self.rows, self.digest, self.cursor, self.reach, *feed)

    def check(self, options: StreamOptions, owner: object) -> None:
        """Raise unless a step means the same to a stream with these options."""
        own = self.of(options, options.epoch, replace(self.mark, feed=None)).as_dict()
        given = self.as_dict() | {"sampler": self.sampler.partition("\n")[0]}
        labels = {"step_size": "batch_size x dp_size"}
        differences = [
            f"{labels.get(key, key)} {saved!r}, not {own[key]!r}"
            for key, saved in given.items()
            if saved != own[key]
        ]
        if differences:
            size, rest = divmod(self.step_size, options.config.shares)
            fits = not rest and self.step_size != own["step_size"]
            same = f"use the same (batch_size={size} here)" if fits else "use the same"
            raise ConfigError(
                f"{owner!r} cannot load a state that was saved with {', and '.join(differences)}: "
                f"{same}, or restore a checkpoint of the queue and load no state"
            )


class PositionTracker:
    """Tracks the position that a stream's `state_dict` would save now.

    A step counts once its last micro-batch has been yielded, and `lag` batches more: a wrapper that
    reads ahead has not passed those on. Reaching the end stands for one of them.
    """

    def __init__(
        self, lag: int, start: wire.Watermark | None = None, *, loaded: bool = False
    ) -> None:
        self.start = start or wire.Watermark()
        self.loaded = loaded
        """Whether `start` comes from a state, and no stream has resumed from it yet."""

        self.ended = False
        self._lag = lag
        self._yields = 0
        self._steps: deque[tuple[int, wire.Watermark]] = deque(maxlen=lag + 2)

    @property
    def yields(self) -> int:
        """How many batches have been yielded."""
        return self._yields

    @property
    def mark(self) -> wire.Watermark:
        counted = self._yields + self.ended - self._lag
        marks = (mark for yields, mark in reversed(self._steps.copy()) if yields <= counted)
        return next(marks, self.start)

    @property
    def is_past_first_step(self) -> bool:
        """Whether the stream has ended, or has yielded a batch of its second step."""
        if self.ended or not self._steps:
            return self.ended
        yields, mark = self._steps[0]
        is_later_step = mark.steps > self.start.steps + 1
        return self._yields > yields or (self._yields == yields and is_later_step)

    @property
    def next_epoch(self) -> wire.Watermark:
        """The start of a later epoch, which is to have the same source, batch size and weights."""
        recipe = self.mark.feed
        if recipe and not recipe.reweights:
            recipe = replace(recipe, legacy=None)
        return wire.Watermark(feed=recipe)

    def add_step(self, yields: int, mark: wire.Watermark) -> None:
        """Note a step that has begun, and is whole once so many batches have been yielded."""
        self._steps.append((yields, mark))

    def record_yield(self) -> None:
        """Count a yielded batch. It is one assignment, which Ctrl-C cannot split."""
        self._yields += 1

    def reset(self, *, loaded: bool) -> None:
        """Forget the steps that were yielded. With `loaded`, `start` still comes from a state."""
        self.start, self.loaded = self.start if loaded else wire.Watermark(), loaded
        self._yields = 0
        self._steps.clear()

    def clear_lag(self) -> None:
        """Count every yielded batch, since none is still waiting to be used."""
        self._lag = 0


def with_recipe(mark: wire.Watermark, earlier: wire.Watermark | None) -> wire.Watermark:
    """A watermark from the controller, which leaves out a recipe that it has sent before."""
    return replace(mark, feed=earlier.feed) if earlier and earlier.feed and not mark.feed else mark


async def seek(connection: Connection, options: StreamOptions, mark: wire.Watermark) -> None:
    """Move the task of a stream with these options to a saved position."""
    rank_id = options.params.rank_id
    await connection.request(options.timeout, wire.Seek, options.key, options.config, rank_id, mark)

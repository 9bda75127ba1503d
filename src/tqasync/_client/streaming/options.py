"""The arguments of a stream: their defaults and checks, and their types as keywords.

docs/interface.md describes each. Two decorators put such keywords in a function's signature.
"""

import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, wraps
from inspect import Parameter, signature
from types import NoneType
from typing import (
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Required,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
)

import msgspec
import torch

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._client.fetch.device import DeviceMover
from tqasync._codec.nesting import NestingError, check_nesting
from tqasync._codec.numbers import NUMBER
from tqasync._codec.tags import to_builtin
from tqasync._schema import FieldKey, field_name, is_within, parents_of, show_field
from tqasync._settings import ConnectSettings, StrPath, checked_url
from tqasync.errors import ConfigError
from tqasync.rank import Rank

P = ParamSpec("P")
Built = TypeVar("Built")
Owner = TypeVar("Owner")
Result = TypeVar("Result")
_Method: TypeAlias = Callable[Concatenate[Owner, P], Result]


@dataclass(frozen=True)
class RecordTarget:
    """A checked `record`, with the rank to record as. A shard's may differ from its stream's."""

    url: str
    rank: Rank | None

    @classmethod
    def of(cls, record: object, rank: Rank | None) -> Self:
        url = checked_url(record, "record")
        checks.require_pyarrow("record=")
        return cls(url, rank)

    def __fspath__(self) -> str:
        return self.url


@dataclass(frozen=True)
class StreamOptions:
    """The arguments of `Queue.stream`, and the forms in which the controller is sent them."""

    partition: str
    _: KW_ONLY
    task: str
    fields: Iterable[FieldKey]
    batch_size: int
    micro_batch_size: int | None = None
    rank: Rank | None = None
    epoch: int = 0
    sampler: str = "fifo"
    sampler_options: Mapping[str, Any] | None = None
    tail: Literal["keep", "pad", "drop"] = "keep"
    ack: Literal["auto", "manual"] = "auto"
    ack_lag: int = 0
    prefetch: int = 2
    max_steps: int | None = None
    max_wait: float | None = None
    timeout: float | None = None
    pad: Mapping[Any, Any] | None = None
    device: torch.device | str | int | None = None
    pin_memory: bool = False
    max_unacked: int | None = None
    max_deliveries: int | None = None
    balance: FieldKey | None = None
    max_tokens: int | None = None
    totals: Iterable[str] | None = None
    progress: bool = False
    copy: bool = True
    lease_timeout: float | None = None
    mini_batches: int = 1
    passes: int = 1
    align: int = 1
    record: StrPath | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(checks.list_of("fields", self.fields)))
        object.__setattr__(self, "timeout", checks.seconds("timeout", self.timeout))
        checks.instance("rank", self.rank, Rank | None, "a Rank(dp_rank, dp_size)")
        if not isinstance(self.record, RecordTarget | None):
            object.__setattr__(self, "record", RecordTarget.of(self.record, self.rank))
        # Each of these checks the arguments that it is made from.
        _ = self.key, self.config, self.params, self.fillers, DeviceMover.check(self.device)

    @cached_property
    def key(self) -> wire.TaskKey:
        partition, task = checks.name("partition", self.partition), checks.name("task", self.task)
        return partition, task, checks.integer("epoch", self.epoch, least=0)

    @cached_property
    def config(self) -> wire.TaskConfig:
        """The arguments on which all consumers of the task must agree."""
        size = checks.integer("batch_size", self.batch_size)
        micro = checks.integer_or_none("micro_batch_size", self.micro_batch_size)
        if micro and size % micro:
            raise ConfigError(
                f"micro_batch_size={micro} does not divide batch_size={size}: choose one that does"
            )
        try:
            check_nesting(self.sampler_options)
            options = msgspec.to_builtins(dict(self.sampler_options or {}), enc_hook=to_builtin)
            msgspec.convert(options, dict[str, Any])
        except NestingError as error:
            raise ConfigError(f"sampler_options {error}") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"sampler_options must be a dict of plain values: {error}") from None
        fields = tuple(sorted(set(map(field_name, self.fields))))
        balance, balance_tag = self._field_or_tag_to_balance(fields)
        mini_batches, passes = self._mini_batches_and_passes(size)
        if self.max_tokens is not None and (micro or self.balance is None):
            raise ConfigError(
                "max_tokens counts the tag or the tokens of the field in `balance`, and "
                "takes the place of micro_batch_size: give the first, and leave out the second"
            )
        totals = {checks.name("a tag", tag) for tag in checks.list_of("totals", self.totals or ())}
        return wire.TaskConfig(
            fields=fields,
            batch_size=size,
            micro_batch_size=None if micro == size else micro,
            ranked=self.rank is not None,
            dp_size=self.rank.dp_size if self.rank else None,
            replicas=self.rank.replicas if self.rank else 1,
            sampler=checks.name("sampler", self.sampler),
            sampler_options=options,
            tail=checks.one_of("tail", self.tail, ("keep", "pad", "drop")),
            max_deliveries=checks.integer_or_none("max_deliveries", self.max_deliveries),
            balance=balance,
            max_tokens=checks.integer_or_none("max_tokens", self.max_tokens),
            totals=tuple(sorted(totals)),
            mini_batches=mini_batches,
            passes=passes,
            align=checks.integer("align", self.align),
            balance_tag=balance_tag,
        )

    def _field_or_tag_to_balance(self, fields: Sequence[str]) -> tuple[str | None, str | None]:
        """`balance` as a field if it is among these, or else as a tag."""
        if self.balance is None:
            return None, None
        name = field_name(self.balance)
        if any(name == field or is_within(name, field) for field in fields):
            return name, None
        if not isinstance(self.balance, str):
            raise ConfigError(f"balance={show_field(name)} must be one of `fields`: add it there")
        return None, name

    def _mini_batches_and_passes(self, batch_size: int) -> tuple[int, int]:
        mini_batches = checks.integer("mini_batches", self.mini_batches)
        passes = checks.integer("passes", self.passes)
        if mini_batches > batch_size:
            counted = "groups, which stay whole" if self.sampler == "group" else "rows"
            raise ConfigError(
                f"a share cannot fill mini_batches={mini_batches}, since batch_size={batch_size} "
                f"counts one rank's {counted}: lower the first, or raise the second"
            )
        if mini_batches * passes > wire.MAX_MINI_STEPS:
            raise ConfigError(
                f"mini_batches={mini_batches} times passes={passes} is over the "
                f"{wire.MAX_MINI_STEPS} mini-steps that a step may have: lower either"
            )
        return mini_batches, passes

    @cached_property
    def params(self) -> wire.ConsumerParams:
        """The arguments that are this consumer's own."""
        manual = checks.one_of("ack", self.ack, ("auto", "manual")) == "manual"
        lag = checks.integer("ack_lag", self.ack_lag, least=0)
        if manual and lag:
            raise ConfigError('ack_lag delays automatic acks: leave it out with ack="manual"')
        limit = checks.integer_or_none("max_unacked", self.max_unacked)
        if limit is not None and limit < (needed := self.batch_size * (1 + lag)):
            raise ConfigError(f"max_unacked={limit} would never let a step go: make it {needed}+")
        lease_timeout = checks.positive_seconds("lease_timeout", self.lease_timeout)
        if lease_timeout and self.rank:
            raise ConfigError(
                "lease_timeout is for consumers that compete for rows, since no other could take "
                "a rank's share: leave out lease_timeout, or `rank`"
            )
        return wire.ConsumerParams(
            rank_id=(self.rank.dp_rank, self.rank.replica) if self.rank else (0, 0),
            manual=manual,
            prefetch=checks.integer("prefetch", self.prefetch, least=0),
            max_steps=checks.integer_or_none("max_steps", self.max_steps, least=0),
            max_wait=checks.seconds("max_wait", self.max_wait),
            max_unacked=limit,
            has_ack_lag=lag > 0,
            progress=bool(self.progress),
            lease_timeout=lease_timeout,
        )

    @property
    def writes_record(self) -> bool:
        """Whether it writes to `record`. Of replicas that get the same steps, only one does."""
        is_copy = self.rank is not None and self.rank.replica > 0 and self.rank.replicas is not None
        return self.record is not None and not is_copy

    @cached_property
    def fillers(self) -> dict[str, Any]:
        return fillers(self.pad, self.config.fields)


StreamOptions.__init__.__qualname__ = "stream"  # which a TypeError about an argument names


def fillers(pad: Mapping[Any, Any] | None, fields: Sequence[str]) -> dict[str, Any]:
    """Check `pad`, and return its values by flat field name."""
    if not isinstance(pad, Mapping | None):
        raise ConfigError(f"pad must map fields to values, such as {{'ids': 0}}, not {pad!r}")
    by_name = {field_name(key): value for key, value in (pad or {}).items()}
    if not by_name:
        return by_name
    read, parents = set(fields), {parent for key in fields for parent in parents_of(key)}
    for name, value in by_name.items():
        if name not in parents and read.isdisjoint([name, *parents_of(name)]):
            raise ConfigError(f"pad names {show_field(name)}, which is not among `fields`")
        if not isinstance(value, NUMBER):
            raise ConfigError(f"pad for {show_field(name)} must be a number, not {value!r}")
    return by_name


class _SharedArguments(TypedDict, total=False):
    """The arguments that a stream and a shard take alike."""

    micro_batch_size: int | None
    sampler: str
    sampler_options: Mapping[str, Any] | None
    tail: Literal["keep", "pad", "drop"]
    ack: Literal["auto", "manual"]
    ack_lag: int
    max_steps: int | None
    max_wait: float | None
    timeout: float | None
    pad: Mapping[Any, Any] | None
    device: torch.device | str | int | None
    pin_memory: bool
    max_unacked: int | None
    max_deliveries: int | None
    balance: FieldKey | None
    max_tokens: int | None
    totals: Iterable[str] | None
    progress: bool
    copy: bool
    mini_batches: int
    passes: int
    align: int
    record: StrPath | None


class StreamArguments(_SharedArguments, total=False):
    """The keywords of `Queue.stream`."""

    task: Required[str]
    fields: Required[Iterable[FieldKey]]
    batch_size: Required[int]
    rank: Rank | None
    epoch: int
    prefetch: int
    lease_timeout: float | None


class DatasetArguments(ConnectSettings, StreamArguments):
    """The keywords of `StreamingDataset` and `tqasync.stream`, which also connect."""


class ShardArguments(ConnectSettings, _SharedArguments, total=False):
    """The keywords of `DatasetManager.get_dataset_shard`. None leaves the choice to the manager."""

    task: str | None
    fields: Iterable[FieldKey] | None
    batch_size: int | None
    epoch: int | None
    prefetch: int | None


def lists_keywords(function: Callable[P, Result]) -> Callable[P, Result]:
    """Make `inspect.signature` and `help` list the keywords of a last `**name: Unpack[...]`."""
    own = signature(function)
    *parameters, rest = own.parameters.values()
    (keywords,) = typing.get_args(rest.annotation)
    hints = typing.get_type_hints(keywords)
    for name in sorted(hints, key=lambda name: name not in keywords.__required_keys__):
        hint = hints[name]
        optional = NoneType in typing.get_args(hint)
        default = None if optional else getattr(StreamOptions, name, rest.empty)
        parameters.append(Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=hint))
    vars(function)["__signature__"] = own.replace(parameters=[*parameters, rest])
    return function


def takes_arguments_of(
    build: Callable[P, Built],
) -> Callable[[Callable[[Owner, Built], Result]], _Method[Owner, P, Result]]:
    """Make a method that takes an options object take the arguments of `build` instead.

    `inspect.signature` and type checkers see those arguments too.
    """

    def decorate(method: Callable[[Owner, Built], Result]) -> _Method[Owner, P, Result]:
        @wraps(method)
        def spread(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> Result:
            return method(self, build(*args, **kwargs))

        own = signature(method)
        parameters = [own.parameters["self"], *signature(build).parameters.values()]
        vars(spread)["__signature__"] = own.replace(parameters=parameters)
        return spread

    return decorate

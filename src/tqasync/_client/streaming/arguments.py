"""The arguments of a stream as typed keywords, and decorators that put keywords in a signature.

`StreamOptions` checks them and has their defaults, and docs/interface.md describes each.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from types import NoneType
from typing import (
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Required,
    TypedDict,
    TypeVar,
    get_args,
    get_type_hints,
)

import torch

from tqasync._client.settings import ConnectSettings
from tqasync._client.streaming.options import StreamOptions
from tqasync._schema import FieldKey
from tqasync.rank import Rank

P = ParamSpec("P")
Built = TypeVar("Built")
Owner = TypeVar("Owner")
Result = TypeVar("Result")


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


class StreamArguments(_SharedArguments, total=False):
    """The keywords of `Queue.stream`."""

    task: Required[str]
    fields: Required[Iterable[FieldKey]]
    batch_size: Required[int]
    rank: Rank | None
    epoch: int
    prefetch: int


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
    signature = inspect.signature(function)
    *parameters, rest = signature.parameters.values()
    (keywords,) = get_args(rest.annotation)
    for name, hint in get_type_hints(keywords).items():
        default = None if NoneType in get_args(hint) else getattr(StreamOptions, name, rest.empty)
        parameters.append(
            inspect.Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=hint)
        )
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    return function


def takes_arguments_of(
    build: Callable[P, Built],
) -> Callable[[Callable[[Owner, Built], Result]], Callable[Concatenate[Owner, P], Result]]:
    """Make a method that takes an options object take the arguments of `build` instead.

    `inspect.signature` and type checkers see those arguments too.
    """

    def decorate(
        method: Callable[[Owner, Built], Result],
    ) -> Callable[Concatenate[Owner, P], Result]:
        @wraps(method)
        def spread(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> Result:
            return method(self, build(*args, **kwargs))

        own = inspect.signature(method)
        parameters = [own.parameters["self"], *inspect.signature(build).parameters.values()]
        vars(spread)["__signature__"] = own.replace(parameters=parameters)
        return spread

    return decorate

"""`DataConfig` and `ExecutionOptions`: which datasets are split, and how each is prepared."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from tqasync import _checks as checks
from tqasync._client.writes.arguments import declared_types
from tqasync._feeds.placements import Collocated, Placement, ReservedResources
from tqasync._feeds.worker import FeedTransform
from tqasync._ray_compat import is_execution_options, with_execution_options
from tqasync._schema import FieldKey, show_field
from tqasync.errors import ConfigError, SchemaError

if TYPE_CHECKING:
    import ray.data

AnyOptions: TypeAlias = "ExecutionOptions | ray.data.ExecutionOptions"


@dataclass(frozen=True)
class ExecutionOptions:
    """How a source is cut into batches, and how and where each is prepared.

    A batch's rows depend on the source, `batch_size`, `shuffle`, `seed` and its number alone.
    `batch_size` and `prefetch` are also what a shard's stream has unless it is given others. The
    arguments that are not listed here mean what they do in `Queue.feed`.

    Args:
        keeps_row_count: Says that `transform` returns as many rows as it is given, so that shards
            have a length. A batch for which that is false fails the pass.
        max_cpus: The most workers that the dataset may have. It always has one.
        max_gpus: The most GPUs that its workers may share. With 0 they use none.

    Raises:
        ConfigError: An argument is wrong.
        SchemaError: A field is both `ragged` and, by `dtypes`, an object.
    """

    workers: Placement = Collocated()  # noqa: RUF009 - it is frozen
    transform: FeedTransform | None = None
    batch_size: int = 64
    shuffle: bool = False
    prefetch: int = 2
    _: KW_ONLY
    seed: int = 0
    timeout: float | None = None
    max_restarts: int = 3
    dtypes: Mapping[Any, Any] | None = field(default=None, hash=False)
    ragged: Iterable[FieldKey] | Mapping[Any, int] | None = field(default=None, hash=False)
    ordered: bool = True
    keeps_row_count: bool = False
    max_cpus: float | None = None
    max_gpus: float | None = None

    def __post_init__(self) -> None:
        _checked_values(self)
        if self.ragged and not isinstance(self.ragged, Mapping):  # an iterator is read only once
            vars(self)["ragged"] = checks.list_of("ragged", self.ragged)
        declared = declared_types(self.ragged, self.dtypes)
        for name in declared.ragged:
            if declared.dtypes.get(name) == "object":
                raise SchemaError(
                    f"field {show_field(name)} cannot be both ragged and an object: "
                    "leave it out of `ragged`"
                )


def normalized(options: ExecutionOptions) -> ExecutionOptions:
    """Return the options with plain Python values, which can be sent to the controller."""
    plain = copy.copy(options)  # `replace` would call a subclass's constructor
    vars(plain).update(_checked_values(options))
    return plain


def _checked_values(options: ExecutionOptions) -> dict[str, Any]:
    placements = "Collocated(), Processes(n) or Remote(n)"
    checks.instance("workers", options.workers, Placement, placements)
    values = {
        "prefetch": checks.integer("prefetch", options.prefetch, least=0),
        "batch_size": checks.integer("batch_size", options.batch_size),
        "shuffle": bool(checks.one_of("shuffle", options.shuffle, (True, False))),
        "seed": checks.integer("seed", options.seed, least=0),
        "timeout": checks.seconds("timeout", options.timeout),
        "max_restarts": checks.integer("max_restarts", options.max_restarts, least=0),
        "ordered": bool(checks.one_of("ordered", options.ordered, (True, False))),
    }
    checks.one_of("keeps_row_count", options.keeps_row_count, (True, False))
    for what, limit in (("max_cpus", options.max_cpus), ("max_gpus", options.max_gpus)):
        if limit is not None:
            _check_amount(what, limit)
    options.workers.check_gpu_limit(options.max_gpus)
    checks.instance("transform", options.transform, Callable | None, "a function or a class")
    return values


def _check_amount(what: str, amount: object) -> None:
    if not isinstance(amount, Real) or not 0 <= float(amount) < inf:
        raise ConfigError(f"{what} must be a number of at least 0, not {amount!r}")


def _limited_as(ray_options: Any, options: ExecutionOptions) -> ExecutionOptions:
    """Return a copy of the options with the resource limits of Ray's own `ExecutionOptions`."""
    limits, limited = ray_options.resource_limits, copy.copy(options)
    given = {"max_cpus": limits.cpu, "max_gpus": limits.gpu}
    vars(limited).update({name: limit for name, limit in given.items() if limit < inf})
    return limited


class DatasetConfig(NamedTuple):
    """What `DataConfig.configure` decides for one dataset. Change it with `_replace`."""

    source: Any
    split: bool
    options: ExecutionOptions
    nodes: tuple[str, ...] = ()
    """Where `Remote` workers go, unless they name nodes of their own."""


class DataConfig:
    """Tells a `DatasetManager` which datasets to split, and how to prepare each.

    Args:
        datasets_to_split: The names of the datasets of which each rank gets a part, or "all".
            Every rank gets all rows of the others.
        execution_options: One `ExecutionOptions` for all datasets, or a dict of them by name.
            Ray's own are taken too: their resource limits are added to the default options.
        enable_shard_locality: Whether Ray workers are placed on the nodes of the ranks. That never
            changes a rank's rows.

    Raises:
        ConfigError: An argument is wrong.
    """

    def __init__(
        self,
        datasets_to_split: Literal["all"] | Iterable[str] = "all",
        execution_options: "AnyOptions | Mapping[str, AnyOptions] | None" = None,
        enable_shard_locality: bool = True,
    ) -> None:
        self._to_split: list[str] | None = None
        if datasets_to_split != "all":
            names = checks.list_of("datasets_to_split", datasets_to_split)
            self._to_split = [checks.name("a dataset's name", name) for name in names]
        given = execution_options
        self._options = dict(given) if isinstance(given, Mapping) else {}
        self._common = None if isinstance(given, Mapping) else given
        expected = "an ExecutionOptions of tqasync or Ray, or a dict of them by dataset"
        for options in (self._common, *self._options.values()):
            if not is_execution_options(options):
                checks.instance("execution_options", options, ExecutionOptions | None, expected)
        self._locality = enable_shard_locality
        self._training = ReservedResources()

    @staticmethod
    def default_ingest_options() -> ExecutionOptions:
        """The options of a dataset that has none. A subclass may give others."""
        return ExecutionOptions()

    def set_train_total_resources(self, cpus: float, gpus: float) -> None:
        """Have pools leave these free: they shrink to the other CPUs, and use the other GPUs."""
        for what, amount in (("cpus", cpus), ("gpus", gpus)):
            _check_amount(what, amount)
        self._training = ReservedResources(cpus, gpus)

    def configure(
        self,
        datasets: Mapping[str, Any],
        world_size: int,
        worker_node_ids: Sequence[str] | None,
    ) -> dict[str, DatasetConfig]:
        """Decide each dataset's `source`, `split`, `options` and `nodes`. Override at will."""
        nodes = tuple(worker_node_ids or ()) if self._locality else ()
        configs = {}
        for name, source in datasets.items():
            split = self._to_split is None or name in self._to_split
            options: Any = self._options.get(name) or self._common or self.default_ingest_options()
            configs[name] = DatasetConfig(source, split, options, nodes)
            if is_execution_options(options):
                default = self.default_ingest_options()
                own = ExecutionOptions() if is_execution_options(default) else default
                limited = with_execution_options(source, options), split, _limited_as(options, own)
                configs[name] = DatasetConfig(*limited, nodes)
        return configs

    def _check_names(self, datasets: Collection[str]) -> None:
        """Refuse options that name a dataset which is not there.

        A misspelt name would give every rank the same rows, or leave out a transform.
        """
        named = {"datasets_to_split": self._to_split or (), "execution_options": self._options}
        for what, names in named.items():
            if unknown := [name for name in names if name not in datasets]:
                raise ConfigError(
                    f"{what} names {unknown[0]!r}, but the datasets are {sorted(datasets)}"
                )

"""`Rank`, which identifies a consumer within a distributed job."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tqasync import _checks as checks
from tqasync.errors import ConfigError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Rank:
    """A consumer's data-parallel rank and replica.

    Args:
        dp_rank: Each data-parallel rank gets its own rows.
        dp_size: How many there are, moving in lockstep. With None each takes rows at its own pace.
        replica: All replicas of one `dp_rank` get the same rows.
        replicas: How many there are. With None any number may read, each from the first step.

    Raises:
        ConfigError: `dp_rank` or `replica` is out of range.
    """

    dp_rank: int
    dp_size: int | None
    replica: int = 0
    replicas: int | None = 1

    def __post_init__(self) -> None:
        for name, count in (("dp_rank", "dp_size"), ("replica", "replicas")):
            index = checks.integer(name, getattr(self, name), least=0)
            size = checks.integer_or_none(count, getattr(self, count))
            if size is not None and index >= size:
                raise ConfigError(
                    f"{name} {index} is out of range: with {count}={size} it is 0 to {size - 1}"
                )
            object.__setattr__(self, name, index)
            object.__setattr__(self, count, size)

    @classmethod
    def from_env(cls, model_parallel: int = 1, *, pipeline_parallel: int = 1) -> Self:
        """Read torchrun's RANK and WORLD_SIZE, in Megatron's order: the pipeline is outermost.

        Each `dp_rank` has `model_parallel * pipeline_parallel` replicas, so every stage of a
        pipeline gets the same rows.

        Args:
            model_parallel: How many consecutive ranks share a `dp_rank` within one stage: the
                tensor-parallel size times the context-parallel size.
            pipeline_parallel: The number of stages. Each is a block of consecutive ranks.

        Raises:
            ConfigError: A variable is missing, or the sizes do not divide WORLD_SIZE.
        """
        width = checks.integer("model_parallel", model_parallel)
        stages = checks.integer("pipeline_parallel", pipeline_parallel)
        try:
            rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        except (KeyError, ValueError):
            raise ConfigError(
                "Rank.from_env needs integers in RANK and WORLD_SIZE: "
                "start the program with torchrun, or pass Rank(dp_rank, dp_size)"
            ) from None
        if not 0 <= rank < world:
            raise ConfigError(f"RANK={rank} is out of range for WORLD_SIZE={world}")
        if world % (width * stages):
            pipeline = f" times pipeline_parallel={stages}" if stages > 1 else ""
            raise ConfigError(
                f"model_parallel={width}{pipeline} does not divide WORLD_SIZE={world}"
            )
        stage, rank_in_stage = divmod(rank, world // stages)
        dp_rank, replica_in_stage = divmod(rank_in_stage, width)
        replicas = width * stages
        return cls(dp_rank, world // replicas, stage * width + replica_in_stage, replicas)

    @classmethod
    def from_mesh(cls, mesh: "DeviceMesh", dp_dim: str | tuple[str, ...] = "dp") -> Self:
        """Read this process's coordinate in a device mesh.

        Args:
            mesh: A mesh with named dimensions.
            dp_dim: The dimensions, one or several, along which rows are split. They are repeated
                along the rest.

        Raises:
            ConfigError: The mesh lacks such a dimension, or this process.
        """
        names = mesh.mesh_dim_names or ()
        split = (dp_dim,) if isinstance(dp_dim, str) else dp_dim
        if not set(split) <= set(names):
            raise ConfigError(f"the mesh has dimensions {names}, not {dp_dim!r}: pass dp_dim=")
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise ConfigError("this process is not part of the mesh")
        dp_rank, dp_size, replica, replicas = 0, 1, 0, 1
        for name, index, size in zip(names, coordinate, mesh.shape, strict=True):
            if name in split:
                dp_rank, dp_size = dp_rank * size + index, dp_size * size
            else:
                replica, replicas = replica * size + index, replicas * size
        return cls(dp_rank, dp_size, replica, replicas)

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
    def from_env(cls, model_parallel: int = 1) -> Self:
        """Read torchrun's RANK and WORLD_SIZE.

        Args:
            model_parallel: So many consecutive ranks are replicas of one `dp_rank`.

        Raises:
            ConfigError: A variable is missing, or `model_parallel` does not divide WORLD_SIZE.
        """
        replicas = checks.integer("model_parallel", model_parallel)
        try:
            rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        except (KeyError, ValueError):
            raise ConfigError(
                "Rank.from_env needs integers in RANK and WORLD_SIZE: "
                "start the program with torchrun, or pass Rank(dp_rank, dp_size)"
            ) from None
        if world % replicas:
            raise ConfigError(f"model_parallel={replicas} does not divide WORLD_SIZE={world}")
        return cls(rank // replicas, world // replicas, rank % replicas, replicas)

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

"""tqasync on a Ray cluster. Needs the `ray` extra."""

from typing import TYPE_CHECKING, Any

from tqasync.integrations.ray._deployment import Deployment, address, connect, connect_sync, launch

if TYPE_CHECKING:
    from tqasync.integrations.ray._data_config import DataConfig

__all__ = ["DataConfig", "Deployment", "address", "connect", "connect_sync", "launch"]


def __getattr__(name: str) -> Any:
    # `DataConfig` needs Ray Train and torch, which the queue's actors do without.
    if name == "DataConfig":
        from tqasync.integrations.ray._data_config import DataConfig

        return DataConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

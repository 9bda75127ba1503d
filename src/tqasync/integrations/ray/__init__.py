"""tqasync on a Ray cluster. Needs the `ray` extra."""

from tqasync.integrations.ray.data_config import DataConfig

__all__ = ["DataConfig"]

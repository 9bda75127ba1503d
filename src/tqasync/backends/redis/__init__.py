"""Blobs in Redis or Redis Cluster."""

from tqasync.backends.redis._storage import open_redis

__all__ = ["open_redis"]

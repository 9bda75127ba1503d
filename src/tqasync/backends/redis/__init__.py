"""Blobs in Redis or Redis Cluster."""

from tqasync.backends.redis.storage import open_redis

__all__ = ["open_redis"]

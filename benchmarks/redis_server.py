"""Starts a redis-server for a benchmark, with the tests' launcher."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.servers.redis import RedisServer


@contextmanager
def redis_server() -> Iterator[RedisServer]:
    with TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
        yield server

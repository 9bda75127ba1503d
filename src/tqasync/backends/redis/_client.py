"""The connection to Redis or Redis Cluster: pipelines, scans, and parsing of the URL."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import parse_qs, urlsplit

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import ReadOnlyError, ResponseError

from tqasync.backends._common import retry_policy
from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.backends.redis._errors import diagnose, is_outage
from tqasync.errors import ConfigError, Error
from tqasync.protocols import Site

Arguments: TypeAlias = tuple[str | int | bytes | memoryview, ...]

_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")
_SCAN_COUNT = 2000
_CLOSE_SECONDS = 1.0
_NO_OP_WRITE = ("UNLINK", "tqasync:v1:none")


class RedisClient:
    """One interface to a Redis server or cluster. It retries, and raises only `Error`s."""

    def __init__(self, site: Site) -> None:
        self.url = RedactedUrl(site)
        self.was_primary = not site.owner
        """Whether the URL is known to have led to a primary, so that a replica means a failover."""

        self.retry = retry_policy.RetryPolicy(site, self._diagnose)
        self._scanning = asyncio.Lock()
        try:
            self._client = _make_client(site)
        except Exception as cause:  # noqa: BLE001 - a bad option can raise anything
            detail = self.url.quote(cause)
        else:
            return
        raise ConfigError(f"cannot use Redis at {self.url}: {detail}")

    def _diagnose(self, cause: Exception) -> Error:
        return diagnose(self.url, cause, was_primary=self.was_primary)

    @property
    def is_cluster(self) -> bool:
        return isinstance(self._client, RedisCluster)

    async def execute(self, commands: Sequence[Arguments]) -> list[Any]:
        """Send one pipeline. A command that the server refuses has an `Error` for its reply."""

        async def send(commands: Sequence[Arguments]) -> list[Any]:
            pipeline: Any = self._client.pipeline(transaction=False)
            for arguments in commands:
                pipeline.execute_command(*arguments)
            replies: list[Any] = await pipeline.execute(raise_on_error=False)
            if outage := next(filter(is_outage, replies), None):
                raise outage
            return replies

        async def attempt() -> list[Any]:
            replies = await send(commands)
            if b"" in replies and not self.is_cluster:
                # A demoted primary lacks the latest values, and only a write reveals what it is.
                _, *replies = await send([_NO_OP_WRITE, *commands])
            return replies

        replies = await self.retry.request(attempt)
        return [self._diagnose(r) if isinstance(r, Exception) else r for r in replies]

    async def server_info(self) -> list[dict[str, Any]]:
        """The INFO of each primary; empty for one whose ACL or proxy withholds it."""

        async def info(target: dict[str, Any]) -> dict[str, Any]:
            try:
                return dict(await self._client.info(**target))
            except ResponseError:
                return {}

        return [await self.retry.request(partial(info, node)) for node in await self._primaries()]

    async def scan(self, prefix: str) -> list[str]:
        """The keys that start with `prefix`, which holds no glob character. Some may repeat."""
        keys: list[str] = []
        scan: Any = self._client.scan  # a cluster answers with a cursor for each node
        # Many writers can depart at once, and the connection pool raises where it could wait.
        async with self._scanning:
            for target in await self._primaries():
                cursor = None
                while cursor != 0:
                    step = partial(scan, cursor or 0, f"{prefix}*", _SCAN_COUNT, **target)
                    cursors, found = await self.retry.request(step)
                    cursor = cursors[target["target_nodes"].name] if target else cursors
                    keys += (key.decode(errors="replace") for key in found)
        return keys

    async def aclose(self) -> None:
        # A frozen server never takes the bytes that a closing connection waits to flush.
        # A plain timeout could end a busy loop's closing before it has reached every connection.
        with suppress(Error):
            await self.retry.once(self._client.aclose, _CLOSE_SECONDS)

    async def _primaries(self) -> list[dict[str, Any]]:
        """For each primary, the keyword arguments that send a command to it."""
        if not isinstance(self._client, RedisCluster):
            return [{}]
        await self.retry.request(self._client.initialize)
        return [{"target_nodes": node} for node in self._client.get_primaries()]


def _make_client(site: Site) -> Redis | RedisCluster:
    scheme, _, rest = site.url.partition("://")
    if scheme not in _SCHEMES:
        raise ValueError(f"the scheme must be one of {', '.join(_SCHEMES)}")
    url = f"{scheme.removesuffix('+cluster')}://{rest}"
    parts = urlsplit(url)
    # redis-py would take the start of such a password for the port, and connect to it.
    if "@" in parts.path + parts.query + parts.fragment:
        raise ValueError("percent-encode any '/', '?', '#' or '@' in the password")
    if not re.fullmatch(r"/?[0-9]*/?", parts.path):
        raise ValueError("the URL's path must be a database number")

    options = retry_policy.library_options(site.options)
    fixed: dict[str, Any] = {
        "decode_responses": False,
        # With a socket timeout, redis-py sends under `wait_for`, which can swallow a cancellation
        # on Python 3.11. `RetryPolicy` applies the timeout.
        "socket_timeout": None,
        "socket_connect_timeout": None,
    }
    if reserved := sorted(fixed.keys() & {*options, *parse_qs(parts.query)}):
        raise ValueError(
            f"{reserved[0]!r} cannot be set; "
            f"the storage option {retry_policy.OPTION!r} sets the timeouts"
        )
    options = {"protocol": 2, **options, **fixed}
    if scheme.endswith("+cluster"):
        # The cluster client looks for a failover only when it has a retry left.
        return RedisCluster.from_url(url, **{"retry": Retry(NoBackoff(), 1), **options})
    client: Redis = Redis.from_url(url, **options)
    pool = client.connection_pool
    pool.connection_class = type("Connection", (_PrimaryConnection, pool.connection_class), {})
    return client


class _PrimaryConnection(AbstractConnection):
    """Disconnects from a demoted primary, which would keep the connection and refuse each write."""

    async def read_response(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().read_response(*args, **kwargs)
        except ReadOnlyError as error:
            await self.disconnect(nowait=True)
            raise RedisConnectionError(str(error)) from error

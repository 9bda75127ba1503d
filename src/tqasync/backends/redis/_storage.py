"""The Redis `Storage`: a blob is a series of string values under the queue's key prefix."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial

from tqasync.backends._common.blob_storage import PartStorage, RangeRequest, blobs_among
from tqasync.backends.redis._client import RedisClient
from tqasync.backends.redis._pipeliner import Command, Pipeliner
from tqasync.errors import ConfigError
from tqasync.protocols import Read, Site, Storage

logger = logging.getLogger("tqasync.backends.redis")

FORMAT = 1
# Just under 1 MiB, so that a value and its header fill one of the server's allocation classes
# and do not spill into the next, which is a quarter larger.
VALUE_BYTES = (1 << 20) - 64


async def open_redis(site: Site) -> Storage:
    """Open `redis://`, `rediss://`, `redis+cluster://` or `rediss+cluster://`."""
    storage = RedisStorage(site)
    try:
        await storage.start()
    except BaseException:
        await storage.aclose()
        raise
    return storage


class RedisStorage(PartStorage):
    """Stores each part of a blob as a value, through shared pipelines."""

    part_size = VALUE_BYTES
    max_gap = 128  # alignment padding is cheaper to fetch than the command that would skip it

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._client = RedisClient(site)
        self._pipeliner = Pipeliner(self._client)
        # No hash tag: on a cluster the values of one blob spread over the nodes.
        self._prefix = f"tqasync:v{FORMAT}:{site.queue}:"

    def __repr__(self) -> str:
        return f"<RedisStorage {self._url} {self._prefix}*>"

    async def start(self) -> None:
        """Refuse a cluster node under a plain URL, and warn of a policy that evicts keys."""
        primaries = await self._client.server_info()
        if not self._client.is_cluster and any(info.get("cluster_enabled") for info in primaries):
            raise ConfigError(f"Redis at {self._url} is a cluster node: use redis+cluster://")
        # The volatile-* policies spare keys without an expiry, and these have none.
        policies = {info.get("maxmemory_policy", "") for info in primaries}
        if self._site.owner and (evicting := [p for p in policies if p.startswith("allkeys")]):
            logger.warning(
                "Redis at %s has maxmemory-policy %s, and will drop rows when it fills: set "
                "maxmemory-policy to noeviction",
                self._url,
                min(evicting),
            )
        # Proves the right to write under the prefix, and passes on a full server, which must
        # still be drained.
        await self.delete([f"{self._site.writer}-0-0"])
        self._client.was_primary = True
        self._client.retry.opened()

    async def get(self, reads: Sequence[Read]) -> None:
        await self._pipeliner.run(map(self._get_range, self._plan(reads)))

    async def aclose(self) -> None:
        self._client.retry.closing()
        try:
            await self._pipeliner.aclose()
        finally:
            await self._client.aclose()

    def _get_range(self, request: RangeRequest) -> Command:
        key = f"{self._prefix}{request.blob}.{request.part}"
        head = ("GETRANGE", key, request.start, request.stop - 1)  # the end is inclusive
        return Command(head, request.size, accept=partial(request.fill, self._url))

    async def _write_parts(self, parts: Mapping[str, Sequence[memoryview]]) -> None:
        await self._pipeliner.run(
            Command(("SET", self._prefix + name), sum(map(len, views)), views)
            for name, views in parts.items()
        )

    async def _remove_parts(self, parts: Sequence[str]) -> None:
        await self._pipeliner.run(Command(("UNLINK", self._prefix + name)) for name in parts)

    async def _list(self, prefix: str) -> Sequence[str]:
        keys = await self._client.scan(self._prefix + prefix)
        return blobs_among(key.removeprefix(self._prefix) for key in keys)

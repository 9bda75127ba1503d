"""The Redis `Storage`: a blob is a series of string values under the queue's key prefix."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqasync.backends._common import blob_parts
from tqasync.backends.redis._client import Arguments, RedisClient
from tqasync.backends.redis._pipeliner import Pipeliner
from tqasync.errors import ConfigError
from tqasync.protocols import Read, Site, Storage

logger = logging.getLogger("tqasync.backends.redis")

FORMAT = 1
# Just under 1 MiB, so that a value and its header fill one of the server's allocation classes
# and do not spill into the next, which is a quarter larger.
VALUE_BYTES = (1 << 20) - 64
# Alignment padding is cheaper to fetch than the command that would skip it.
_MAX_GAP = 128


async def open_redis(site: Site) -> Storage:
    """Open `redis://`, `rediss://`, `redis+cluster://` or `rediss+cluster://`."""
    client = RedisClient(site)
    storage = RedisStorage(site, client)
    try:
        _check_servers(client, await client.server_info(), warn=site.owner)
        # Proves the right to write under the prefix, and passes on a full server, which must
        # still be drained.
        await storage.delete([blob_parts.BlobNamer(site.writer).next(0)])
    except BaseException:
        await storage.aclose()
        raise
    return storage


def _check_servers(
    client: RedisClient, primaries: Sequence[Mapping[str, Any]], *, warn: bool
) -> None:
    """Refuse a cluster node under a plain URL, and warn of a policy that evicts keys."""
    if not client.is_cluster and any(info.get("cluster_enabled") for info in primaries):
        raise ConfigError(f"Redis at {client.url} is a cluster node: use redis+cluster://")
    # The volatile-* policies spare keys without an expiry, and these have none.
    policies = {info.get("maxmemory_policy", "") for info in primaries}
    if warn and (evicting := sorted(p for p in policies if p.startswith("allkeys"))):
        logger.warning(
            "Redis at %s has maxmemory-policy %s, and will drop rows when it fills: set "
            "maxmemory-policy to noeviction",
            client.url,
            evicting[0],
        )


class RedisStorage:
    """Stores each blob as values of up to `VALUE_BYTES`, through shared pipelines."""

    shares_blobs = True  # a command costs far more than a small put has bytes

    def __init__(self, site: Site, client: RedisClient) -> None:
        self._client = client
        self._url = str(client.url)
        self._pipeliner = Pipeliner(client)
        self._namer = blob_parts.BlobNamer(site.writer)
        # No hash tag: on a cluster the values of one blob spread over the nodes.
        self._prefix = f"tqasync:v{FORMAT}:{site.queue}:"

    def __repr__(self) -> str:
        return f"<RedisStorage {self._url} {self._prefix}*>"

    async def put(self, buffers: Sequence[memoryview]) -> str:
        views = blob_parts.flatten(buffers)
        blob = self._namer.next(sum(map(len, views)))
        values = enumerate(blob_parts.split_into_parts(views, VALUE_BYTES))
        writing = self._pipeliner.run(_Set(self._key(blob, index), part) for index, part in values)
        await blob_parts.delete_on_failure(blob, writing, self.delete)
        return blob

    async def get(self, reads: Sequence[Read]) -> None:
        requests = blob_parts.plan_reads(
            reads, part_size=VALUE_BYTES, max_gap=_MAX_GAP, url=self._url
        )
        await self._pipeliner.run(
            _GetRange(self._key(request.blob, request.part), request, self._url)
            for request in requests
        )

    async def delete(self, blobs: Sequence[str]) -> None:
        parts = blob_parts.part_names(blobs, VALUE_BYTES)
        await self._pipeliner.run(_Unlink(self._prefix + part) for part in parts)

    async def list(self, writer: str | None = None) -> Sequence[str]:
        keys = await self._client.scan(self._prefix + blob_parts.writer_prefix(writer))
        return blob_parts.listed_blobs(key.removeprefix(self._prefix) for key in keys)

    async def aclose(self) -> None:
        try:
            await self._pipeliner.aclose()
        finally:
            await self._client.aclose()

    def _key(self, blob: str, index: int) -> str:
        return self._prefix + blob_parts.part_name(blob, index)


@dataclass(slots=True)
class _Set:
    key: str
    views: list[memoryview]

    @property
    def size(self) -> int:
        return sum(map(len, self.views))

    def arguments(self) -> Arguments:
        return "SET", self.key, self.views[0] if len(self.views) == 1 else b"".join(self.views)

    def accept(self, reply: object) -> None:
        pass


@dataclass(slots=True)
class _GetRange:
    key: str
    request: blob_parts.RangeRequest
    url: str

    @property
    def size(self) -> int:
        return self.request.size

    def arguments(self) -> Arguments:
        return (
            "GETRANGE",
            self.key,
            self.request.start,
            self.request.stop - 1,
        )  # the end is inclusive

    def accept(self, reply: bytes) -> None:
        self.request.fill(reply, self.url)


@dataclass(slots=True)
class _Unlink:
    key: str
    size = 0

    def arguments(self) -> Arguments:
        return "UNLINK", self.key

    def accept(self, reply: object) -> None:
        pass

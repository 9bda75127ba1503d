"""What redis-py's exceptions mean to a user."""

import ssl
from collections.abc import Iterator

from redis import exceptions

from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.errors import ConfigError, DataLost, Disconnected, Error, Full, Unauthorized

_REFUSALS = (
    exceptions.AuthenticationError,
    exceptions.AuthenticationWrongNumberOfArgsError,
    exceptions.NoPermissionError,
)
_OUTAGES = (
    OSError,
    exceptions.ClusterError,
    exceptions.ConnectionError,
    exceptions.RedisClusterException,
    exceptions.TimeoutError,
    exceptions.TryAgainError,
)


def diagnose(place: RedactedUrl, cause: Exception) -> Error:
    said = place.quote(cause)
    chain = list(_chain(cause))

    def involves(*kinds: type[BaseException]) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    if involves(*_REFUSALS):
        return Unauthorized(
            f"Redis at {place} refused access ({said}): check the user, the password and the ACL"
        )
    if involves(exceptions.OutOfMemoryError):
        return Full(f"Redis at {place} is full: raise its maxmemory, or lower the queue's capacity")
    if involves(exceptions.ReadOnlyError):
        return ConfigError(f"Redis at {place} is a read-only replica: name its primary")
    if involves(ssl.SSLCertVerificationError, FileNotFoundError):
        return ConfigError(
            f"TLS to Redis at {place} failed ({said}): check the host name, and the storage "
            "option 'ssl_ca_certs'"
        )
    if "cluster mode is not enabled" in str(cause).lower():
        return ConfigError(f"Redis at {place} is not a cluster: use redis://")
    if isinstance(cause, exceptions.ResponseError) and "WRONGTYPE" in str(cause):
        return DataLost(f"another program has replaced one of the queue's keys in Redis at {place}")
    if is_outage(cause):
        return Disconnected(
            f"Redis at {place} does not answer ({said}): check that it runs, that this host can "
            "reach it, and whether it needs rediss://"
        )
    if isinstance(cause, exceptions.ResponseError):
        return ConfigError(f"Redis at {place} refused a command ({said}): check its configuration")
    return ConfigError(f"cannot use Redis at {place} ({said}): check the URL and storage_options")


def is_outage(reply: object) -> bool:
    """Whether this is an error that may pass. A server busy with a script says BUSY."""
    return isinstance(reply, _OUTAGES) or (
        isinstance(reply, exceptions.ResponseError) and str(reply).startswith("BUSY")
    )


def _chain(link: BaseException | None) -> Iterator[BaseException]:
    """The cluster client wraps the error that matters, and so does a failed connect."""
    while link is not None:
        yield link
        link = link.__cause__

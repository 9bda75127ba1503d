"""Translates redis-py's exceptions into errors that say what to check."""

import ssl
from collections.abc import Iterator

from redis import exceptions

from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.errors import ConfigError, DataLost, Disconnected, Error, Full, Unauthorized

_AUTH_ERRORS = (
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


def diagnose(url: RedactedUrl, cause: Exception, *, was_primary: bool) -> Error:
    """Translate an exception. With `was_primary`, a replica at the URL is an outage."""
    detail = url.quote(cause)
    chain = list(_cause_chain(cause))

    def involves(*kinds: type[BaseException]) -> bool:
        return any(isinstance(error, kinds) for error in chain)

    if involves(*_AUTH_ERRORS):
        return Unauthorized(
            f"Redis at {url} refused access ({detail}): check the user, the password and the ACL"
        )
    if involves(exceptions.OutOfMemoryError):
        return Full(f"Redis at {url} is full: raise its maxmemory, or lower the queue's capacity")
    if involves(exceptions.ReadOnlyError):
        if was_primary:
            return Disconnected(
                f"Redis at {url} has become a read-only replica: point that address at the new "
                "primary, and raise the storage option 'patience' if a failover takes this long"
            )
        return ConfigError(f"Redis at {url} is a read-only replica: name its primary")
    if involves(ssl.SSLCertVerificationError, FileNotFoundError):
        return ConfigError(
            f"TLS to Redis at {url} failed ({detail}): check the host name, and the storage "
            "option 'ssl_ca_certs'"
        )
    if "cluster mode is not enabled" in str(cause).lower():
        return ConfigError(f"Redis at {url} is not a cluster: use redis://")
    if isinstance(cause, exceptions.ResponseError) and "WRONGTYPE" in str(cause):
        return DataLost(f"another program has replaced one of the queue's keys in Redis at {url}")
    if is_outage(cause):
        return Disconnected(
            f"Redis at {url} does not answer ({detail}): check that it runs, that this host can "
            "reach it, and whether it needs rediss://"
        )
    if isinstance(cause, exceptions.ResponseError):
        return ConfigError(f"Redis at {url} refused a command ({detail}): check its configuration")
    return ConfigError(f"cannot use Redis at {url} ({detail}): check the URL and storage_options")


def is_outage(reply: object) -> bool:
    """Whether this is a transient error. A server that is running a script answers BUSY."""
    return isinstance(reply, _OUTAGES) or (
        isinstance(reply, exceptions.ResponseError) and str(reply).startswith("BUSY")
    )


def _cause_chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error and its causes. The cluster client and a failed connect both wrap the real one."""
    while error is not None:
        yield error
        error = error.__cause__

"""The `RemoteFolder` for S3. Every use of a private name of s3fs is in this module.

s3fs gives its coroutines a leading underscore, and has no public way to close a session.
"""

import errno
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from botocore.exceptions import (
    HTTPClientError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
)
from s3fs import S3FileSystem

from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.backends._common.retry_policy import library_options
from tqasync.backends.fsspec._folder import diagnose, folder_of
from tqasync.errors import ConfigError, Error, Full, Unauthorized
from tqasync.protocols import Site

_NO_SPACE = ("InsufficientStorage", "QuotaExceeded", "XMinioStorageFull")


class S3Folder:
    """The queue's key prefix in a bucket, reached through s3fs on the caller's event loop."""

    concurrency = 16
    removal_batch = 1000

    def __init__(self, site: Site) -> None:
        self._url = RedactedUrl(site)
        self._options = library_options(site.options)
        root = site.url.partition("://")[2]
        self._bucket, *segments = folder_of(root, site.queue).split("/")
        # Servers disagree on what an empty segment means, some even from one request to the next.
        self._key = "/".join(filter(None, segments))
        self._path = f"{self._bucket}/{self._key}"
        if not self._bucket or ":" in self._bucket or "?" in root:
            raise ConfigError(
                f"{self._url} must have the form s3://bucket/path: credentials and the endpoint "
                "go in storage_options"
            )
        self._fs: Any = None

    async def connect(self, *, create: bool) -> None:
        await self.aclose(remove=False)  # this may be a second attempt
        # `RetryPolicy` does the retrying. Under it, the retries of s3fs and botocore would multiply
        # into minutes.
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": self.concurrency}
        fixed = {
            "asynchronous": True,
            "config_kwargs": config | dict(self._options.get("config_kwargs") or {}),
            "skip_instance_cache": True,  # a cached instance belongs to another loop or process
            "use_listings_cache": False,
        }
        self._fs = S3FileSystem(**self._options | fixed)
        self._fs.retries = 1
        await self._fs.set_session()
        # Some servers create a misspelt bucket on the first write, and others call it forbidden.
        # A key that is confined to a prefix may not ask, and loses nothing by that.
        with suppress(PermissionError):
            await self._fs._call_s3("head_bucket", Bucket=self._bucket)

    async def write(self, name: str, views: Sequence[memoryview]) -> None:
        await self._fs._pipe_file(f"{self._path}/{name}", b"".join(views))

    async def read(self, name: str, start: int, stop: int) -> bytes:
        try:
            data: bytes = await self._fs._cat_file(f"{self._path}/{name}", start=start, end=stop)
        except OSError as error:
            if _s3_error_code(error) in ("NoSuchKey", "NoSuchBucket", "InvalidRange"):
                return b""
            raise
        return data

    async def remove(self, files: Sequence[str]) -> None:
        # `rm` would expand globs in the path, and drop the errors that S3 reports key by key.
        keys = [{"Key": f"{self._key}/{name}"} for name in files]
        reply = await self._fs._call_s3(
            "delete_objects", Bucket=self._bucket, Delete={"Objects": keys, "Quiet": True}
        )
        for failure in reply.get("Errors", ()):
            if failure["Code"] != "NoSuchKey":
                code = errno.EACCES if failure["Code"] == "AccessDenied" else errno.EIO
                raise OSError(code, f"cannot delete: {failure['Code']}")

    async def list(self, prefix: str) -> Sequence[str]:
        with suppress(FileNotFoundError):
            paths = await self._fs._find(self._path, prefix=prefix)
            return [path.rpartition("/")[2] for path in paths]
        return []

    async def aclose(self, *, remove: bool) -> None:
        # s3fs closes only the sessions that run on its own loop.
        fs, self._fs = self._fs, None
        if session := getattr(fs, "_s3creator", None):
            await session.__aexit__(None, None, None)

    def diagnose(self, cause: Exception) -> Error:
        detail = self._url.quote(cause)
        if isinstance(cause, NoCredentialsError | PartialCredentialsError):
            return Unauthorized(
                f"no credentials for {self._url} ({detail}): set 'key' and 'secret' in "
                "storage_options, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        if isinstance(cause, ParamValidationError):
            return ConfigError(f"cannot use {self._url} ({detail}): check the bucket's name")
        if isinstance(cause, HTTPClientError) and isinstance(cause.kwargs.get("error"), ValueError):
            return ConfigError(
                f"cannot make a request to {self._url} ({detail}): check 'endpoint_url', 'key' and "
                "'token' in storage_options"
            )
        if _s3_error_code(cause) in _NO_SPACE:
            return Full(f"{self._url} is full ({detail}): raise its quota, or lower the capacity")
        return diagnose(self._url, cause)


def _s3_error_code(error: Exception) -> str | None:
    """S3's own name for an error. s3fs keeps it on the cause of the OSError that it raises."""
    response = getattr(error.__cause__, "response", None) or {}
    code: str | None = response.get("Error", {}).get("Code")
    return code

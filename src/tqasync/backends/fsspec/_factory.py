"""Chooses the `Storage` that serves a URL."""

import asyncio
import os

import fsspec

from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.backends.fsspec._local import LocalStorage
from tqasync.backends.fsspec._objects import ObjectStorage, RemoteFolder, ThreadedFolder
from tqasync.errors import ConfigError
from tqasync.protocols import Site, Storage

_UNSUPPORTED = {
    "exists in one process only": ("memory", "pyscript"),
    "is read-only": (
        *("data", "dvc", "gist", "git", "github", "http", "https"),
        *("libarchive", "reference", "tar", "wandb"),
    ),
    "cannot be written by several processes": ("zip",),
    "only wraps another file system": (
        *("async_wrapper", "asyncwrapper", "blockcache", "cached", "dask"),
        *("dir", "filecache", "generic", "simplecache"),
    ),
}


async def open_fsspec(site: Site) -> Storage:
    """Open `file://`, a plain path, `s3://`, or another protocol that processes can share."""
    scheme, separator, path = site.url.partition("://")
    storage: LocalStorage | ObjectStorage
    if not separator or scheme in ("file", "local"):
        storage = LocalStorage(site, _absolute_path(path if separator else site.url))
    else:
        # Importing a file system's package can take a second.
        storage = ObjectStorage(site, await asyncio.to_thread(_remote_folder, site, scheme))
    try:
        await storage.start()
    except BaseException:
        await storage.aclose()
        raise
    return storage


def _absolute_path(path: str) -> str:
    if not path:
        raise ConfigError("the storage URL names no folder: write file:///path/to/folder")
    return os.path.abspath(os.path.expanduser(path))


def _remote_folder(site: Site, scheme: str) -> RemoteFolder:
    outermost = scheme.partition("::")[0]
    for reason, schemes in _UNSUPPORTED.items():
        if outermost in schemes:
            raise ConfigError(
                f"{outermost}:// {reason}, so it cannot hold a queue: use file://, s3:// or redis://"
            )
    if scheme in ("s3", "s3a"):
        try:
            from tqasync.backends.fsspec._s3 import S3Folder
        except ImportError as missing:
            raise ConfigError(f"{scheme}:// needs s3fs: pip install 'tqasync[s3]'") from missing
        return S3Folder(site)
    try:
        return ThreadedFolder(site, fsspec.get_filesystem_class(scheme))
    except (ImportError, ValueError) as cause:
        url = RedactedUrl(site)
        raise ConfigError(
            f"cannot open {url} ({url.quote(cause)}): install the package that provides "
            f"{scheme}://, or correct the URL"
        ) from None

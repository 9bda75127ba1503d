"""The layout of a queue's folder, and the errors raised when the folder cannot be used."""

import errno
import socket

from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.errors import ConfigError, Disconnected, Error, Full, Unauthorized

FORMAT = 1
MARKER = "owner"
"""A file that the owner writes, so that clients can check that they see the same folder."""

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BAD_PATH = (
    errno.EEXIST,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOTDIR,
)


def folder_of(root: str, queue: str) -> str:
    return f"{root.rstrip('/')}/tqasync-v{FORMAT}-{queue}"


def folder_not_visible(url: str, queue: str) -> ConfigError:
    return ConfigError(
        f"host {socket.gethostname()!r} does not see {folder_of(url, queue)}, which the "
        "controller created: use storage that every host reaches under the same path and options"
    )


def diagnose(url: RedactedUrl, cause: Exception) -> Error:
    """Translate a file system's exception into an `Error` that says what to check."""
    code = getattr(cause, "errno", None)
    where = f"{url} on host {socket.gethostname()!r}"
    detail = url.quote(cause)
    if code in _NO_SPACE:
        return Full(f"{where} is full ({detail}): free some space, or lower the queue's capacity")
    if code == errno.EROFS or isinstance(cause, NotImplementedError):
        return ConfigError(f"{where} is read-only: name a place that can be written")
    if isinstance(cause, PermissionError):
        return Unauthorized(
            f"{where} refused access ({detail}): check its permissions, and the credentials in "
            "storage_options"
        )
    if isinstance(cause, FileNotFoundError):
        return ConfigError(
            f"{where} does not exist ({detail}): create the bucket or folder, or correct the URL"
        )
    if code in _BAD_PATH or isinstance(cause, TypeError | ValueError | LookupError | ImportError):
        return ConfigError(f"cannot use {where} ({detail}): check the URL and storage_options")
    return Disconnected(
        f"{where} does not answer ({detail}): check that it is up, and that this host can reach it"
    )

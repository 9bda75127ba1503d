"""What a file system's exceptions mean to a user."""

import errno
import socket

from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.errors import ConfigError, Disconnected, Error, Full, Unauthorized

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BAD_PATH = (errno.EEXIST, errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)


def diagnose(place: RedactedUrl, cause: Exception) -> Error:
    code = getattr(cause, "errno", None)
    where = f"{place} on host {socket.gethostname()!r}"
    said = place.quote(cause)
    if code in _NO_ROOM:
        return Full(f"{where} is full ({said}): free some space, or lower the queue's capacity")
    if code == errno.EROFS or isinstance(cause, NotImplementedError):
        return ConfigError(f"{where} is read-only: name a place that can be written")
    if isinstance(cause, PermissionError):
        return Unauthorized(
            f"{where} refused access ({said}): check its permissions, and the credentials in "
            "storage_options"
        )
    if isinstance(cause, FileNotFoundError):
        return ConfigError(
            f"{where} does not exist ({said}): create the bucket or folder, or correct the URL"
        )
    if code in _BAD_PATH or isinstance(cause, TypeError | ValueError | LookupError | ImportError):
        return ConfigError(f"cannot use {where} ({said}): check the URL and storage_options")
    return Disconnected(
        f"{where} does not answer ({said}): check that it is up, and that this host can reach it"
    )

"""Syncs stored files to disk, and refuses a format that is too new."""

import os
from pathlib import Path
from typing import Any

from tqasync.errors import ConfigError


def is_local(fs: Any) -> bool:
    return bool(getattr(fs, "local_file", False)) and "file" in fs.protocol


def sync_path(path: str | Path) -> None:
    """Make a file's contents, or the names in a folder, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_format(what: str, version: int, newest: int) -> None:
    if version > newest:
        raise ConfigError(
            f"{what} has format {version}, and this release reads up to {newest}: upgrade tqasync"
        )

"""`mounted://`: stands for an fsspec protocol that a third party installs."""

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tqasync.backends.fsspec import open_fsspec


class MountedFileSystem(LocalFileSystem):
    protocol = "mounted"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("mounted://")


async def open_mounted(site):
    fsspec.register_implementation("mounted", MountedFileSystem)
    return await open_fsspec(site)

"""tqasync under TransferQueue's name, for programs that were written against that."""

import warnings
from contextlib import suppress
from importlib.metadata import PackageNotFoundError
from importlib.metadata import version as _version

from tqasync.integrations.transfer_queue import *  # noqa: F403
from tqasync.integrations.transfer_queue import __all__ as __all__
from tqasync.integrations.transfer_queue import __version__ as __version__
from transfer_queue import client, dataloader, interface, metadata, sampler, storage  # noqa: F401

with suppress(PackageNotFoundError):
    warnings.warn(
        f"TransferQueue {_version('transferqueue')} is installed beside tqasync's shim, "
        "and both provide `transfer_queue`. This process runs tqasync, but others may not. "
        "Run `pip uninstall transferqueue tqasync-transfer-queue`, then install just one",
        RuntimeWarning,
        stacklevel=2,
    )

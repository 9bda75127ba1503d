"""tqasync under TransferQueue's name, for programs that were written against that."""

import logging
from contextlib import suppress
from importlib.metadata import PackageNotFoundError
from importlib.metadata import version as _version

from tqasync.integrations.transfer_queue import *  # noqa: F403
from tqasync.integrations.transfer_queue import __all__ as __all__
from tqasync.integrations.transfer_queue import __version__ as __version__
from transfer_queue import client, dataloader, interface, metadata, sampler, storage  # noqa: F401

with suppress(PackageNotFoundError):
    logging.getLogger("tqasync.shim").warning(
        "`transfer_queue` is tqasync's shim, and not the TransferQueue %s that is installed too. "
        "Set TQASYNC_SHIM=0 to use that one",
        _version("transferqueue"),
    )

"""tqasync under TransferQueue's name, for programs that were written against that."""

import logging
from importlib import machinery as _machinery
from importlib import metadata as _metadata

from tqasync.integrations.transfer_queue import *  # noqa: F403
from tqasync.integrations.transfer_queue import __all__ as __all__
from tqasync.integrations.transfer_queue import __version__ as __version__
from transfer_queue import client, dataloader, interface, metadata, sampler, storage  # noqa: F401


def _hidden_package() -> str | None:
    """Name the other `transfer_queue` that this one takes the place of, if there is one."""
    try:
        return f"the TransferQueue {_metadata.version('transferqueue')} that is installed too"
    except _metadata.PackageNotFoundError:  # a checkout on the path, or a fork of another name
        spec = _machinery.PathFinder.find_spec(__name__)
        return spec.origin if spec and spec.origin != __file__ else None


if _hidden := _hidden_package():
    logging.getLogger("tqasync.shim").warning(
        "`transfer_queue` is tqasync's shim, and not %s. Set TQASYNC_SHIM=0 to use that one",
        _hidden,
    )

"""The top-level functions, such as `init` and `kv_put`."""

from tqasync.integrations.transfer_queue import *  # noqa: F403

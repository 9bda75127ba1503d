"""The settings as typed keyword arguments, and the warning for those that a client never reads.

`Settings` checks them, and docs/interface.md describes each. None counts as not given.
"""

import logging
import os
from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict

from tqasync._settings import Settings

logger = logging.getLogger("tqasync.client.connection")

StrPath: TypeAlias = str | os.PathLike[str]


class ConnectSettings(TypedDict, total=False):
    """The settings that a client reads, other than `address`: the keywords of `connect`."""

    token: str | None
    allow_pickle: bool | None
    connect_timeout: float | None
    reconnect_timeout: float | None
    storage_options: Mapping[str, Any] | None
    shared_memory: bool | None
    warn_after: float | None


class OpenSettings(ConnectSettings, total=False):
    """The settings of a controller and its first client, other than `storage`, for `open`."""

    capacity: float | str | None
    spill: StrPath | None
    spill_capacity: float | str | None
    host: str | None
    port: int | None
    advertise_host: str | None
    grace: float | None
    state_dir: StrPath | None
    fsync: bool | None
    restore: StrPath | None
    public_metrics: bool | None
    tls_cert: StrPath | None
    tls_key: StrPath | None
    max_message_size: float | str | None
    max_rows: int | None
    max_name_length: int | None
    max_tag_size: float | str | None
    max_tag_depth: int | None
    max_ranks: int | None
    max_prefetch: int | None
    max_fields: int | None
    max_partitions: int | None
    max_connections: int | None
    max_requests: int | None
    max_backlog: float | str | None


CONTROLLER_SETTINGS = Settings.model_fields.keys() - {"address", *ConnectSettings.__annotations__}


def warn_of_controller_settings(arguments: Mapping[str, Any]) -> None:
    """Log one warning that names each controller's setting among a client's arguments."""
    if names := sorted(name for name in CONTROLLER_SETTINGS if arguments.get(name) is not None):
        logger.warning(
            "ignoring %s, which only a controller reads: give such settings to tqasync.open or "
            "`tqasync serve`, and not to a client",
            ", ".join(names),
        )

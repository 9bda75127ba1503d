"""Where a queue's files lie under the path that the user names."""

import socket

from tqasync.errors import ConfigError

FORMAT = 1
MARKER = "owner"
"""The file that the owner leaves, by which others know that they see the same folder."""


def folder_of(root: str, queue: str) -> str:
    return f"{root.rstrip('/')}/tqasync-v{FORMAT}-{queue}"


def unseen(place: str, queue: str) -> ConfigError:
    return ConfigError(
        f"host {socket.gethostname()!r} does not see {folder_of(place, queue)}, which the "
        "controller created: use storage that every host reaches under the same path and options"
    )

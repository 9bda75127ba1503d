"""Every error that tqasync raises. A message names what failed, and the way out."""

from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """The base of all errors.

    Where an error is about particular rows, `ids` and `keys` name them.
    """

    unwritten: tuple[dict[str, Any], ...] = ()
    """From a `Writer`: the keyword arguments of each `put` that it did not write, in order."""

    def __init__(
        self, message: str, *, ids: Iterable[int] = (), keys: Iterable[str | None] = ()
    ) -> None:
        super().__init__(message)
        self.ids = tuple(ids)
        self.keys = tuple(keys)

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would show the message's repr


class SchemaError(Error, ValueError):
    """The data does not fit the partition's fields, or is not a table."""


class ConfigError(Error, ValueError):
    """An argument or a setting is wrong, or disagrees with another consumer's."""


class NotFound(Error, KeyError):
    """A partition, row, key or field is not there."""


class Sealed(Error, RuntimeError):
    """The partition takes no more rows."""


class Full(Error, MemoryError):
    """There is no room, and waiting would not make any."""


class Timeout(Error, TimeoutError):
    """A wait ran out. Nothing was written."""


class LeaseLost(Error, RuntimeError):
    """These rows are no longer this consumer's. They will be delivered again."""


class Abandoned(LeaseLost, NotFound):
    """Work or rows are from before a `restore(replace=True)`. Catch it as either of its bases."""


def abandoned(consequence: str) -> Abandoned:
    """The error for work that was under way when the queue went back to a checkpoint."""
    return Abandoned(f"the queue was taken back to a checkpoint, so {consequence}")


class DataLost(Error, OSError):
    """Storage no longer holds the bytes that were put."""


class ProducerFailed(Error, RuntimeError):
    """The partition was sealed with an error."""


class Unauthorized(Error, PermissionError):
    """A token or a password was refused."""


class Disconnected(Error, ConnectionError):
    """The controller or the storage cannot be reached. A write happened whole or not at all."""

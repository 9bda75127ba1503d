"""The limits that a controller puts on its clients. docs/limits.md has the table."""

from msgspec import Struct

from tqasync.errors import ConfigError, Full


class Limits(Struct, frozen=True, gc=False):
    """A controller's limits, which it sends to each client, and the errors for exceeding them."""

    max_message_size: int = 256 << 20
    max_rows: int = 1 << 22
    max_name_length: int = 4096
    max_tag_size: int = 1 << 20
    max_tag_depth: int = 32
    max_ranks: int = 1 << 16
    max_prefetch: int = 1024
    max_fields: int = 4096
    max_partitions: int = 1 << 16
    max_connections: int = 1 << 14
    max_requests: int = 1 << 18
    max_backlog: int = 64 << 20

    def too_large(self, limit: str, what: str, remedy: str) -> ConfigError:
        """The error for a request that exceeds a limit by itself."""
        return ConfigError(self._refusal(limit, what, remedy))

    def too_many(self, limit: str, what: str, remedy: str) -> Full:
        """The error for a request that exceeds a limit because of those before it."""
        return Full(self._refusal(limit, what, remedy))

    def too_long_a_message(self, size: int) -> ConfigError:
        what = f"a message takes {size} bytes"
        return self.too_large("max_message_size", what, "name fewer rows at a time")

    def too_many_requests(self) -> Full:
        return self.too_many(
            "max_requests", "this client has too many calls under way", "make fewer at once"
        )

    def too_much_unread(self, nbytes: int) -> Full:
        what = f"this client has yet to read {nbytes} bytes of answers"
        return self.too_many("max_backlog", what, "make fewer calls at once")

    def _refusal(self, limit: str, what: str, remedy: str) -> str:
        return (
            f"{what}, and the controller has {limit}={getattr(self, limit)}: "
            f"{remedy}, or raise that setting"
        )

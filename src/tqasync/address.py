"""The string with which a process finds a controller: `tq://TOKEN@host:port`."""

import hmac
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from tqasync.errors import ConfigError


@dataclass(frozen=True, repr=False)
class Address:
    """Its `str` and `repr` mask the token; only `reveal` shows it."""

    host: str
    port: int
    token: str

    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(ValueError):
            parts = urlsplit(text.strip())
            if parts.scheme == "tq" and parts.hostname and parts.port:
                return cls(parts.hostname, parts.port, unquote(parts.username or ""))
        raise ConfigError(
            "an address looks like tq://TOKEN@host:port; take it from `tq.address`, "
            "or from the file that `tqasync serve --address-file` writes"
        )

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {quote(self.token, safe='')}"}

    def admits(self, authorization: str) -> bool:
        """Whether an Authorization header holds the token. It takes constant time."""
        expected = self.headers["Authorization"].encode()
        return hmac.compare_digest(authorization.encode(errors="replace"), expected)

    def url(self, path: str) -> str:
        return f"http://{self.endpoint}{path}"

    def reveal(self) -> str:
        return f"tq://{quote(self.token, safe='')}@{self.endpoint}"

    def __repr__(self) -> str:
        return f"tq://***@{self.endpoint}"

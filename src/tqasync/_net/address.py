"""Parses and formats a controller's address: `tq://TOKEN@host:port`.

With TLS it is `tqs://TOKEN@host:port/FINGERPRINT`, which is all that a client needs to trust it.
"""

import hmac
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from tqasync.errors import ConfigError

FINGERPRINT = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True, repr=False)
class Address:
    """Where a server listens, and its token. `str` and `repr` mask the token; `reveal` shows it."""

    host: str
    port: int
    token: str
    tls: bool = False
    fingerprint: str | None = None
    """The SHA-256 of the one certificate to accept. Without it, the system's authorities decide."""

    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(ValueError):
            parts = urlsplit(text.strip())
            tls, pin = parts.scheme == "tqs", parts.path.strip("/")
            valid = tls if FINGERPRINT.fullmatch(pin) else not pin and (tls or parts.scheme == "tq")
            if valid and parts.hostname and parts.port:
                token = unquote(parts.username or "")
                return cls(parts.hostname, parts.port, token, tls, pin or None)
        raise ConfigError(
            "an address looks like tq://TOKEN@host:port, or with TLS like "
            "tqs://TOKEN@host:port/FINGERPRINT; take it from the controller's Queue, "
            "or from the file that `tqasync serve --address-file` writes"
        )

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {quote(self.token, safe='')}"}

    def authorizes(self, authorization: str) -> bool:
        """Whether an Authorization header holds the token. It takes constant time."""
        expected = self.headers["Authorization"].encode()
        return hmac.compare_digest(authorization.encode(errors="replace"), expected)

    def url(self, path: str) -> str:
        return f"{'https' if self.tls else 'http'}://{self.endpoint}{path}"

    def page_url(self) -> str:
        """The live page. A browser keeps the fragment, with the token, out of its requests."""
        return self.url(f"/#token={quote(self.token, safe='')}")

    def reveal(self) -> str:
        address = self._format(quote(self.token, safe=""))
        return f"{address}/{self.fingerprint}" if self.fingerprint else address

    def __repr__(self) -> str:
        return self._format("***")

    def _format(self, token: str) -> str:
        return f"{'tqs' if self.tls else 'tq'}://{token}@{self.endpoint}"

"""Removes passwords and keys from storage URLs, and from other libraries' error text."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote, unquote_plus

from tqasync.protocols import Site

# Greedy, so that a password with an unescaped "/", "?" or "@" is still caught whole.
_PASSWORD = re.compile(
    r"""(?<=://)
    (?: ([^:/@]*:)                                      # after a user
      | (?=[^/]*@)                                      # or in the user's place
      | (?<=redis://) | (?<=rediss://) | (?<=cluster://)  # where no path has an "@"
    ) (.*)@""",
    re.DOTALL | re.VERBOSE,
)
_SECRET_NAME = re.compile(r"pass|secret|token|key$|sig|credential|connection_string", re.IGNORECASE)


class RedactedUrl:
    """A site's URL for use in messages. It prints without its password and query."""

    def __init__(self, site: Site) -> None:
        self._shown = _PASSWORD.sub(r"\1***@", site.url).partition("?")[0]
        secrets = {*_url_secrets(site.url), *_option_secrets(site.options)} - {""}
        self._secrets = sorted(secrets, key=len, reverse=True)

    def __repr__(self) -> str:
        return self._shown

    def quote(self, cause: BaseException) -> str:
        """The text of another library's exception, with each of the site's secrets masked."""
        text = str(cause) or type(cause).__name__
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text.rstrip(". ")


def _url_secrets(url: str) -> Iterator[str]:
    if match := _PASSWORD.search(url):
        # A parser that stops at an unescaped delimiter quotes only a piece of the password.
        yield from (match[2], unquote(match[2]), *re.split(r"[/?#@]", match[2]))
    for parameter in url.partition("?")[2].split("&"):
        name, _, value = parameter.partition("=")
        if _SECRET_NAME.search(name):
            yield from (value, unquote_plus(value))


def _option_secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _option_secrets(value)
        elif _SECRET_NAME.search(str(name)) and isinstance(value, str | bytes):
            yield value if isinstance(value, str) else value.decode(errors="replace")
        elif isinstance(value, str):
            yield from _url_secrets(value)

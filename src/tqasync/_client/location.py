"""Opens the file system of a checkpoint, a record or a dump, and translates its errors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.backends._common.retry_policy import library_options
from tqasync.errors import Error, Full
from tqasync.protocols import Site


class Location:
    """A folder of any file system, at a URL that the user gave. It prints without secrets."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._safe_url = RedactedUrl(Site(url=url, queue="", writer="", options=options))
        self._opened: tuple[Any, str] | None = None

    def __repr__(self) -> str:
        return repr(self._safe_url)

    def open(self) -> tuple[Any, str]:
        """Its file system and its path there. The first call blocks."""
        if self._opened is None:
            import fsspec

            fresh = {"skip_instance_cache": True, "use_listings_cache": False}
            fs, path = fsspec.core.url_to_fs(self._url, **fresh | library_options(self._options))
            self._opened = fs, path.rstrip("/")
        return self._opened

    @contextmanager
    def access(self) -> Iterator[tuple[Any, str]]:
        """As `open`, for a block in which a file system's error becomes an `Error`."""
        from tqasync.backends.fsspec._folder import diagnose

        try:
            yield self.open()
        except Error:
            raise
        except Exception as cause:  # noqa: BLE001 - a file system can raise anything
            error = diagnose(self._safe_url, cause)
            if isinstance(error, Full):  # whose advice is for a queue's storage
                error = Full(f"{self} is full ({self._safe_url.quote(cause)}): free some space")
            raise error from None

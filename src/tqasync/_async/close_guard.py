"""The name of `tasks` that the memory backend imports from here."""

from tqasync._async.tasks import CloseGuard as CloseGuard

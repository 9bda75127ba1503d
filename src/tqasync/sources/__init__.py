"""What a feed reads: rows in memory, other libraries' datasets, and files."""

from tqasync.sources.resolve import as_source as as_source

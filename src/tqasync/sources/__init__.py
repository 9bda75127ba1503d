"""What a feed reads: rows in memory, other libraries' datasets, and files."""

from tqasync.sources.formats.jsonl import jsonl
from tqasync.sources.formats.megatron import megatron
from tqasync.sources.formats.parquet import parquet

__all__ = ["jsonl", "megatron", "parquet"]

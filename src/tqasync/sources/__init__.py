"""What a feed reads: rows in memory, other libraries' datasets, and files."""

from tqasync.sources._formats.jsonl import jsonl
from tqasync.sources._formats.megatron import megatron
from tqasync.sources._formats.parquet import parquet

__all__ = ["jsonl", "megatron", "parquet"]

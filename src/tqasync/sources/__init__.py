"""What a feed reads: rows in memory, other libraries' datasets, and files."""

from tqasync.sources._base import IndexedSource
from tqasync.sources._formats.arrow import arrow
from tqasync.sources._formats.csv import csv
from tqasync.sources._formats.json import json
from tqasync.sources._formats.jsonl import jsonl
from tqasync.sources._formats.megatron import megatron
from tqasync.sources._formats.parquet import parquet
from tqasync.sources._formats.text import text
from tqasync.sources._gpt import gpt
from tqasync.sources._splits import Split

__all__ = [
    "IndexedSource",
    "Split",
    "arrow",
    "csv",
    "gpt",
    "json",
    "jsonl",
    "megatron",
    "parquet",
    "text",
]

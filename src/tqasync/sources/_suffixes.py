"""Tells from a file's name its format, its compression, and whether it holds data at all."""

import re
from typing import Literal, TypeAlias

Format: TypeAlias = Literal["jsonl", "json", "csv", "text", "parquet", "arrow", "megatron"]

TEXT_FORMATS: dict[str, Format] = {
    "jsonl": "jsonl", "ndjson": "jsonl", "json": "json",
    "csv": "csv", "tsv": "csv",
    "txt": "text", "text": "text",
}  # fmt: skip
_FORMATS: dict[str, Format] = TEXT_FORMATS | {
    "parquet": "parquet", "parq": "parquet", "pq": "parquet",
    "arrow": "arrow", "feather": "arrow", "ipc": "arrow",
    "idx": "megatron", "bin": "megatron",
}  # fmt: skip
_COMPRESSIONS = {
    "gz": "gzip", "bz2": "bz2", "xz": "xz", "lzma": "lzma",
    "zst": "zstd", "zstd": "zstd", "lz4": "lz4", "zip": "zip",
}  # fmt: skip

_MARKER = re.compile(
    r"_success|_(common_)?metadata|_(started|committed)_\w*|.*\.crc|.*\$folder\$|\._.*"
    r"|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",
    re.IGNORECASE,
)
_NOTE = re.compile(
    r"(readme|licen[cs]e)(\.txt)?|.*\.(md|rst)|dataset_infos?\.json|thumbs\.db|desktop\.ini|~\$.*",
    re.IGNORECASE,
)


def compression_of(name: str) -> str | None:
    """fsspec's name for the compression that this file name states."""
    return _COMPRESSIONS.get(_last_suffix(name))


def suffix_of(name: str) -> str:
    """The suffix before that of any compression, in lower case and without its dot."""
    return _last_suffix(name.rpartition(".")[0] if compression_of(name) else name)


def format_of(name: str) -> Format | None:
    """The format that this file name states. Only text formats may be compressed."""
    return (TEXT_FORMATS if compression_of(name) else _FORMATS).get(suffix_of(name))


def is_marker(name: str) -> bool:
    """Whether Spark, Hadoop, Dask, Hugging Face or macOS writes such a file beside the data."""
    return bool(_MARKER.fullmatch(name))


def is_data(path: str) -> bool:
    """Whether a file at this path within a folder or an archive may hold rows."""
    parts = path.split("/")
    hidden = any(part.startswith(".") for part in parts)
    return bool(parts[-1]) and not (hidden or is_marker(parts[-1]) or _NOTE.fullmatch(parts[-1]))


def _last_suffix(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""

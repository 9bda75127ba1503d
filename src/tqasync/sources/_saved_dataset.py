"""Finds the shards of a folder that Hugging Face's `save_to_disk` wrote."""

import json
from collections.abc import Iterator
from typing import Any

from tqasync.errors import ConfigError, SchemaError
from tqasync.sources._files import File, Options, matches


def shards_of(url: str, options: Options) -> list[File]:
    """The Arrow files of the saved datasets at a path or a glob, in the order of their rows.

    There are none for any other folder.
    """
    for listing, splits in _listings(url, "dataset_dict.json", "splits", options):
        folders = " or ".join(repr(_beside(repr(listing), split)) for split in splits)
        raise ConfigError(
            f"{_beside(repr(listing), '')} holds a DatasetDict: pass the folder of one split, "
            f"{folders or 'but it has none'}"
        )
    files = []
    for state, shards in _listings(url, "state.json", "_data_files", options):
        if not shards:
            raise ConfigError(f"{state} lists no shards: the dataset was saved with no rows")
        for name in (shard["filename"] for shard in shards):
            try:
                files.append(File.at(_beside(state.url, name), state.options))
            except OSError:
                raise SchemaError(f"{state} lists the shard {name}, which is missing") from None
    return files


def _listings(url: str, name: str, key: str, options: Options) -> Iterator[tuple[File, list[Any]]]:
    """Each folder's JSON file of this name, with its list under `key`, if it has one."""
    folder, chained, outer = url.partition("::")
    for file in matches(f"{folder.removesuffix('/')}/{name}{chained}{outer}", options):
        with file.open() as content:
            try:
                found = json.load(content)
            except ValueError:  # a file of data that has this name
                continue
        if isinstance(found, dict) and isinstance(found.get(key), list):
            yield file, found[key]


def _beside(url: str, name: str) -> str:
    """The URL of another name in a file's folder."""
    path, chained, outer = url.partition("::")
    return f"{path.rpartition('/')[0]}/{name}{chained}{outer}"

"""Picks the shards in the folders that Hugging Face's `save_to_disk` wrote."""

import json
from collections.abc import Iterator
from typing import Any

from tqasync.errors import ConfigError, SchemaError
from tqasync.sources._files import File, name_of


def select_shards(files: list[File]) -> list[File]:
    """The files, but of a saved dataset's only the shards that it lists, in the order of its rows.

    Its folder also holds JSON files, and may hold Arrow files that `map` cached.
    """
    for listing, splits in _listings(files, "dataset_dict.json", "splits"):
        folders = " or ".join(repr(_beside(repr(listing), split)) for split in splits)
        raise ConfigError(
            f"{_beside(repr(listing), '')} holds a DatasetDict: pass the folder of one split, "
            f"{folders or 'but it has none'}"
        )
    by_url = {file.url: file for file in files}
    for state, shards in _listings(files, "state.json", "_data_files"):
        listed = []
        for name in (shard["filename"] for shard in shards):
            if (file := by_url.get(_beside(state.url, name))) is None:
                raise SchemaError(f"{state} lists the shard {name}, which is missing")
            listed.append(file)
        folder = _beside(state.url, "").partition("::")[0]
        inside = [n for n, file in enumerate(files) if file.url.startswith(folder)]
        if inside:  # in name order, a folder's files are consecutive
            files = [*files[: inside[0]], *listed, *files[inside[-1] + 1 :]]
    return files


def _listings(files: list[File], name: str, key: str) -> Iterator[tuple[File, list[Any]]]:
    """Each JSON file of this name, with its list under `key`, if it has one."""
    for file in files:
        if name_of(file) != name:
            continue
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

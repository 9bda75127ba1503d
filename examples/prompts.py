"""Reads the examples' `--prompts` files: JSON Lines in UTF-8, one object a line."""

import tempfile
from pathlib import Path

import tqasync


class PromptsError(ValueError):
    """A prompts file is unusable. The message names the file, the line and the fault."""


def read_prompts(path: Path, key: str = "question") -> list[str]:
    """The text under `key` in each line."""
    with tempfile.TemporaryDirectory() as folder:  # an index is of no use after one reading
        try:
            source = tqasync.sources.jsonl(path, fields=[key], cache_dir=folder)
            prompts = [row[key] for row in source]
        except (tqasync.Error, OSError) as error:
            raise PromptsError(str(error)) from None
        for index, text in enumerate(prompts):
            if not isinstance(text, str):
                raise PromptsError(
                    f"{source.where(index)}: {key!r} holds {text!r:.40}, which is not text"
                )
    if not prompts:
        raise PromptsError(f"{path}: there are no prompts in it")
    return prompts

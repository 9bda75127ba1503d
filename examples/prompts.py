"""Reads the examples' `--prompts` files: JSON Lines in UTF-8, one object a line."""

import json
from pathlib import Path


class PromptsError(ValueError):
    """Its message names the file, the line and what is wrong with it."""


def read_prompts(path: Path, key: str = "question") -> list[str]:
    """The text under `key` in each line. Blank lines and a byte-order mark are passed over."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise PromptsError(f"{path}: {error.strerror}") from None
    prompts = []
    for number, line in enumerate(lines, start=1):
        try:
            if text := line.decode("utf-8-sig").strip():
                prompts.append(_text_under(key, json.loads(text)))
        except UnicodeDecodeError:
            raise PromptsError(f"{path}:{number}: not UTF-8; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            raise PromptsError(
                f"{path}:{number}: not JSON ({error.msg}: column {error.colno}); "
                "each line must hold one whole object"
            ) from None
        except ValueError as error:
            raise PromptsError(f"{path}:{number}: {error}") from None
    if not prompts:
        raise PromptsError(f"{path}: there are no prompts in it")
    return prompts


def _text_under(key: str, record: object) -> str:
    if not isinstance(record, dict):
        raise ValueError(f'expected an object such as {{"{key}": "..."}}, not {record!r:.40}')
    if key not in record:
        raise ValueError(f"no key {key!r}; its keys are {list(record)}")
    if not isinstance(text := record[key], str):
        raise ValueError(f"{key!r} holds {text!r:.40}, which is not text")
    return text

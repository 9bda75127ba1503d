"""Respells the advice in messages for the command line: `delimiter=';'` as --delimiter ';'.

A message names an argument in backticks, as `name=` or `name=value`, and a reader as
`tqasync.sources.NAME(path)`. Some messages come from other processes, so the text is what changes.
"""

import ast
import logging
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tqasync.errors import Error

_ADVICE = re.compile(
    r"`(?:(?P<name>\w+)=(?P<value>[^`]*)|tqasync\.sources\.(?P<format>\w+)\(\w+\))`"
)

# Words that are about Python: a command has no transform, and connects itself.
_PYTHON_PHRASES = {
    "Convert it in the transform, or give the feed or ExecutionOptions `": "Pass `",
    "connect with `": "pass `",
    "use torch's, such as torch.int64": "name one such as int64, float32 or object",
    "give the same source and arguments, or another `key`": (
        "give the same files and flags to go on, or run `tqasync delete` on it to start again"
    ),
    "delete it, or feed another": "run `tqasync delete` on it, or give another --partition",
}

_SECOND_FEED = re.compile(r"(?<=already has a feed): give both .*")

_FAILED_WORK = re.compile(
    r".*? failed with (?:(?:Schema|Config)Error: |DataLost: )?(?P<cause>.*?)\n\nTraceback ",
    re.DOTALL,
)


def cause_of(failure: Error) -> str:
    """Why a feed failed, without the batch, the worker and the traceback."""
    found = _FAILED_WORK.match(str(failure))
    return found["cause"] if found else str(failure)


@contextmanager
def advice_as_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Respell the errors and log lines of this block. `flags` maps arguments to their flags."""

    def respell(message: str) -> str:
        for phrase, plain in _PYTHON_PHRASES.items():
            message = message.replace(phrase, plain)
        message = _SECOND_FEED.sub(": wait for it to stop, or give another --partition", message)
        return _ADVICE.sub(lambda advice: _as_flags(advice, flags), message)

    def respell_record(record: logging.LogRecord) -> bool:
        record.msg, record.args = respell(record.getMessage()), None
        return True

    handlers = list(logging.root.handlers)
    for handler in handlers:
        handler.addFilter(respell_record)
    try:
        yield
    except Error as error:
        error.args = (respell(str(error)),)
        raise
    finally:
        for handler in handlers:
            handler.removeFilter(respell_record)


def _as_flags(advice: re.Match[str], flags: Mapping[str, str]) -> str:
    if advice["format"]:
        return f"`--format {advice['format']}`"
    if not (flag := flags.get(advice["name"])):
        return advice[0]
    if advice["value"] in ("", "True"):
        return f"`{flag}`"
    if advice["value"] == "False":
        return f"`--no-{flag.removeprefix('--')}`"
    try:
        words = _words(ast.parse(advice["value"], mode="eval").body)
    except SyntaxError:  # no advice, but a piece of the user's data
        return advice[0]
    return f"`{' '.join(f'{flag} {shlex.quote(word)}' for word in words)}`"


def _words(value: ast.expr | None) -> list[str]:
    """What follows the flag, once for each item of a list or a dict."""
    match value:
        case ast.List(items):
            return [word for item in items for word in _words(item)]
        case ast.Dict(keys, items):
            return [
                f"{_words(k)[0]}={_words(item)[0]}" for k, item in zip(keys, items, strict=True)
            ]
        case ast.Constant(str(text)):
            return [text.replace("\t", r"\t")]
        case ast.Attribute(_, name):  # torch.float32
            return [name]
    return [ast.unparse(value) if value else ""]

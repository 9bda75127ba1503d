"""The `tqasync` command."""

import re
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer

from tqasync._formatting import printable
from tqasync.cli._common import with_flags
from tqasync.cli._dump import dump
from tqasync.cli._feed import feed
from tqasync.cli._inspect import peek, status, top
from tqasync.cli._serve import checkpoint, delete, serve, unit
from tqasync.errors import Error

# Typer exports only this subclass, and its releases keep the base in different places.
_UsageError: Any = typer.BadParameter.__base__


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tqasync {metadata.version('tqasync')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A data plane for RL post-training and distributed training.

    Start a controller with `serve`. The other commands find it by TQASYNC_ADDRESS, --address or
    --address-file.
    """


def _redact(message: str) -> str:
    """Mask tokens in an error, which may repeat an address that was given without its flag."""
    return printable(re.sub(r"\b(tqs?://)(?!TOKEN@)[^\s@]+@", r"\1***@", message))


def main() -> None:
    # Typer's own tracebacks show local variables, and so would show the token.
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    commands: list[Callable[..., None]] = [
        serve,
        unit,
        feed,
        checkpoint,
        delete,
        status,
        top,
        peek,
        dump,
    ]
    for command in commands:
        app.command()(command)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="tqasync", standalone_mode=False))
    except _UsageError as error:
        path = error.ctx.command_path if error.ctx else "tqasync"
        print(f"tqasync: {_redact(error.format_message())} See {path} --help.", file=sys.stderr)
        sys.exit(2)
    except Error as error:
        by_name = {command.__name__: command for command in commands}
        failed = next(by_name[word] for word in sys.argv[1:] if word in by_name)
        sys.exit(f"tqasync: {_redact(with_flags(str(error), failed))}")

"""The `tqasync` command."""

import sys

import typer

from tqasync.cli.serve import serve
from tqasync.cli.unit import unit
from tqasync.errors import Error


def main() -> None:
    # Typer's own tracebacks show local variables, and so would show the token.
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="A data plane for RL post-training and distributed training.")(lambda: None)
    app.command()(serve)
    app.command()(unit)
    try:
        app(prog_name="tqasync")
    except Error as error:
        sys.exit(f"tqasync: {error}")

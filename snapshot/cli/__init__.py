"""The `snapshot` command: argument wiring and exit codes."""

from __future__ import annotations

import gc
from typing import Annotated

import typer

from snapshot.cli import capture_command, commands
from snapshot.cli.exits import with_exit_code
from snapshot.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # brackets in a user's words stay text
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda word: word.replace("-", "_"),
    },
)
app.command()(with_exit_code(capture_command.capture))
app.command()(with_exit_code(commands.show))
app.command()(with_exit_code(commands.diff))
app.command()(with_exit_code(commands.check))
app.command()(with_exit_code(commands.accept))
app.command()(with_exit_code(commands.baselines))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rollout-snapshot {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Capture, review and test the weight contract between an RL trainer and its rollout model.

    Exit code 0: nothing fails. 1: changes or findings that fail. 2: could not tell.
    """


def main() -> None:
    gc.disable()  # manifests are millions of small objects without cycles, and the process is short
    app(prog_name="snapshot")

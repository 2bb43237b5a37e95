"""The list of commands, and what holds for all of them: how their arguments are read, and their help."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from snapshot.cli import capture_command, commands
from snapshot.core.errors import COULD_NOT_TELL, PASSED, SnapshotError
from snapshot.version import __version__

# Each returns its exit code. Its docstring is its help, and ends with "Example:" and commands, one to a line.
COMMANDS: list[Callable[..., int]] = [
    capture_command.capture,
    commands.show,
    commands.diff,
    commands.accept,
    commands.baselines,
    commands.check,
    commands.plan,
    commands.convert,
]
_PATHS = {"DIR", "FILE", "PATH", "SOURCE", "OLD", "NEW"}  # the metavars of values that may be paths


class _Command(TyperCommand):
    """Its arguments are typed Any, since typer's versions take those classes from different packages."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any("-o" in parameter.opts for parameter in self.params):  # the parser would take "=" as part of the name
            args = [f"--output{word[2:]}" if word.startswith("-o=") else word for word in args]
        words, _, given = self.make_parser(ctx).parse_args(list(args))
        try:
            rest = super().parse_args(ctx, args)
        except typer.BadParameter as error:  # typer's own line is not wrapped between words
            cause = error.format_message().replace("Value error, ", "")
            raise SnapshotError(f"{cause} See `{ctx.command_path} --help`") from error
        for parameter, count in Counter(given).items():
            word, name = words.get(parameter.name or ""), parameter.name or ""
            label = parameter.opts[0] if parameter.param_type_name == "option" else parameter.metavar
            if count > 1 and not parameter.multiple:
                raise SnapshotError(f"{label} is given {count} times; give it once")
            if word == "":
                raise SnapshotError(f"{label} is empty; is a shell variable unset?")
            if parameter.metavar in _PATHS and isinstance(word, str) and word.startswith("~"):
                ctx.params[name] = type(ctx.params[name])(os.path.expanduser(word))
        return rest

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [parameter for parameter in self.params if parameter.param_type_name == "argument"]
        return ["[OPTIONS]", *(str(word.metavar) if word.required else f"[{word.metavar}]" for word in arguments)]

    def get_help(self, ctx: Any) -> str:
        return super().get_help(ctx).replace(" <str>", " " * 6)  # every argument is a word

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if self.epilog:  # never wrapped, so that it can be pasted
            formatter.write("\nExample:\n" + "".join(f"  {line.strip()}\n" for line in self.epilog.splitlines()))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rollout-snapshot {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Record which tensors a rollout model expects, and check that an RL trainer's weight sync delivers them.

    Exit code 0: PASS. 1: FAIL, for a change or a finding. 2: INCONCLUSIVE, or bad input.
    """


def parse_command() -> Callable[[], int]:
    """What the command line asks for. It runs outside typer, which would turn some errors into exit code 1."""
    chosen: list[Callable[[], int]] = []
    app = typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # brackets in a user's words stay text
        context_settings={
            "help_option_names": ["-h", "--help"],
            "token_normalize_func": lambda word: word.replace("-", "_"),
            "max_content_width": 120,
        },
    )

    def register(command: Callable[..., int]) -> None:
        text, _, examples = (inspect.getdoc(command) or "").partition("Example:")

        @app.command(cls=_Command, help=text, short_help=text.partition("\n\n")[0], epilog=examples.strip())
        @functools.wraps(command)
        def choose(**options: Any) -> None:
            chosen.append(functools.partial(command, **options))

    named = [command for command in COMMANDS if [command.__name__] == sys.argv[1:2]]
    for command in named or COMMANDS:  # typer would build them all, at every start
        register(command)
    try:
        app(prog_name="snapshot")
    except SystemExit as stop:
        if stop.code:
            return lambda: COULD_NOT_TELL
    return chosen[0] if chosen else lambda: PASSED

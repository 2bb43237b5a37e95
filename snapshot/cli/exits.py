"""Exit codes. Whatever goes wrong is 2, so that 0 and 1 always mean that something was compared."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Callable
from typing import ParamSpec

import typer

from snapshot.core import progress
from snapshot.core.errors import COULD_NOT_TELL, SnapshotError

Arguments = ParamSpec("Arguments")


def with_exit_code(command: Callable[Arguments, int]) -> Callable[Arguments, None]:
    @functools.wraps(command)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with progress.shown():
            raise typer.Exit(_exit_code(lambda: command(*arguments, **options)))

    return run


def _exit_code(command: Callable[[], int]) -> int:
    try:
        code = command()
        sys.stdout.flush()
        return code
    except SnapshotError as error:
        progress.notice(f"error: {error}")
    except KeyboardInterrupt:
        progress.notice("error: interrupted")
    except OSError as error:
        # Standard output may be what failed, and Python would try it again on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if not isinstance(error, BrokenPipeError):
            progress.notice(f"error: {error}")
    except (Exception, SystemExit):
        import traceback

        progress.notice(f"error: a bug in rollout-snapshot; please report it.\n{traceback.format_exc().rstrip()}")
    return COULD_NOT_TELL

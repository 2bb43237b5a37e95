"""The `snapshot` command's exit code. Whatever goes wrong is 2, so that 0 and 1 mean that something was compared.

The package is imported within `main`, so that an early Ctrl-C ends as a late one does.
"""

from __future__ import annotations

import gc
import io
import os
import sys

_COULD_NOT_TELL = 2  # as in core.errors, which may not be imported yet


def main() -> None:
    gc.disable()  # manifests are millions of small objects without cycles, and the process is short
    try:
        code = _run()
    except KeyboardInterrupt:
        code = _give_up("interrupted")
    except BrokenPipeError:
        code = _give_up(None)  # the reader has seen enough
    except OSError as error:
        code = _give_up(str(error))
    except (Exception, SystemExit):
        import traceback

        code = _give_up(f"a bug in rollout-snapshot; please report it.\n{traceback.format_exc().rstrip()}")
    gc.freeze()  # or Python would search them all for cycles on the way out
    sys.exit(code)


def _run() -> int:
    _prepare_streams()
    from snapshot.cli.app import parse_command
    from snapshot.core import progress
    from snapshot.core.errors import SnapshotError

    try:
        with progress.shown():
            code = parse_command()()
    except SnapshotError as error:
        return _give_up(str(error))
    sys.stdout.flush()
    sys.stderr.flush()
    return code


def _prepare_streams() -> None:
    # A closed stream gets a stand-in, or the next file to be opened would take its number. Notices may be lost,
    # but writing a result must fail, so standard output's is read-only.
    for name, number, mode in (("stdout", 1, os.O_RDONLY), ("stderr", 2, os.O_WRONLY)):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, mode), number)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _give_up(message: str | None) -> int:
    from snapshot.core.progress import as_notice

    for stream, text in ((sys.stdout, ""), (sys.stderr, f"{as_notice(f'error: {message}')}\n" if message else "")):
        try:
            stream.write(text)
            stream.flush()
        except OSError:
            # Python would try the stream again on the way out, and exit with a code of its own.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return _COULD_NOT_TELL

"""`snapshot accept` and `snapshot baselines`, and the accept commands that a diff suggests."""

from __future__ import annotations

import os
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from snapshot.compare.comparison import UNDECLARED, Comparison
from snapshot.core.errors import COULD_NOT_TELL, PASSED, SnapshotError
from snapshot.core.settings import Settings, find_settings
from snapshot.report.overview import acceptance_lines, baseline_lines, log_lines
from snapshot.report.text import Line
from snapshot.store.accepting import accept_all, accept_version, accept_waiting
from snapshot.store.baseline import Baseline, is_pattern, matching
from snapshot.workflows.declared import declarations
from snapshot.workflows.sources import open_source


class Answer(NamedTuple):
    """What a command that works on several baselines has to say. One that fails does not hide the others."""

    lines: list[Line]
    notices: list[str]
    exit_code: int


def run_accept(
    root: Path, name: str | None, source: str | None, reason: str, *, every: bool, allow_partial: bool
) -> Answer:
    if every == (name is not None):
        raise SnapshotError("give a baseline's NAME, or --all for every capture that is waiting, and not both")
    if name is None:
        outcomes = accept_all(root, reason, allow_partial=allow_partial)
    elif source is None:
        outcomes = {name: accept_waiting(Baseline(root, name), reason, allow_partial=allow_partial)}
    else:
        baseline, manifest = Baseline(root, name), open_source(source, root).manifest
        outcomes = {name: accept_version(baseline, manifest, reason, allow_partial=allow_partial)}
    taken = {name: outcome for name, outcome in outcomes.items() if not isinstance(outcome, SnapshotError)}
    errors = [f"error: {name} was not accepted: {error}" for name, error in outcomes.items() if name not in taken]
    return Answer(acceptance_lines(taken), errors, COULD_NOT_TELL if errors else PASSED)


def run_baselines(settings: Settings, name: str | None) -> Answer:
    """One baseline's log, or a table of those that match."""
    root, declared = settings.baselines_dir, declarations(settings)
    if name is not None and not is_pattern(name):
        return Answer(log_lines(name, Baseline(root, name).log()), [], PASSED)
    baselines = matching(root, name, declared)
    if not baselines:
        hint = f"there is no baseline in {root}; `snapshot accept NAME SOURCE --reason TEXT` stores one"
        return Answer([], [hint], PASSED)
    current, notices, errors = {}, [], []
    for baseline in baselines:
        if not baseline.exists():
            notices.append(f"{baseline.name} is declared, but was never accepted; `snapshot diff` captures it")
            continue
        if declared and baseline.name not in declared:
            notices.append(f"{baseline.name} is {UNDECLARED}")
        try:
            current[baseline.name] = baseline.read().entry
        except SnapshotError as error:
            errors.append(f"error: {error}")
    return Answer(baseline_lines(current), notices + errors, COULD_NOT_TELL if errors else PASSED)


def with_accept_commands(
    comparison: Comparison, baseline: Baseline, *, loses: bool, source: str | None = None
) -> Comparison:
    """Without `source`, the capture is waiting."""
    store = _store_options(baseline)
    words = [baseline.name, *([_path_word(source)] if source else []), *store, *(["--allow_partial"] if loses else [])]
    # A loss needs consent for that baseline, which a command for all of them would give too widely.
    together = None if source or loses else _accept_command(["--all", *store])
    return replace(comparison, accept_command=_accept_command(words), accept_all_command=together)


def how_to_capture(old: Baseline | str, engine: str, *options: str) -> str:
    """The command that compares a file or a baseline with a new capture, and for a baseline the one that stores it."""
    words = [_path_word(old)] if isinstance(old, str) else [old.name, *_store_options(old)]
    engine_option = [] if engine == "auto" else ["--engine", engine]
    diff = " ".join(["snapshot", "diff", *map(_quoted, [*words, *engine_option, *options])])
    return f"`{diff}`" if isinstance(old, str) else f"`{diff}` and then `{_accept_command(words)}`"


def _store_options(baseline: Baseline) -> list[str]:
    """A command need not name the store that it would use anyway."""
    with suppress(SnapshotError):  # a library call that was given a settings file does not depend on the project's
        if baseline.root == find_settings().baselines_dir:
            return []
    return ["--baselines_dir", _path_word(str(baseline.root))]


def _accept_command(words: list[str]) -> str:
    return " ".join(["snapshot", "accept", *map(_quoted, words), '--reason "..."'])


def _path_word(path: str) -> str:
    return f"./{path}" if path.startswith(("-", "~")) and os.path.lexists(path) else path


def _quoted(word: str) -> str:
    """For a shell. What a report would spell out is written as bytes, in the `$'...'` of bash and zsh."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if word.isprintable() and word.encode(encoding, "replace").decode(encoding) == word:
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\!")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"

"""`snapshot accept` and `snapshot baselines`."""

from __future__ import annotations

from typing import Annotated

import typer

from snapshot.cli import options
from snapshot.cli.options import project_settings
from snapshot.core import progress
from snapshot.core.errors import COULD_NOT_TELL, SnapshotError
from snapshot.store.baseline import Baseline, stored_baselines
from snapshot.workflows.sources import open_source


def accept(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The baseline's name.")],
    reason: Annotated[str, typer.Option("--reason", metavar="TEXT", help="Why it changes, for the log.")],
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="If left out, the capture that `diff` left waiting.")
    ] = None,
    allow_partial: Annotated[
        bool, typer.Option("--allow_partial", help="Replace a baseline even with a prediction, or with less.")
    ] = False,
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """Store SOURCE as the next version of the baseline NAME."""
    from snapshot.report.history import describe_acceptance
    from snapshot.store.accepting import accept_version
    from snapshot.store.pending import discard_pending, read_pending

    baseline = Baseline(project_settings(baselines_dir)[0].baselines_dir, name)
    manifest, base = read_pending(baseline) if source is None else (open_source(source, baseline.root).manifest, None)
    acceptance = accept_version(baseline, manifest, reason, allow_partial=allow_partial, base=base)
    print(describe_acceptance(name, acceptance.entry, acceptance.added, acceptance.comparison))
    if source is None:
        discard_pending(baseline)
    return 0


def baselines(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this baseline's log.")] = None,
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """List the stored baselines, or one's log."""
    from snapshot.report.history import describe_baselines, describe_log

    root = project_settings(baselines_dir)[0].baselines_dir
    if name is not None:
        print(describe_log(name, Baseline(root, name).log()))
        return 0
    stored = stored_baselines(root)
    current = {}
    for baseline in stored:
        try:
            current[baseline.name] = baseline.read().entry
        except SnapshotError as error:
            progress.notice(f"error: {error}")
    if current:
        print(describe_baselines(current))
    elif not stored:
        progress.notice(f"there is no baseline in {root}; `snapshot accept NAME SOURCE --reason TEXT` stores one")
    return 0 if len(current) == len(stored) else COULD_NOT_TELL

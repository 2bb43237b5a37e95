"""`snapshot show`, `diff`, `check`, `accept` and `baselines`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from snapshot.cli import options
from snapshot.cli.options import FailingChanges, FailingFindings, Format, print_report, project_settings
from snapshot.core import progress
from snapshot.core.errors import COULD_NOT_TELL, SnapshotError
from snapshot.report.overview import describe_acceptance, describe_baselines, describe_log, overview
from snapshot.store.accepting import accept_version
from snapshot.store.baseline import Baseline, stored_baselines
from snapshot.store.pending import discard_pending, read_pending
from snapshot.workflows import gate
from snapshot.workflows.sources import open_source

SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help=options.SOURCE_HELP)]


def show(source: SourceArgument, baselines_dir: options.BaselinesDir = None) -> int:
    """Give an overview of a manifest: model, engine, size and key patterns."""
    settings, _ = project_settings(baselines_dir)
    opened = open_source(source, settings.baselines_dir)
    print(overview(opened.name, opened.manifest))
    return 0


def diff(
    old: Annotated[str | None, typer.Argument(metavar="[OLD]", help=options.SOURCE_HELP)] = None,
    new: Annotated[str | None, typer.Argument(metavar="[NEW]", help="The same; a fresh capture if left out.")] = None,
    engine: options.EngineOption = options.AUTO_ENGINE,
    model_path: Annotated[
        Path | None, typer.Option("--model_path", metavar="DIR", help="Use this config, not the recorded one.")
    ] = None,
    fail_on: options.FailOnChanges = FailingChanges.any,
    allow_partial: options.AllowPartial = False,
    output_format: options.FormatOption = Format.text,
    timeout: options.Timeout = None,
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """Compare OLD with NEW, or baselines with a fresh capture.

    Without NEW, OLD's model is captured again. Without either, every stored baseline's is.
    """
    settings, default_root = project_settings(baselines_dir)
    report = gate.run_diff(
        old,
        new,
        engine=engine.value,
        model_path=model_path,
        timeout=timeout,
        settings=settings,
        default_root=default_root,
        fail_on=fail_on.value,
        allow_partial=allow_partial,
    )
    return print_report(report, output_format)


def check(
    source: SourceArgument,
    trainer: Annotated[
        str | None, typer.Option("--trainer", metavar="PATH", help="The trainer's checkpoint or manifest.")
    ] = None,
    trainer_format: options.TrainerFormatOption = None,
    sent: Annotated[
        str | None, typer.Option("--sent", metavar="PATH", help="What a sync delivers: model_state.tp*.pdparams.")
    ] = None,
    values: Annotated[bool, typer.Option("--values", help="Compare the numbers of --trainer and --sent.")] = False,
    fail_on: Annotated[
        FailingFindings, typer.Option("--fail_on", help="The lowest level that gives exit code 1.")
    ] = FailingFindings.error,
    allow_partial: Annotated[
        bool, typer.Option("--allow_partial", help="Succeed even though ranks or values had to be skipped.")
    ] = False,
    output_format: options.FormatOption = Format.text,
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """Check that the mapping is right: alone, against a trainer, or against a sync."""
    from snapshot.workflows.check import run_check

    settings, _ = project_settings(baselines_dir)
    report = run_check(
        open_source(source, settings.baselines_dir),
        trainer,
        sent,
        values=values,
        trainer_format=trainer_format,
        settings=settings,
        fail_on=fail_on.value,
        allow_partial=allow_partial,
    )
    return print_report(report, output_format)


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

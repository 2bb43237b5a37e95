"""`snapshot show`, `snapshot diff` and `snapshot check`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from snapshot.cli import options
from snapshot.cli.options import Engine, FailingChanges, FailingFindings, Format, project_settings
from snapshot.cli.output import print_report
from snapshot.core.errors import SnapshotError
from snapshot.workflows.sources import open_source

SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help=options.SOURCE_HELP)]


def show(source: SourceArgument, baselines_dir: options.BaselinesDir = None) -> int:
    """Give an overview of a manifest: model, engine, size and key patterns."""
    from snapshot.report.overview import overview

    settings, _ = project_settings(baselines_dir)
    opened = open_source(source, settings.baselines_dir)
    print(overview(opened.name, opened.manifest))
    return 0


def diff(
    old: Annotated[str | None, typer.Argument(metavar="[OLD]", help=options.SOURCE_HELP)] = None,
    new: Annotated[str | None, typer.Argument(metavar="[NEW]", help="The same; a fresh capture if left out.")] = None,
    engine: options.EngineOption = Engine.auto,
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
    from snapshot.report.reports import DiffReport
    from snapshot.workflows import gate

    settings, default_root = project_settings(baselines_dir)
    root = settings.baselines_dir
    if old is None:
        comparisons = gate.compare_store(root, default_root, engine.value, model_path, timeout)
    elif new is None:
        source = open_source(old, root)
        capture = gate.capture_again(source, engine.value, model_path, timeout)
        comparisons = [gate.compare_capture(source, capture, default_root)]
    elif model_path is None:
        comparisons = [gate.compare_sources(open_source(old, root), open_source(new, root), default_root)]
    else:
        raise SnapshotError("--model_path is for capturing again, but NEW is given; leave one of them out")
    report = DiffReport(
        comparisons,
        fail_on=fail_on.value,
        allow_partial=allow_partial,
        allow_prediction=engine is Engine.predict,
        known=settings.known,
    )
    return print_report(report, output_format)


def check(
    source: SourceArgument,
    trainer: Annotated[
        str | None, typer.Option("--trainer", metavar="PATH", help="The trainer's checkpoint or manifest.")
    ] = None,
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
        settings=settings,
        fail_on=fail_on.value,
        allow_partial=allow_partial,
    )
    return print_report(report, output_format)

"""`snapshot show`, `diff`, `check`, `accept` and `baselines`."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from snapshot.cli import options
from snapshot.cli.options import FailingChanges, print_report
from snapshot.core import progress
from snapshot.core.errors import PASSED, SnapshotError
from snapshot.core.settings import find_settings
from snapshot.report.overview import overview_lines
from snapshot.report.text import print_lines, terminal_width
from snapshot.workflows import gate
from snapshot.workflows.baselines import Answer, run_accept, run_baselines
from snapshot.workflows.pending import run_pending
from snapshot.workflows.sources import open_source, settings_for

SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help=options.SOURCE_HELP)]


def show(source: SourceArgument, baselines_dir: options.BaselinesDir = None) -> int:
    """Show a manifest's model, engine, size and key patterns.

    Example:
    snapshot show glm-air@2
    """
    opened = open_source(source, find_settings(baselines_dir).baselines_dir)
    print_lines(overview_lines(opened.name, opened.manifest, terminal_width(sys.stdout)), sys.stdout)
    return PASSED


def diff(
    old: Annotated[str | None, typer.Argument(metavar="OLD", help=options.SOURCE_HELP)] = None,
    new: Annotated[
        str | None, typer.Argument(metavar="NEW", help="Like OLD. If left out, the model is captured again.")
    ] = None,
    pending: Annotated[
        bool,
        typer.Option(
            "--pending",
            help="Compare the captures that an earlier `diff` saved for `accept`, without building a model.",
        ),
    ] = False,
    engine: options.EngineOption = "auto",
    model_path: Annotated[
        Path | None,
        typer.Option(
            "--model_path",
            metavar="DIR",
            help="Read the model's config from this folder, instead of the baseline's recorded path.",
        ),
    ] = None,
    fail_on: Annotated[FailingChanges, typer.Option("--fail_on", help="Which changes give exit code 1.")] = "any",
    allow_partial: options.AllowPartial = False,
    output_format: options.FormatOption = "text",
    timeout: options.Timeout = None,
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """Compare OLD with NEW, or baselines with a fresh capture.

    Without NEW, OLD's model is captured again, and OLD may be a pattern such as 'glm-*'. With no arguments, every
    stored or declared baseline is captured again.

    Example:
    snapshot diff old.json new.json
    snapshot diff 'glm-*' --fail_on breaking
    snapshot diff --pending
    """
    settings = find_settings(baselines_dir)
    if not pending:
        comparisons = gate.run_diff(old, new, settings, engine=engine, model_path=model_path, timeout=timeout)
    elif new is not None:
        raise SnapshotError("--pending compares the waiting captures, so it takes a name or a pattern, and no NEW")
    else:
        gate.refuse_capture_options("--pending builds nothing", engine, model_path, timeout)
        comparisons = run_pending(old, settings)
    report = gate.evaluate(comparisons, settings, engine=engine, fail_on=fail_on, allow_partial=allow_partial)
    return print_report(report, output_format)


def check(
    source: SourceArgument,
    trainer: Annotated[
        str | None, typer.Option("--trainer", metavar="PATH", help="The trainer's checkpoint or manifest.")
    ] = None,
    trainer_format: options.TrainerFormatOption = None,
    adapter: options.AdapterOption = None,
    sent: Annotated[
        str | None,
        typer.Option(
            "--sent",
            metavar="PATH",
            help="The weights that the sync sent, such as a folder of model_state.tp*.pdparams.",
        ),
    ] = None,
    strategy: Annotated[
        options.Strategy | None,
        typer.Option("--strategy", help="How the engine receives --sent. Adds that receiver's requirements."),
    ] = None,
    values: Annotated[
        bool, typer.Option("--values", help="Also compare the tensor values of --trainer and --sent.")
    ] = False,
    fail_on: Annotated[
        Literal["error", "warning"], typer.Option("--fail_on", help="The lowest level that gives exit code 1.")
    ] = "error",
    allow_partial: Annotated[
        bool, typer.Option("--allow_partial", help="Pass even if some ranks or values had to be skipped.")
    ] = False,
    output_format: options.FormatOption = "text",
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """Check the name mapping: alone, against a trainer, or against sent weights.

    SOURCE may be a pattern of names. Each baseline that matches is checked, and the worst exit code counts.

    Example:
    snapshot check 'glm-*' --trainer checkpoint-100
    snapshot check glm-air --trainer checkpoint-100 --sent synced --values
    """
    from snapshot.workflows.check import check_sources, run_check

    settings = settings_for(source, baselines_dir)
    check_one = partial(
        run_check,
        trainer=trainer,
        sent=sent,
        values=values,
        trainer_format=trainer_format,
        adapter=adapter,
        strategy=strategy,
        settings=settings,
        fail_on=fail_on,
        allow_partial=allow_partial,
    )
    return print_report(check_sources(source, settings.baselines_dir, check_one), output_format)


def accept(
    reason: Annotated[
        str, typer.Option("--reason", metavar="TEXT", help="Why the baseline changes. It is written to the log.")
    ],
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="The baseline's name.")] = None,
    source: Annotated[
        str | None, typer.Argument(metavar="SOURCE", help="If left out, the capture that the last `diff` saved.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Accept every capture that is waiting.")] = False,
    allow_partial: Annotated[
        bool,
        typer.Option(
            "--allow_partial",
            help="Accept even a prediction in place of a real capture, or a source that records less.",
        ),
    ] = False,
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """Store SOURCE as the next version of the baseline NAME.

    Example:
    snapshot accept glm-air glm-air.json --reason "First capture"
    snapshot accept --all --reason "Upgrade FastDeploy"
    """
    root = find_settings(baselines_dir).baselines_dir
    return _print_answer(run_accept(root, name, source, reason, every=every, allow_partial=allow_partial))


def baselines(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="A name, for its log, or a pattern such as 'glm-*'.")
    ] = None,
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """List the stored baselines, or show the log of one.

    Example:
    snapshot baselines 'glm-*'
    """
    return _print_answer(run_baselines(find_settings(baselines_dir), name))


def _print_answer(answer: Answer) -> int:
    print_lines(answer.lines, sys.stdout)
    for notice in answer.notices:
        progress.notice(notice)
    return answer.exit_code

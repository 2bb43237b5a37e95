"""The commands and their options, apart from `snapshot capture`."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from snapshot.cli import options
from snapshot.cli.options import FailingChanges, print_report, refuse_given
from snapshot.core import progress
from snapshot.core.errors import PASSED, SnapshotError
from snapshot.core.settings import find_settings
from snapshot.report.overview import overview_lines
from snapshot.report.text import print_lines, terminal_width
from snapshot.workflows import gate
from snapshot.workflows.baselines import Answer, run_accept, run_baselines
from snapshot.workflows.sources import open_source, settings_for

if TYPE_CHECKING:
    from snapshot.workflows.plan import SyncPlan

SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help=options.SOURCE_HELP)]
RolloutArgument = Annotated[
    str, typer.Argument(metavar="SOURCE", help="The rollout model's manifest, or a stored NAME.")
]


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
    if pending and new is not None:
        raise SnapshotError("--pending compares the waiting captures, so it takes a name or a pattern, and no NEW")
    if pending or new is not None:
        # --engine predict still has a meaning here: it consents to a new side that is predicted.
        other_engine = None if engine in ("auto", "predict") else engine
        because = "--pending builds nothing" if pending else "NEW is given"
        unused = {"--model_path": model_path, "--timeout": timeout, "--engine": other_engine}
        refuse_given(unused, f"is for capturing the model again, but {because}; leave one of them out")
    if old is not None and new is not None:
        root = settings.baselines_dir
        comparisons = [gate.compare_sources(open_source(old, root), open_source(new, root), settings)]
    else:
        run = gate.Gate(settings, engine, model_path, timeout)
        comparisons = run.compare_pending(old) if pending else run.compare_captures(old)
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


def plan(
    source: RolloutArgument,
    trainer: Annotated[str, typer.Option("--trainer", metavar="PATH", help="The trainer's checkpoint or manifest.")],
    trainer_format: options.TrainerFormatOption = None,
    adapter: options.AdapterOption = None,
    output_format: Annotated[
        Literal["text", "json"], typer.Option("--format", help="text groups layers and ranks; json lists every copy.")
    ] = "text",
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """Show which slice of which trainer tensor goes where on each rank.

    Example: snapshot plan rollout.json --trainer checkpoint/
    """
    from snapshot.report.plan_report import plan_json, print_plan

    checked = _plan(source, trainer, trainer_format, adapter, baselines_dir)
    if not checked.ok:
        return print_report(checked.report, output_format)
    if output_format == "json":
        sys.stdout.writelines(plan_json(checked.plan, checked.report))
    else:
        print_plan(checked.plan, checked.report, sys.stdout)
    return PASSED


def convert(
    source: RolloutArgument,
    trainer: Annotated[str, typer.Option("--trainer", metavar="PATH", help="The trainer's checkpoint.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Where the files go.")],
    ranks: Annotated[
        list[int] | None, typer.Option("--rank", metavar="N", help="Write only this rank's file. Repeatable.")
    ] = None,
    gpus: Annotated[
        str | None,
        typer.Option("--gpus", metavar="ID,...", help="GPU ids for FastDeploy's file names. [default: the ranks]"),
    ] = None,
    trainer_format: options.TrainerFormatOption = None,
    adapter: options.AdapterOption = None,
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """Write the trainer's weights as one file for each rank of a FastDeploy or vLLM rollout model.

    Example: snapshot convert rollout.json --trainer checkpoint/ -o weights/
    """
    from snapshot.report.plan_report import remarks, verdict_line
    from snapshot.workflows.convert import convert as write_files

    checked = _plan(source, trainer, trainer_format, adapter, baselines_dir)
    if not checked.ok:
        progress.notice("nothing was written, because the sync plan is incomplete")
        return print_report(checked.report, "text")
    paths = write_files(checked, output, ranks or (), gpus)
    print(verdict_line(checked.plan, checked.report, "converted", ranks or ()))
    for path in paths:
        print(progress.one_line(str(path)))
    for label, text in remarks(checked.report):
        progress.notice(f"{label}: {text}")
    return PASSED


def _plan(
    source: str, trainer: str, trainer_format: str | None, adapter: list[str] | None, baselines_dir: Path | None
) -> SyncPlan:
    from snapshot.distributed.group import Group
    from snapshot.workflows.plan import SyncPlan

    settings = settings_for(source, baselines_dir)
    return SyncPlan(open_source(source, settings.baselines_dir), trainer, settings, trainer_format, adapter, Group())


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

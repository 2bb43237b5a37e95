"""`snapshot plan` and `snapshot convert`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from snapshot.cli import options
from snapshot.cli.options import print_report
from snapshot.core import progress
from snapshot.core.errors import PASSED
from snapshot.workflows.sources import open_source, settings_for

if TYPE_CHECKING:
    from snapshot.workflows.plan import SyncPlan


_RolloutArgument = Annotated[
    str, typer.Argument(metavar="SOURCE", help="The rollout model's manifest, or a stored NAME.")
]


def plan(
    source: _RolloutArgument,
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
    source: _RolloutArgument,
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

"""Options that several commands share, and printing a report as they ask."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import typer

from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.verdict import Judged
from snapshot.engines.registry import ENGINES
from snapshot.report.reports import render, write

EngineName = Literal[("auto", *ENGINES)]  # type: ignore[valid-type]
Format = Literal["text", "json", "markdown", "github", "junit"]
Strategy = Literal["ipc", "ipc_snapshot", "rsync", "load_weights"]
FailingChanges = Literal["any", "breaking"]

SOURCE_HELP = "A manifest, a baseline.txt, a checkpoint, a table of MD5s, or a stored NAME or NAME@VERSION."

EngineOption = Annotated[
    EngineName, typer.Option("--engine", help="What builds the model. auto is FastDeploy where it is installed.")
]
TrainerFormatOption = Annotated[
    str | None,
    typer.Option(
        "--trainer_format",
        metavar="NAME",
        help=(
            "The trainer's names and layouts: auto, paddleformers, huggingface, paddleformers_mixed, ernie, megatron "
            "or paddlefleet."
        ),
    ),
]
AdapterOption = Annotated[
    list[str] | None,
    typer.Option(
        "--adapter", metavar="PATH", help="A LoRA adapter to merge into the trainer's weights. Repeat it for several."
    ),
]
FormatOption = Annotated[Format, typer.Option("--format", help="The report's format.")]
AllowPartial = Annotated[
    bool, typer.Option("--allow_partial", help="Pass even if part of the baseline could not be compared.")
]
Timeout = Annotated[
    float | None, typer.Option("--timeout", metavar="SECONDS", help="How long the ranks may take to build a model.")
]
BaselinesDir = Annotated[
    Path | None, typer.Option("--baselines_dir", metavar="DIR", help="Where baselines are stored. [default: baselines]")
]


def refuse_given(values: Mapping[str, object], why: str) -> None:
    """For options that would have no effect. Those that were not given are None."""
    for option, value in values.items():
        if value is not None:
            raise SnapshotError(f"{option} {why}")


def print_report(report: Judged, output_format: Format) -> int:
    """Print the report, and return its exit code."""
    write(report, output_format, sys.stdout)
    # One run gives the annotations and the job summary, since capturing twice would build every model twice.
    if output_format == "github" and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        try:
            with open(summary, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(render(report, "markdown") + "\n")
        except OSError as error:
            # The annotations may leave some out. The verdict was delivered, so it stands.
            progress.notice(f"the job summary cannot be written: {error}. The report:\n{render(report, 'text')}")
    return report.exit_code

"""Options that several commands share, and printing a report as they ask."""

from __future__ import annotations

import os
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from snapshot.core import progress
from snapshot.core.settings import Settings, find_settings
from snapshot.core.verdict import Judged
from snapshot.engines.registry import ENGINES
from snapshot.report.reports import render, write

EngineName = Enum("EngineName", {name: name for name in ("auto", *ENGINES)}, type=str)  # type: ignore[misc]
AUTO_ENGINE = EngineName("auto")


class Format(str, Enum):
    text = "text"
    json = "json"
    markdown = "markdown"
    github = "github"
    junit = "junit"


class Strategy(str, Enum):
    ipc = "ipc"
    ipc_snapshot = "ipc_snapshot"
    rsync = "rsync"
    load_weights = "load_weights"


class FailingChanges(str, Enum):
    any = "any"
    breaking = "breaking"


class FailingFindings(str, Enum):
    error = "error"
    warning = "warning"


SOURCE_HELP = "A manifest, a baseline.txt, a checkpoint, a table of MD5s, or a stored NAME or NAME@VERSION."

EngineOption = Annotated[
    EngineName, typer.Option("--engine", help="What builds the model. auto is FastDeploy where it is installed.")
]
TrainerFormatOption = Annotated[
    str | None,
    typer.Option(
        "--trainer_format",
        metavar="NAME",
        help="Translate names and layouts: auto, paddleformers, huggingface, paddleformers_mixed or ernie.",
    ),
]
AdapterOption = Annotated[
    str | None, typer.Option("--adapter", metavar="PATH", help="A LoRA adapter to merge into the trainer's weights.")
]
FormatOption = Annotated[Format, typer.Option("--format", help="The report's format.")]
FailOnChanges = Annotated[FailingChanges, typer.Option("--fail_on", help="Which changes give exit code 1.")]
AllowPartial = Annotated[
    bool, typer.Option("--allow_partial", help="Succeed even though part of the baseline could not be compared.")
]
Timeout = Annotated[
    float | None, typer.Option("--timeout", metavar="SECONDS", help="How long the ranks may take to build a model.")
]
BaselinesDir = Annotated[
    Path | None, typer.Option("--baselines_dir", metavar="DIR", help="Where baselines are stored. [default: baselines]")
]


def project_settings(baselines_dir: Path | None) -> tuple[Settings, Path]:
    """The settings in force, and the store that a command without --baselines_dir would use."""
    return find_settings(baselines_dir), find_settings().baselines_dir


def print_report(report: Judged, output_format: Format) -> int:
    """Print the report, and return its exit code."""
    write(report, output_format.value, sys.stdout)
    # One run gives the annotations and the job summary, since capturing twice would build every model twice.
    if output_format is Format.github and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        try:
            with open(summary, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(render(report, "markdown") + "\n")
        except OSError as error:
            # The annotations may leave some out. The verdict was delivered, so it stands.
            progress.notice(f"the job summary cannot be written: {error}. The report:\n{render(report, 'text')}")
    return report.exit_code

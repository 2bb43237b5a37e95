"""`snapshot capture`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from snapshot.cli import options
from snapshot.cli.options import FailingChanges, Format
from snapshot.workflows.capture_job import CaptureJob


def capture(
    model_path: Annotated[
        str | None, typer.Option("--model_path", metavar="DIR", help="A local model folder, or its config's file.")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option("--checkpoint", metavar="PATH", help="Read a checkpoint instead of building a model.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="JSON, or upstream's text for *.txt; - is standard output."
        ),
    ] = None,
    baseline_path: Annotated[
        str | None, typer.Option("--baseline_path", metavar="SOURCE", help="Compare the capture with this baseline.")
    ] = None,
    engine: options.EngineOption = options.AUTO_ENGINE,
    trainer: Annotated[
        str | None, typer.Option("--trainer", metavar="PATH", help="For vllm: a checkpoint whose names are traced.")
    ] = None,
    tensor_parallel_size: Annotated[
        int | None,
        typer.Option("--tensor_parallel_size", metavar="N", help="[default: 1, or the launcher's number of ranks]"),
    ] = None,
    quantization: Annotated[
        str | None, typer.Option("--quantization", metavar="NAME", help="Such as wint8, wint4 or block_wise_fp8.")
    ] = None,
    enable_mm: Annotated[bool, typer.Option("--enable_mm", help="Build a multimodal model.")] = False,
    enable_speculative_decoding: Annotated[
        bool, typer.Option("--enable_speculative_decoding", help="Add the MTP draft layer.")
    ] = False,
    trainer_degree: Annotated[
        int | None,
        typer.Option("--trainer_degree", metavar="N", help="The degree that ERNIE-VL's mapping is made for."),
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any other engine setting. Repeatable.")
    ] = None,
    digests: Annotated[bool, typer.Option("--digests", help="Add the MD5 of each tensor of --checkpoint.")] = False,
    timeout: options.Timeout = None,
    fail_on: Annotated[
        FailingChanges | None, typer.Option("--fail_on", help="Which changes give exit code 1. [default: any]")
    ] = None,
    allow_partial: options.AllowPartial = False,
    output_format: Annotated[
        Format | None, typer.Option("--format", help="The report's format. [default: text]")
    ] = None,
    baselines_dir: options.BaselinesDir = None,
) -> int:
    """Write a model's manifest, or compare it with a baseline.

    With neither -o nor --baseline_path, the manifest goes to standard output.

    Example:
    snapshot capture --model_path models/glm --tensor_parallel_size 2 -o glm.json
    snapshot capture --model_path models/glm --baseline_path baseline.txt
    """
    report_options = {
        "--fail_on": fail_on,
        "--allow_partial": allow_partial,
        "--format": output_format,
        "--baselines_dir": None if trainer else baselines_dir,
    }
    job = CaptureJob(
        model_path=model_path,
        checkpoint=checkpoint,
        output=output,
        baseline_path=baseline_path,
        engine=engine.value,
        flags={
            "tensor_parallel_size": tensor_parallel_size,
            "quantization": quantization,
            "enable_mm": enable_mm or None,
            "enable_speculative_decoding": enable_speculative_decoding or None,
            "trainer_degree": trainer_degree,
        },
        assignments=assignments or [],
        trainer=trainer,
        digests=digests,
        timeout=timeout,
        fail_on=(fail_on or FailingChanges.any).value,
        allow_partial=allow_partial,
        report_options=[option for option, value in report_options.items() if value],
        read_project=lambda: options.project_settings(baselines_dir),
        print_report=lambda report: options.print_report(report, output_format or Format.text),
    )
    return job.run()

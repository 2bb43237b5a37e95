"""`snapshot capture`: its options, and which of them go together."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from snapshot.cli import options
from snapshot.cli.options import FailingChanges, Format, print_report, refuse_given
from snapshot.core import progress
from snapshot.core.errors import PASSED, SnapshotError
from snapshot.core.manifest import Manifest, particular
from snapshot.core.settings import find_settings
from snapshot.formats.loading import is_checkpoint, load_file
from snapshot.formats.manifest_writer import to_json
from snapshot.formats.saving import refuse_target
from snapshot.launch.places import under_launcher
from snapshot.workflows import gate
from snapshot.workflows.capture import build, make_recipe
from snapshot.workflows.sources import Source, open_source

_FOR_A_COMPARISON = "applies only to a comparison. Add --baseline_path, or leave the option out"
_PREDICTING = (
    "FastDeploy is not installed, so the layout is predicted from config.json. "
    "A prediction cannot catch a change in FastDeploy"
)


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
            "-o",
            "--output",
            metavar="FILE",
            help="Write JSON here, or FastDeploy's text format if it ends in .txt. Use - for standard output.",
        ),
    ] = None,
    baseline_path: Annotated[
        str | None, typer.Option("--baseline_path", metavar="SOURCE", help="Compare the capture with this baseline.")
    ] = None,
    engine: options.EngineOption = "auto",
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
        typer.Option(
            "--trainer_degree",
            metavar="N",
            help="For ERNIE-VL: the trainer's parallel size, which its expert mapping depends on.",
        ),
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
    flags = {
        "tensor_parallel_size": tensor_parallel_size,
        "quantization": quantization,
        "enable_mm": enable_mm or None,
        "enable_speculative_decoding": enable_speculative_decoding or None,
        "trainer_degree": trainer_degree,
    }

    def on_every_rank() -> tuple[Manifest, Source | None]:
        """The capture and its baseline. Everything that is cheap to check comes before the model is built."""
        engine_settings = _engine_settings(flags, assignments or [])
        baseline = open_source(baseline_path, find_settings(baselines_dir).baselines_dir) if baseline_path else None
        if baseline is None:
            unused = {"--fail_on": fail_on, "--allow_partial": allow_partial or None, "--format": output_format}
            refuse_given(unused | {"--baselines_dir": None if trainer else baselines_dir}, _FOR_A_COMPARISON)
        elif output == "-":
            raise SnapshotError("the report goes to standard output, so with --baseline_path, -o needs a file")
        if output not in (None, "-"):
            inputs = [model_path, checkpoint, baseline_path, trainer, baseline.file if baseline else None]
            _check_output(Path(str(output)), [Path(path) for path in inputs if path], digests)
        if checkpoint and not model_path:
            for_models = {"--engine": None if engine == "auto" else engine, "--timeout": timeout, "--trainer": trainer}
            refuse_given(engine_settings | for_models, "applies only to --model_path, not to --checkpoint")
            return _read_checkpoint(checkpoint, digests), baseline
        if checkpoint or not model_path:
            raise SnapshotError("give one of --model_path DIR and --checkpoint PATH")
        if digests:
            raise SnapshotError("--digests needs --checkpoint: a model built from its config has no values")
        project = find_settings(baselines_dir)
        manifest = build(
            make_recipe(model_path, engine_settings),
            engine,
            timeout=timeout,
            for_gate=baseline is not None,
            under_launcher=under_launcher(),
            trainer=open_source(trainer, project.baselines_dir).manifest if trainer else None,
            families=project.families,
        )
        return manifest, baseline

    def on_rank_0(captured: tuple[Manifest, Source | None]) -> int:
        manifest, baseline = captured
        if output not in (None, "-"):
            manifest.save(str(output))
            origin = "predicted" if manifest.predicted else manifest.provenance.engine
            progress.notice(f"wrote {output}: {len(manifest.parameters)} keys, {len(manifest.views)} rank(s), {origin}")
        elif baseline is None:
            sys.stdout.write(to_json(manifest))
        if baseline is None:
            notes = manifest.provenance.notes
            for note in (_PREDICTING, *particular(notes)) if manifest.provenance.fallback else notes:
                progress.notice(f"note: {note}")
            return PASSED
        project = find_settings(baselines_dir)
        compared = [gate.compare_capture(baseline, manifest, project)]
        report = gate.evaluate(compared, project, engine=engine, fail_on=fail_on or "any", allow_partial=allow_partial)
        return print_report(report, output_format or "text")

    if under_launcher():
        from snapshot.launch.channel import exit_together  # sockets would slow every start

        exit_together(on_every_rank, on_rank_0)
    return on_rank_0(on_every_rank())


def _check_output(target: Path, inputs: list[Path], digests: bool) -> None:
    if target.is_dir():
        raise SnapshotError(f"-o {target}: this is a folder; give a file name")
    if digests and target.suffix.lower() == ".txt":
        raise SnapshotError(f"-o {target}: the text format cannot store digests; write JSON")
    if target.is_file() and any(_is_part_of(source, target) for source in inputs):
        raise SnapshotError(f"-o {target} would overwrite an input of this command; name another file")
    refuse_target(target)


def _read_checkpoint(path: Path, digests: bool) -> Manifest:
    if not is_checkpoint(path):
        cause = "not a safetensors, pdparams or distributed checkpoint" if path.exists() else "no such path"
        raise SnapshotError(f"--checkpoint {path}: {cause}")
    return load_file(path, digests=digests)


def _is_part_of(source: Path, target: Path) -> bool:
    """True for the file itself, under any name, and for a folder's files, except a manifest that was written there."""
    if not source.is_dir():
        return source.exists() and source.samefile(target)
    if not target.stat().st_size or not any(file.is_file() and file.samefile(target) for file in source.iterdir()):
        return False
    try:
        return is_checkpoint(target) or not load_file(target).parameters
    except SnapshotError:
        return True


def _engine_settings(flags: dict[str, Any], assignments: list[str]) -> dict[str, Any]:
    settings = {name: value for name, value in flags.items() if value is not None}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name:
            raise SnapshotError(f"--set {assignment}: expected KEY=VALUE")
        value = _parse_value(text.strip())
        if value is None:
            raise SnapshotError(f"--set {assignment}: a setting cannot be null; leave it out for its default")
        if settings.setdefault(name, value) != value:
            raise SnapshotError(f"{name} is given twice, as {settings[name]!r} and as {value!r}")
    return settings


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return text

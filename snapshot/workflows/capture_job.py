"""One run of `snapshot capture`, in two steps: every rank captures, and one concludes."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, particular
from snapshot.core.settings import Settings
from snapshot.formats.loading import is_checkpoint, load_file
from snapshot.formats.manifest_writer import to_json
from snapshot.formats.saving import refuse_target
from snapshot.launch.group import under_launcher
from snapshot.report.reports import DiffReport
from snapshot.workflows.capture import capture_path
from snapshot.workflows.gate import compare_capture, judge
from snapshot.workflows.sources import Source, open_source

_PREDICTING = (
    "FastDeploy is not installed, so the layout is predicted from config.json. "
    "A prediction cannot catch a change in FastDeploy"
)


@dataclass
class CaptureJob:
    model_path: str | None
    checkpoint: Path | None
    output: str | None
    baseline_path: str | None
    engine: str
    flags: dict[str, Any]
    assignments: list[str]
    digests: bool
    timeout: float | None
    fail_on: str
    allow_partial: bool
    report_options: list[str]  # those that were given
    read_project: Callable[[], tuple[Settings, Path]]  # the settings in force, and the default store
    print_report: Callable[[DiffReport], int]
    trainer: str | None = None
    baseline: Source | None = None

    def run(self) -> int:
        if under_launcher():
            from snapshot.launch.channel import exit_together  # sockets would slow every start

            exit_together(self._capture, self._conclude)
        return self._conclude(self._capture())

    def _capture(self) -> Manifest:
        """Everything that is cheap to check comes before the model is built."""
        settings = _engine_settings(self.flags, self.assignments)
        if self.baseline_path is None and self.report_options:
            raise SnapshotError(
                f"{self.report_options[0]} is for a comparison, and without --baseline_path nothing is compared. "
                "Give a baseline, or leave the option out"
            )
        if self.baseline_path is not None:
            self.baseline = open_source(self.baseline_path, self.read_project()[0].baselines_dir)
        self._check_output()
        if self.model_path is not None and self.checkpoint is None:
            return self._build(self.model_path, settings)
        if self.checkpoint is None or self.model_path is not None:
            raise SnapshotError("give one of --model_path DIR and --checkpoint PATH")
        building = {
            **settings,
            "--engine": None if self.engine == "auto" else self.engine,
            "--timeout": self.timeout,
            "--trainer": self.trainer,
        }
        if given := [option for option, value in building.items() if value is not None]:
            raise SnapshotError(f"{given[0]} is for --model_path; a checkpoint is read as it is")
        if not is_checkpoint(self.checkpoint):
            cause = (
                "not a safetensors, pdparams or distributed checkpoint" if self.checkpoint.exists() else "no such path"
            )
            raise SnapshotError(f"--checkpoint {self.checkpoint}: {cause}")
        return load_file(self.checkpoint, digests=self.digests)

    def _conclude(self, manifest: Manifest) -> int:
        if self.output not in (None, "-"):
            manifest.save(str(self.output))
            origin = "predicted" if manifest.predicted else manifest.provenance.engine
            progress.notice(
                f"wrote {self.output}: {len(manifest.parameters)} keys, {len(manifest.views)} rank(s), {origin}"
            )
        elif self.baseline is None:
            sys.stdout.write(to_json(manifest))
        if self.baseline is None:
            notes = manifest.provenance.notes
            for note in (_PREDICTING, *particular(notes)) if manifest.provenance.fallback else notes:
                progress.notice(f"note: {note}")
            return 0
        settings, default_root = self.read_project()
        comparison = compare_capture(self.baseline, manifest, default_root, settings)
        report = judge(
            [comparison], settings, engine=self.engine, fail_on=self.fail_on, allow_partial=self.allow_partial
        )
        return self.print_report(report)

    def _build(self, model_path: str, settings: dict[str, Any]) -> Manifest:
        if self.digests:
            raise SnapshotError("--digests needs --checkpoint: a model built from its config has no values")
        return capture_path(
            model_path,
            self.engine,
            settings,
            timeout=self.timeout,
            for_gate=self.baseline is not None,
            under_launcher=under_launcher(),
            trainer=open_source(self.trainer, self.read_project()[0].baselines_dir).manifest if self.trainer else None,
            families=self.read_project()[0].families,
        )

    def _check_output(self) -> None:
        if self.output is None:
            return
        if self.output == "-":
            if self.baseline:
                raise SnapshotError("the report goes to standard output, so with --baseline_path, -o needs a file")
            return
        target = Path(self.output)
        if target.is_dir():
            raise SnapshotError(f"-o {target}: a folder; name a file")
        if self.digests and target.suffix.lower() == ".txt":
            raise SnapshotError(f"-o {target}: the text format cannot hold digests; write JSON")
        inputs = (
            self.model_path,
            self.checkpoint,
            self.baseline_path,
            self.trainer,
            self.baseline and self.baseline.file,
        )
        if target.is_file() and any(_is_part_of(Path(source), target) for source in inputs if source):
            raise SnapshotError(f"-o {target} would overwrite an input of this command; name another file")
        refuse_target(target)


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

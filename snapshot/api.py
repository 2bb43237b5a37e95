"""The library's functions. Each imports what it needs when it is called, so that `import snapshot` stays cheap."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from snapshot.core.errors import FAILED, MismatchError, SnapshotError
from snapshot.core.files import user_path
from snapshot.core.manifest import Manifest, RequestedPrediction

if TYPE_CHECKING:
    from snapshot.core.settings import Settings, SettingsSource
    from snapshot.report.reports import CheckReport, DiffReport
    from snapshot.workflows.plan import SyncPlan

PathLike = str | os.PathLike[str]


def capture(model: Any, trainer_degree: int | None = None, digests: bool = False, group: Any = None) -> Manifest:
    """The manifest of a live model: anything with `state_dict()`, or a mapping of name to tensor.

    Tensor data is read only for `digests`. With the tensor-parallel `group` this is a collective, and every rank
    gets the manifest of all ranks.
    """
    from snapshot.engines.live import capture_model

    return capture_model(model, trainer_degree=trainer_degree, digests=digests, group=group)


def capture_path(
    model_path: PathLike,
    engine: str = "auto",
    tensor_parallel_size: int = 1,
    *,
    timeout: float | None = None,
    trainer: Any = None,
    families: Mapping[str, str] | None = None,
    **settings: Any,
) -> Manifest:
    """The manifest of the model whose config.json is in `model_path`.

    `auto` predicts when FastDeploy is not installed; `manifest.predicted` tells. For `vllm`, `trainer` is a source
    or a live model, whose names are traced. `families` names the known architecture that yours is laid out as.
    """
    from snapshot.workflows import capture
    from snapshot.workflows.sources import as_source

    store = _settings(None, None, trainer).baselines_dir
    to_trace = None if trainer is None else as_source(trainer, store, "trainer").manifest
    settings["tensor_parallel_size"] = tensor_parallel_size
    return capture.capture_path(model_path, engine, settings, timeout=timeout, trainer=to_trace, families=families)


def load(source: PathLike, *, baselines_dir: PathLike | None = None) -> Manifest:
    """Read a manifest, an upstream baseline.txt, a checkpoint, a table of MD5s, or a stored `NAME[@VERSION]`."""
    from snapshot.workflows.sources import open_source

    if not isinstance(source, str | os.PathLike):
        raise SnapshotError(f"a source is a path or a baseline's name, not {type(source).__name__}")
    return open_source(source, _settings(None, baselines_dir, source).baselines_dir).manifest


def diff(
    old: Manifest | PathLike,
    new: Manifest | PathLike,
    *,
    fail_on: str = "any",
    allow_partial: bool = False,
    baselines_dir: PathLike | None = None,
    settings: SettingsSource = None,
) -> DiffReport:
    """What changed from `old` to `new`. See `.ok` and `.changes`; `str()` is the text report.

    `settings` is a pyproject.toml, or a mapping shaped like its `[tool.snapshot]` table. In every call, a baseline
    that is taken by name brings the project's settings: a mapping adds to them, and a file replaces them.
    """
    from snapshot.report.reports import DiffReport
    from snapshot.workflows.gate import compare_sources
    from snapshot.workflows.sources import as_source

    given = _settings(settings, baselines_dir, old, new)
    sides = as_source(old, given.baselines_dir, "old"), as_source(new, given.baselines_dir, "new")
    comparison = compare_sources(*sides, default_root=Path("baselines"), settings=given)
    return DiffReport(
        [comparison],
        fail_on=fail_on,
        allow_partial=allow_partial,
        allow_prediction=isinstance(new, RequestedPrediction),
        known=given.known,
    )


def check(
    manifest: Manifest | PathLike,
    trainer: Any = None,
    sent: Any = None,
    values: bool = False,
    *,
    fail_on: str = "error",
    allow_partial: bool = False,
    baselines_dir: PathLike | None = None,
    settings: SettingsSource = None,
    trainer_format: str | None = None,
    strategy: str | None = None,
    adapter: Any = None,
) -> CheckReport:
    """Is the mapping right? See `.ok` and `.findings`; `str()` is the text report.

    `trainer` is a source or a live model. `sent` is a path, or tensors by rollout name: a mapping or a model, or a
    list of them by rank. Without a `trainer_format`, the mapping's names are taken literally; with `values` it
    defaults to "auto". `adapter` is a LoRA checkpoint to merge into the trainer's weights, or a list of them.
    """
    from snapshot.workflows.check import run_check
    from snapshot.workflows.sources import as_source

    given = _settings(settings, baselines_dir, manifest, trainer)
    source = as_source(manifest, given.baselines_dir, "manifest")
    return run_check(
        source,
        trainer,
        sent,
        values=values,
        settings=given,
        fail_on=fail_on,
        allow_partial=allow_partial,
        trainer_format=trainer_format,
        strategy=strategy,
        adapter=adapter,
    )


def plan(
    manifest: Manifest | PathLike,
    trainer: Any,
    group: Any = None,
    *,
    baselines_dir: PathLike | None = None,
    settings: SettingsSource = None,
    trainer_format: str | None = None,
    adapter: Any = None,
) -> SyncPlan:
    """Which box of which trainer tensor goes to which box of each rank's. It is built from shapes alone.

    See `.copies`, `.apply` and `.load`; `str()` is the plan, folded. With the `group` of a sharded trainer's ranks,
    this is a collective.
    """
    from snapshot.distributed.group import Group
    from snapshot.workflows.plan import SyncPlan
    from snapshot.workflows.sources import as_source

    ranks = Group(group)
    with ranks.together():
        given = _settings(settings, baselines_dir, manifest, trainer)
        source = as_source(manifest, given.baselines_dir, "manifest")
        return SyncPlan(source, trainer, given, trainer_format, adapter, ranks)


def accept(
    name: str,
    manifest: Manifest | PathLike,
    reason: str,
    *,
    allow_partial: bool = False,
    baselines_dir: PathLike | None = None,
) -> int:
    """Make `manifest` the current version of the stored baseline `name`, and return that version's number."""
    from snapshot.core.settings import find_settings
    from snapshot.store.accepting import accept_version
    from snapshot.store.baseline import Baseline
    from snapshot.workflows.sources import as_source

    store = find_settings().baselines_dir if baselines_dir is None else user_path(baselines_dir, "baselines_dir")
    baseline = Baseline(store, name)
    accepted = as_source(manifest, baseline.root, "manifest").manifest
    return accept_version(baseline, accepted, reason, allow_partial=allow_partial).entry.version


def assert_matches(
    model: Any,
    baseline: Manifest | PathLike,
    trainer_degree: int | None = None,
    group: Any = None,
    *,
    fail_on: str = "any",
    allow_partial: bool = False,
    baselines_dir: PathLike | None = None,
    settings: SettingsSource = None,
) -> None:
    """Raise `MismatchError`, with the whole report, unless the live model matches the baseline.

    Without `group`, this rank is held against its part of the baseline. With the tensor-parallel `group` this is
    a collective, and every rank returns or every rank raises.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    from snapshot.workflows.guard import guard_report

    report = guard_report(
        model,
        baseline,
        lambda: _settings(settings, baselines_dir, baseline),
        trainer_degree=trainer_degree,
        group=group,
        fail_on=fail_on,
        allow_partial=allow_partial,
    )
    _require_pass(report)


def checksums(
    model: Any,
    baseline: Manifest | PathLike,
    side: Literal["trainer", "rollout"],
    rank: int | None = None,
    *,
    baselines_dir: PathLike | None = None,
    settings: SettingsSource = None,
    trainer_format: str | None = None,
    trainer_degree: int | None = None,
) -> dict[str, Any]:
    """The checksums of what this process holds of one side, as a small dict that JSON can carry.

    It needs no group and nothing from another process. Give the lists of both sides' dicts to `assert_synced`.
    """
    from snapshot.workflows.checksums import ChecksumOptions, take_checksums
    from snapshot.workflows.sources import as_source

    given = _settings(settings, baselines_dir, baseline)
    source = None if baseline is None else as_source(baseline, given.baselines_dir, "baseline")
    return take_checksums(model, side, rank, ChecksumOptions(source, given, trainer_format, trainer_degree))


def assert_synced(
    rollout_model: Any,
    trainer: Any,
    baseline: Manifest | PathLike | None = None,
    group: Any = None,
    sample: float | None = None,
    *,
    allow_partial: bool = False,
    baselines_dir: PathLike | None = None,
    settings: SettingsSource = None,
    trainer_format: str | None = None,
    trainer_degree: int | None = None,
) -> CheckReport:
    """Raise `MismatchError`, with the whole report, unless the rollout model holds the trainer's values.

    `trainer` is a model or its `sharded_state_dict()`. With the `group` of all who hold a part of either side, this is
    a collective; a rank passes None for a side that it lacks. `sample` is the share of each copy's rows to compare.
    """
    __tracebackhide__ = True
    from snapshot.workflows.synced import synced_report

    report = synced_report(
        rollout_model,
        trainer,
        baseline,
        lambda: _settings(settings, baselines_dir, baseline),
        group=group,
        sample=sample,
        allow_partial=allow_partial,
        trainer_format=trainer_format,
        trainer_degree=trainer_degree,
    )
    _require_pass(report)
    return report


def _require_pass(report: DiffReport | CheckReport) -> None:
    __tracebackhide__ = True
    if report.exit_code == FAILED:
        raise MismatchError(report)
    if not report.ok:
        raise SnapshotError(str(report))


def _settings(settings: SettingsSource, baselines_dir: PathLike | None, *sources: Any) -> Settings:
    from snapshot.workflows.sources import library_settings

    return library_settings(settings, baselines_dir, *sources)

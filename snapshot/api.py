"""The library's functions. Each imports what it needs when it is called, so that `import snapshot` stays cheap."""

from __future__ import annotations

import os
from collections.abc import Mapping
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
    """Describe a live model: its keys, shapes, dtypes and training names.

    Args:
        model: Anything with `state_dict()`, or a dict of tensors. It may be a rollout model or a trainer.
        trainer_degree: The trainer's tensor-parallel size, which FastDeploy's name mapping may depend on.
        digests: Also record an MD5 of each tensor. Only then is tensor data read.
        group: The model's process group. With one, every rank must call, and each gets the manifest of all ranks.

    Returns:
        The manifest of this rank, or with `group` of all ranks.

    Raises:
        SnapshotError: The model has no tensors, or its name mapping is malformed or changes between two calls.

    Examples:
        >>> manifest = snapshot.capture(rollout_model)
        >>> manifest.mapping["model.norm.weight"]
        'model.norm.weight'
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
    """Build a rollout model from its config.json, without weights, and describe it.

    Args:
        model_path: A local folder that holds config.json.
        engine: "fastdeploy", "vllm", "paddleformers", or "predict", which computes FastDeploy's layout from the config.
            "auto" takes FastDeploy if it is installed and predicts otherwise; `manifest.predicted` tells which.
        tensor_parallel_size: The number of ranks to build the model on.
        timeout: The seconds after which the ranks are stopped.
        trainer: For "vllm", a checkpoint, manifest or live model, whose names are traced through vLLM's loader.
        families: Your architecture's name, mapped to the supported architecture that has the same layout.
        **settings: Any other setting of the engine, such as `quantization="wint8"`.

    Returns:
        The manifest of all ranks.

    Raises:
        SnapshotError: The engine is missing, refuses the config or a setting, crashes, or runs out of time.

    Examples:
        >>> manifest = snapshot.capture_path("examples/tiny-moe", engine="predict", tensor_parallel_size=2)
        >>> manifest.predicted
        True
    """
    from snapshot.workflows.capture import build, make_recipe
    from snapshot.workflows.sources import as_source

    store = _settings(None, None, trainer).baselines_dir
    to_trace = None if trainer is None else as_source(trainer, store, "trainer").manifest
    recipe = make_recipe(model_path, settings | {"tensor_parallel_size": tensor_parallel_size})
    return build(recipe, engine, timeout=timeout, trainer=to_trace, families=families)


def load(source: PathLike, *, baselines_dir: PathLike | None = None) -> Manifest:
    """Read a manifest from a file or from the stored baselines.

    Args:
        source: A manifest, FastDeploy's baseline.txt, a checkpoint, a JSON table of MD5s, or a stored baseline as
            "NAME" or "NAME@VERSION". A `Path` is never taken for a baseline's name.
        baselines_dir: The folder of the stored baselines. The default is the project's, or `baselines`.

    Returns:
        The manifest. Of a checkpoint, only the headers are read.

    Raises:
        SnapshotError: The source is missing or damaged, or a newer release wrote it.

    Examples:
        >>> snapshot.load("tiny@1").parameters["model.norm.weight"].dtype
        'bfloat16'
    """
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
    """Compare two manifests, and list what was added, removed, renamed or otherwise changed.

    Args:
        old: A manifest, or anything that `load` reads.
        new: The same, for the newer side.
        fail_on: "any" fails on every change, and "breaking" only on those that break a sync.
        allow_partial: Pass even if `new` records less than `old`, such as no shapes.
        baselines_dir: The folder of the stored baselines. The default is the project's, or `baselines`.
        settings: The path of a pyproject.toml, or a dict shaped like its `[tool.snapshot]` table.

    Returns:
        The report. Changes do not raise, so look at its `ok`.

    Raises:
        SnapshotError: A side or the settings cannot be read.

    Examples:
        >>> new = snapshot.capture_path("examples/tiny-moe", engine="predict", lm_head_fp32=True)
        >>> report = snapshot.diff("tiny", new)
        >>> report.ok, [change.kind for change in report.changes]
        (False, ['retyped'])
    """
    from snapshot.report.reports import DiffReport
    from snapshot.workflows.gate import compare_sources
    from snapshot.workflows.sources import as_source

    given = _settings(settings, baselines_dir, old, new)
    sides = as_source(old, given.baselines_dir, "old"), as_source(new, given.baselines_dir, "new")
    return DiffReport(
        [compare_sources(*sides, given)],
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
    """Check a rollout model's name mapping: alone, against a trainer, and against what a sync sent.

    Args:
        manifest: The rollout model's manifest, or anything that `load` reads.
        trainer: A checkpoint's path, a manifest, a live model or a dict of tensors.
        sent: What the sync sent, by rollout key: a path, a model or a dict of tensors, a list of those by rank, or
            `{rank: model}`.
        values: Also compare the values of `sent` with the trainer's.
        fail_on: "error", or "warning" to fail on warnings too.
        allow_partial: Pass even if some ranks or tensors could not be compared.
        baselines_dir: The folder of the stored baselines. The default is the project's, or `baselines`.
        settings: The path of a pyproject.toml, or a dict shaped like its `[tool.snapshot]` table.
        trainer_format: How the trainer names and lays out its tensors; "auto" detects it. Without one, the mapping's
            names are taken literally, unless `values` is set.
        strategy: How the weights travel: "ipc", "ipc_snapshot", "rsync" or "load_weights".
        adapter: A LoRA checkpoint to merge into the trainer's weights, or a list of them.

    Returns:
        The report. Findings do not raise, so look at its `ok`.

    Raises:
        SnapshotError: An input cannot be read, or the manifest has no name mapping.

    Examples:
        >>> report = snapshot.check("tiny", trainer="checkpoint", sent=rollout_model, values=True)
        >>> report.ok, report.findings
        (True, [])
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
    """Work out which slice of which trainer tensor goes where on each rollout rank.

    Make the plan once, and use it at every step.

    Args:
        manifest: The rollout model's manifest, or anything that `load` reads.
        trainer: A live model, its sharded state dict, a dict of tensors, a checkpoint's path or a manifest.
        group: The process group of a sharded trainer. With one, every rank must call.
        baselines_dir: The folder of the stored baselines. The default is the project's, or `baselines`.
        settings: The path of a pyproject.toml, or a dict shaped like its `[tool.snapshot]` table.
        trainer_format: How the trainer names and lays out its tensors, such as "megatron". The default detects it.
        adapter: A LoRA checkpoint to merge into the trainer's weights, or a list of them.

    Returns:
        The plan. If its `ok` is false, `str(plan)` says why, and its methods raise.

    Raises:
        SnapshotError: An input cannot be read, or the trainer is sharded in a way that is not supported.

    Examples:
        >>> plan = snapshot.plan("tiny", trainer)
        >>> plan.load(rollout_model, trainer, rank=0)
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
    """Store a manifest as the next version of a baseline. Earlier versions are kept.

    Args:
        name: The baseline's name. A new name starts a new baseline.
        manifest: A manifest, or anything that `load` reads.
        reason: Why the change is intended. It is stored with the version.
        allow_partial: Allow a prediction to replace a real capture, or a manifest that records less.
        baselines_dir: The folder of the stored baselines. The default is the project's, or `baselines`.

    Returns:
        The number of the baseline's current version.

    Raises:
        SnapshotError: The name or the reason is not valid, or the baseline would lose information.

    Examples:
        >>> manifest = snapshot.capture_path("examples/tiny-moe", engine="predict", tensor_parallel_size=2)
        >>> snapshot.accept("tiny-tp2", manifest, reason="Serve on two GPUs")
        1
    """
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
    """Raise unless a live rollout model has the baseline's keys, shapes and name mapping. Call it when a job starts.

    Args:
        model: The rollout model. Digests are taken if the baseline has them.
        baseline: A stored baseline's name, a manifest, or anything that `load` reads.
        trainer_degree: The trainer's tensor-parallel size, which FastDeploy's name mapping may depend on.
        group: The tensor-parallel process group. With one, every rank must call, and all return or all raise.
            Without one, only this rank is compared.
        fail_on: "any" fails on every change, and "breaking" only on those that break a sync.
        allow_partial: Pass even if the model shows less than the baseline records, such as no name mapping.
        baselines_dir: The folder of the stored baselines. The default is the project's, or `baselines`.
        settings: The path of a pyproject.toml, or a dict shaped like its `[tool.snapshot]` table.

    Raises:
        MismatchError: The model differs from the baseline. Its `report` is a `DiffReport`.
        SnapshotError: It could not tell.

    Examples:
        >>> snapshot.assert_matches(rollout_model, "tiny")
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
    """Sum the tensors that this process has of the trainer or of the rollout model, for `assert_synced` to compare.

    It needs no process group, and the sums are taken on the tensors' own device.

    Args:
        model: This process's model, its sharded state dict, or a dict of tensors.
        baseline: The rollout model's baseline. Every process of both sides must give the same one.
        side: "trainer" or "rollout".
        rank: This process's rank on its side. By default, the engine or the framework is asked.
        baselines_dir: The folder of the stored baselines. The default is the project's, or `baselines`.
        settings: The path of a pyproject.toml, or a dict shaped like its `[tool.snapshot]` table.
        trainer_format: How the trainer names and lays out its tensors, such as "megatron". The default detects it.
        trainer_degree: The trainer's tensor-parallel size, which FastDeploy's name mapping may depend on.

    Returns:
        A dict of a few strings and numbers, which JSON can carry. It contains no weights.

    Raises:
        SnapshotError: The baseline lacks shapes, the rank is unknown, or a tensor's layout is not supported.

    Examples:
        >>> of_trainer = snapshot.checksums(trainer, "tiny", side="trainer")
        >>> of_rollout = snapshot.checksums(rollout_model, "tiny", side="rollout", rank=0)
        >>> snapshot.assert_synced([of_rollout], [of_trainer], "tiny").ok
        True
    """
    from snapshot.workflows.checksums import ChecksumOptions, take_checksums
    from snapshot.workflows.sources import baseline_of_job

    given = _settings(settings, baselines_dir, baseline)
    source = baseline_of_job(baseline, given.baselines_dir)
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
    """Raise unless every rank of the rollout model has the trainer's current values. Call it after each sync.

    It remembers the last calls that passed, in order to report tensors that a sync left `stale`.

    Args:
        rollout_model: A model, a dict of tensors, a list of either by rank, or a list of every worker's `checksums`.
        trainer: A model, its sharded state dict, a checkpoint's path, or a list of every process's `checksums`.
        baseline: The rollout model's baseline. It is needed unless the model has its own name mapping and config.
        group: The process group of all ranks of both sides. With one, every rank must call, and all return or all
            raise. A rank passes None for a side that it does not have.
        sample: The fraction of rows to compare by value in quantized and LoRA-merged tensors. Checksums always cover
            every element.
        allow_partial: Pass even if some tensors could not be compared.
        baselines_dir: The folder of the stored baselines. The default is the project's, or `baselines`.
        settings: The path of a pyproject.toml, or a dict shaped like its `[tool.snapshot]` table.
        trainer_format: How the trainer names and lays out its tensors, such as "megatron". The default detects it.
        trainer_degree: The trainer's tensor-parallel size, which FastDeploy's name mapping may depend on.

    Returns:
        The report of the check that passed, with any warnings.

    Raises:
        MismatchError: The sync is wrong. Its `report` is a `CheckReport`.
        SnapshotError: It could not tell, as when a shard or a rank is missing.

    Examples:
        >>> snapshot.assert_synced(rollout_model, trainer, "tiny").ok
        True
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

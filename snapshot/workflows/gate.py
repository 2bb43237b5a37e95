"""The CI gate: capture a baseline's model again, compare, and leave what differs for `accept`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from snapshot.compare.advice import with_advice
from snapshot.compare.comparison import Comparison, compare
from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest
from snapshot.core.settings import Settings, find_settings
from snapshot.engines.registry import AUTO, ENGINES
from snapshot.formats.model_config import find_config, read_config
from snapshot.report.reports import DiffReport
from snapshot.store.baseline import matching, stored_baselines, stray_sources
from snapshot.store.pending import discard_pending, leave_pending, real_capture_waits, waiting
from snapshot.workflows.baselines import how_to_locate_config, with_accept_commands
from snapshot.workflows.capture import build, make_recipe, model_folder
from snapshot.workflows.sources import Source, open_baseline, open_source, other_baselines, stands_for_several

_NO_RECIPE = "it has no recipe to capture it again, as an imported text file or a table of digests has none"
_STORED_COPY = (
    "built from the stored copy of the config, so an edit of the model's config.json is not seen. To change that, "
    "give `snapshot diff` a --model_path inside the project that holds the baseline, and accept the capture"
)


def run_diff(
    old: str | None, new: str | None, settings: Settings, *, engine: str, model_path: Path | None, timeout: float | None
) -> list[Comparison]:
    """The comparisons that `snapshot diff [OLD [NEW]]` asks for."""
    root = settings.baselines_dir
    default_root = find_settings().baselines_dir  # the store that a suggested command need not name

    def against_capture(source: Source) -> Comparison:
        config = find_config(model_path) if model_path else _config_file(source.manifest)
        if config and not os.path.isfile(config):
            raise SnapshotError(
                f"the config of {source.name}, {os.path.relpath(config)}, is gone. Restore it, or point at its new "
                f"folder with {how_to_locate_config(source, engine, default_root)}"
            )
        capture = _capture_again(source, engine, config, timeout, settings)
        comparison = compare_capture(source, capture, default_root, settings)
        return comparison if config else replace(comparison, notices=[_STORED_COPY, *comparison.notices])

    if old is None or (new is None and stands_for_several(old)):
        return _compare_store(root, old, against_capture, model_path, engine)
    if new is None:
        return [against_capture(open_source(old, root))]
    # --engine predict still has a meaning here: it consents to a NEW that is predicted.
    other_engine = None if engine in ("auto", "predict") else engine
    for option, value in {"--model_path": model_path, "--timeout": timeout, "--engine": other_engine}.items():
        if value is not None:
            raise SnapshotError(f"{option} is for capturing again, but NEW is given; leave one of them out")
    return [compare_sources(open_source(old, root), open_source(new, root), default_root, settings)]


def evaluate(
    comparisons: Sequence[Comparison], settings: Settings, *, engine: str, fail_on: str, allow_partial: bool
) -> DiffReport:
    """The report of `diff`, and of `capture --baseline_path`."""
    offered = {one.baseline for one in comparisons if one.accept_command}
    if any(baseline.name not in offered for baseline in waiting(settings.baselines_dir)):
        # `accept --all` would also take what an earlier run left, and which this report does not show.
        comparisons = [replace(one, accept_all_command=None) for one in comparisons]
    report = DiffReport(
        comparisons,
        fail_on=fail_on,
        allow_partial=allow_partial,
        allow_prediction=engine == "predict",
        known=settings.known,
    )
    report.other_baselines = other_baselines(settings.baselines_dir, [one.baseline for one in comparisons])
    return report


def compare_sources(old: Source, new: Source, default_root: Path, settings: Settings) -> Comparison:
    comparison = _compare(old, new.manifest, new.name, settings)
    if _same_file(old, new):
        itself = "OLD and NEW are the same file, so this compares it with itself"
        comparison = replace(comparison, notices=[itself, *comparison.notices])
    return with_accept_commands(comparison, old, new.manifest, default_root, new.name)


def compare_capture(old: Source, capture: Manifest, default_root: Path, settings: Settings | None = None) -> Comparison:
    """Compare a fresh capture. One that differs from a stored baseline is left where `accept` finds it."""
    comparison = _compare(old, capture, "capture", settings or Settings())
    if old.baseline is None:
        return comparison
    if capture.predicted and real_capture_waits(old.baseline, old.manifest, old.fingerprint):
        kept = f"a real capture is waiting for `snapshot accept {old.baseline.name}`, and was left as it is"
        return replace(comparison, notices=[*comparison.notices, kept])
    old_path, new_path = map(old.baseline.config_path, (old.manifest, capture))
    if old_path != new_path and (new_path or _config_is_gone(old.manifest)):
        moved = f"once accepted, the baseline's config is read from {new_path or 'its stored copy'}"
        comparison = replace(comparison, config_moved=True, notices=[*comparison.notices, moved])
        if not comparison.changes and old.manifest.recipe and capture.recipe:
            # Only the path is to be accepted, so a prediction does not cost the baseline its real capture.
            capture = old.manifest.with_recipe(replace(old.manifest.recipe, config_file=capture.recipe.config_file))
    try:
        if not (comparison.changes or comparison.config_moved):
            discard_pending(old.baseline)
            return comparison
        progress.notice(f"the capture is kept at {leave_pending(old.baseline, capture, old.fingerprint)}")
    except SnapshotError as error:
        progress.notice(str(error))  # a read-only checkout still gets its verdict
        return comparison
    return with_accept_commands(comparison, old, capture, default_root)


def _config_file(manifest: Manifest) -> Path | None:
    return manifest.recipe.config_file if manifest.recipe else None


def _config_is_gone(manifest: Manifest) -> bool:
    file = _config_file(manifest)
    return file is not None and not os.path.isfile(file)


def _capture_again(
    old: Source, requested: str, config: Path | None, timeout: float | None, settings: Settings
) -> Manifest:
    """Without a `config` file, the model is built from the copy in the recipe."""
    recorded = old.manifest.recipe
    if config is not None and recorded is not None:
        recipe = replace(recorded, config=read_config(config), config_file=config.absolute())
    elif config is not None:
        progress.notice(
            f"{old.name} records no settings, so the defaults apply; `capture --baseline_path` takes others"
        )
        recipe = make_recipe(config, {})
    elif recorded is not None:
        recipe = recorded
    else:
        raise SnapshotError(
            f"{old.name} cannot be checked alone: {_NO_RECIPE}. "
            "Give NEW too, or run `snapshot capture --model_path DIR --baseline_path` on it"
        )
    # Another engine's layout is neither FastDeploy's nor predictable, so only that engine builds it.
    built_by = old.manifest.provenance.engine
    engine = built_by if built_by in ENGINES and built_by not in AUTO else requested
    if requested not in ("auto", engine):
        progress.notice(f"--engine {requested} does not apply to {old.name}, which only {engine} can build")
    fed = next((trace.fed for trace in old.manifest.traces if trace.origin == "trainer"), None)
    folder = config and model_folder(config)
    return build(recipe, engine, folder=folder, timeout=timeout, for_gate=True, trainer=fed, families=settings.families)


def _compare_store(
    root: Path,
    pattern: str | None,
    against_capture: Callable[[Source], Comparison],
    model_path: Path | None,
    engine: str,
) -> list[Comparison]:
    """Capture every stored baseline again, or those that match. One that fails does not hide the others."""
    baselines = stored_baselines(root) if pattern is None else matching(root, pattern)
    if not baselines:
        raise SnapshotError(
            f"nothing to compare: there is no baseline in {root}. Store one with `snapshot accept NAME SOURCE`, "
            "or give OLD and NEW"
        )
    if model_path and len(baselines) > 1:
        raise SnapshotError("--model_path is one model's folder, so name its baseline: snapshot diff NAME")
    comparisons = []
    for number, baseline in enumerate(baselines, 1):
        progress.notice(f"[{number}/{len(baselines)}] {baseline.name}")
        try:
            old = open_baseline(baseline)
            if old.manifest.recipe is None and model_path is None:
                comparisons.append(Comparison.skipped(old.name, _NO_RECIPE))
            elif engine != "auto" and (engine == "vllm") != (old.manifest.provenance.engine == "vllm"):
                other = "not a vLLM baseline" if engine == "vllm" else "a vLLM baseline, which --engine vllm captures"
                comparisons.append(Comparison.skipped(old.name, other))
            else:
                comparisons.append(against_capture(old))
        except SnapshotError as error:
            comparisons.append(Comparison.failed(baseline.name, str(error)))
        except Exception as error:
            comparisons.append(Comparison.failed(baseline.name, f"a bug in rollout-snapshot: {error!r}"))
    not_stored = "not a stored baseline; `snapshot accept NAME SOURCE` makes one"
    strays = [path for path in stray_sources(root) if fnmatchcase(path.name, pattern or "*")]
    return comparisons + [Comparison.skipped(str(path), not_stored) for path in strays]


def _compare(old: Source, new: Manifest, new_name: str, settings: Settings) -> Comparison:
    comparison = compare(old.manifest, new, old_name=old.name, new_name=new_name)
    comparison = replace(comparison, old_file=old.file, baseline=old.baseline_name)
    return with_advice(comparison, old.manifest, new, settings)


def _same_file(old: Source, new: Source) -> bool:
    first, second = (source.file or os.path.expanduser(source.name) for source in (old, new))  # a folder has no `file`
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)

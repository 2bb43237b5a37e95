"""The CI gate: capture a baseline's model again, compare, and leave what differs for `accept`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from snapshot.compare.advice import with_advice
from snapshot.compare.comparison import Comparison, compare
from snapshot.compare.coverage import losses
from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Recipe
from snapshot.core.settings import DeclaredBaseline, Settings, find_settings
from snapshot.engines.registry import AUTO, ENGINES
from snapshot.formats.model_config import find_config, read_config
from snapshot.report.reports import DiffReport
from snapshot.store.baseline import Baseline, stray_sources
from snapshot.store.pending import NO_VERSION, discard_pending, leave_pending, real_capture_waits, waiting
from snapshot.workflows.baselines import how_to_accept_first, how_to_locate_config, with_accept_commands
from snapshot.workflows.capture import build, make_recipe, model_folder
from snapshot.workflows.declared import declarations, declared_engine, declared_recipe, stored_or_declared
from snapshot.workflows.sources import (
    Source,
    open_baseline,
    open_source,
    other_baselines,
    stands_for_several,
    store_hint,
)

_NO_RECIPE = (
    "it records no config and settings to capture it from (an imported text file or a table of digests never does)"
)
_STORED_COPY = (
    "built from the stored copy of the config, so an edit of the model's config.json is not seen. To change that, "
    "give `snapshot diff` a --model_path inside the project that stores the baseline, and accept the capture"
)
_REAL_CAPTURE_KEPT = "a real capture is waiting for `snapshot accept {}`, and was left as it is"


def run_diff(
    old: str | None, new: str | None, settings: Settings, *, engine: str, model_path: Path | None, timeout: float | None
) -> list[Comparison]:
    """The comparisons that `snapshot diff [OLD [NEW]]` asks for."""
    root = settings.baselines_dir
    default_root = find_settings().baselines_dir  # the store that a suggested command need not name
    if old is None or new is None:
        gate = _Gate(settings, declarations(settings), default_root, engine, model_path, timeout)
        return gate.compare_store(old) if old is None or stands_for_several(old) else [gate.compare_named(old)]
    refuse_capture_options("NEW is given", engine, model_path, timeout)
    return [compare_sources(open_source(old, root), open_source(new, root), default_root, settings)]


def refuse_capture_options(because: str, engine: str, model_path: Path | None, timeout: float | None) -> None:
    # --engine predict still has a meaning here: it consents to a NEW that is predicted.
    other_engine = None if engine in ("auto", "predict") else engine
    for option, value in {"--model_path": model_path, "--timeout": timeout, "--engine": other_engine}.items():
        if value is not None:
            raise SnapshotError(f"{option} is for capturing the model again, but {because}; leave one of them out")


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
    comparison = compare_with(old, new.manifest, new.name, settings)
    if _same_file(old, new):
        itself = "OLD and NEW are the same file, so this compares it with itself"
        comparison = replace(comparison, notices=[itself, *comparison.notices])
    if old.baseline is None:
        return comparison
    loses = bool(losses(new.manifest, old.manifest))
    return with_accept_commands(comparison, old.baseline, default_root, loses=loses, source=new.name)


def compare_capture(
    old: Source, capture: Manifest, default_root: Path, settings: Settings | None = None, *, is_declared: bool = False
) -> Comparison:
    """Compare a fresh capture. One that differs from a stored baseline is left where `accept` finds it."""
    comparison = compare_with(old, capture, "capture", settings or Settings())
    if old.baseline is None:
        return comparison
    if capture.predicted and real_capture_waits(old.baseline, old.manifest, old.fingerprint):
        return replace(comparison, notices=[*comparison.notices, _REAL_CAPTURE_KEPT.format(old.baseline.name)])
    notices = config_move(old.baseline, old.manifest, capture)
    if is_declared and any(change.field.startswith("settings.") for change in comparison.context):
        notices.append("captured with the declared settings, which the stored version does not have yet")
    elif notices and not comparison.changes and old.manifest.recipe and capture.recipe:
        # Only the path is to be accepted, so a prediction does not cost the baseline its real capture.
        capture = old.manifest.with_config_file(capture.recipe.config_file)
    comparison = replace(comparison, worth_accepting=bool(notices), notices=[*comparison.notices, *notices])
    try:
        if not (comparison.changes or comparison.worth_accepting):
            discard_pending(old.baseline)
            return comparison
        progress.notice(f"the capture is kept at {leave_pending(old.baseline, capture, old.fingerprint)}")
    except SnapshotError as error:
        progress.notice(str(error))  # a read-only checkout still gets its verdict
        return comparison
    return with_accept_commands(comparison, old.baseline, default_root, loses=bool(losses(capture, old.manifest)))


def config_move(baseline: Baseline, stored: Manifest, capture: Manifest) -> list[str]:
    """A notice, if accepting the capture changes where the baseline's config is read from."""
    old_path, new_path = map(baseline.config_path, (stored, capture))
    if old_path != new_path and (new_path or _config_is_gone(stored)):
        return [f"once accepted, the baseline's config is read from {new_path or 'its stored copy'}"]
    return []


def first_version(baseline: Baseline, capture: Manifest, name: str) -> Comparison:
    """There is nothing to compare the capture with, so the report says what it is."""
    settings = "".join(f", {key}={value}" for key, value in capture.recipe.settings.items()) if capture.recipe else ""
    content = f"a first version of {len(capture.parameters):,} keys (engine={capture.provenance.engine}{settings})"
    comparison = Comparison(baseline.name, name, baseline=baseline.name, never_accepted=True)
    return replace(comparison, new_predicted=capture.predicted, notices=[f"accepting the capture stores {content}"])


def compare_each(
    baselines: Sequence[Baseline], compare_one: Callable[[Baseline], Comparison], settings: Settings
) -> list[Comparison]:
    """One that fails does not hide the others."""
    comparisons = []
    for number, baseline in enumerate(baselines, 1):
        progress.notice(f"[{number}/{len(baselines)}] {baseline.name}")
        try:
            comparison = compare_one(baseline)
        except SnapshotError as error:
            comparison = Comparison.failed(baseline.name, str(error))
        except Exception as error:
            comparison = Comparison.failed(baseline.name, f"a bug in rollout-snapshot: {error!r}")
        comparisons.append(replace(comparison, undeclared=_is_undeclared(baseline, settings)))
    return comparisons


def _is_undeclared(baseline: Baseline, settings: Settings) -> bool:
    return bool(settings.declared) and all(declared.name != baseline.name for declared in settings.declared)


@dataclass(frozen=True)
class _Gate:
    """Captures models again, with the options of one `snapshot diff`."""

    settings: Settings
    declared: dict[str, DeclaredBaseline]
    default_root: Path
    engine: str
    model_path: Path | None
    timeout: float | None

    def compare_named(self, word: str) -> Comparison:
        root = self.settings.baselines_dir
        if word in self.declared and not (baseline := Baseline(root, word)).exists():
            if os.path.exists(word):
                raise SnapshotError(
                    f"{word} is both a path and a declared baseline. Write ./{word} for the path, "
                    "or run `snapshot diff` without a name"
                )
            return self._capture_first(baseline)
        old = open_source(word, root)
        if old.baseline is None or old.baseline.root.resolve() != root.resolve():
            return self._against_capture(old, None)
        comparison = self._against_capture(old, self.declared.get(old.baseline.name))
        return replace(comparison, undeclared=_is_undeclared(old.baseline, self.settings))

    def compare_store(self, pattern: str | None) -> list[Comparison]:
        """Every baseline that is stored or declared, or those that match."""
        root = self.settings.baselines_dir
        baselines = stored_or_declared(root, self.declared, pattern)
        if not baselines:
            raise SnapshotError(
                f"nothing to compare: there is no baseline in {root}{store_hint(root)}. Store one with "
                "`snapshot accept NAME SOURCE`, declare one in [[tool.snapshot.baseline]], or give OLD and NEW"
            )
        if self.model_path and len(baselines) > 1:
            raise SnapshotError("--model_path is one model's folder, so name its baseline: snapshot diff NAME")
        comparisons = compare_each(baselines, self._compare_or_skip, self.settings)
        not_stored = "not a stored baseline; `snapshot accept NAME SOURCE` makes one"
        strays = [path for path in stray_sources(root) if fnmatchcase(path.name, pattern or "*")]
        return comparisons + [Comparison.skipped(str(path), not_stored) for path in strays]

    def _compare_or_skip(self, baseline: Baseline) -> Comparison:
        declared = self.declared.get(baseline.name)
        if declared and not baseline.exists():
            if not (reason := self._why_left_out(declared.engine)):
                return self._capture_first(baseline)
            commands = how_to_accept_first(baseline, self.default_root, declared)
            notice = f"not captured, since it is {reason}. Run {commands}"
            return Comparison(baseline.name, "capture", notices=[notice], never_accepted=True)
        old = open_baseline(baseline)
        if not (declared or old.manifest.recipe or self.model_path):
            return Comparison.skipped(old.name, _NO_RECIPE)
        # Once its declaration names the other engine, it is not skipped: the job for that engine may not exist.
        reason = self._why_left_out(old.manifest.provenance.engine)
        if reason and (not declared or self._why_left_out(declared.engine)):
            return Comparison.skipped(old.name, reason)
        return self._against_capture(old, declared)

    def _why_left_out(self, own_engine: str) -> str | None:
        """vLLM needs an environment of its own, so --engine chooses between its baselines and the others."""
        if self.engine == "auto" or (self.engine == "vllm") == (own_engine == "vllm"):
            return None
        return "not a vLLM baseline" if self.engine == "vllm" else "a vLLM baseline, which only --engine vllm captures"

    def _capture_first(self, baseline: Baseline) -> Comparison:
        try:
            capture = self._capture_declared(self.declared[baseline.name], None)
        except SnapshotError as error:
            raise SnapshotError(f"{baseline.name} was never accepted, and cannot be captured: {error}") from error
        comparison = first_version(baseline, capture, "capture")
        if capture.predicted and real_capture_waits(baseline, None, NO_VERSION):
            return replace(comparison, notices=[_REAL_CAPTURE_KEPT.format(baseline.name)])
        try:
            progress.notice(f"the capture is kept at {leave_pending(baseline, capture, NO_VERSION)}")
        except SnapshotError as error:
            return replace(comparison, notices=[f"the capture cannot be kept for `snapshot accept`: {error}"])
        return with_accept_commands(comparison, baseline, self.default_root)

    def _against_capture(self, old: Source, declared: DeclaredBaseline | None) -> Comparison:
        if declared:
            capture = self._capture_declared(declared, old.manifest)
            return compare_capture(old, capture, self.default_root, self.settings, is_declared=True)
        config = find_config(self.model_path) if self.model_path else _config_file(old.manifest)
        if config and not os.path.isfile(config):
            raise SnapshotError(
                f"the config of {old.name}, {os.path.relpath(config)}, is gone. Restore it, or point at its new "
                f"folder with {how_to_locate_config(old, self.engine, self.default_root)}"
            )
        recipe = _recorded_recipe(old, config)
        # Another engine's layout is neither FastDeploy's nor predictable, so only that engine builds it.
        built_by = old.manifest.provenance.engine
        engine = built_by if built_by in ENGINES and built_by not in AUTO else self.engine
        if self.engine not in ("auto", engine):
            progress.notice(f"--engine {self.engine} does not apply to {old.name}, which only {engine} can build")
        comparison = compare_capture(old, self._build(recipe, engine, old.manifest), self.default_root, self.settings)
        return comparison if config else replace(comparison, notices=[_STORED_COPY, *comparison.notices])

    def _capture_declared(self, declared: DeclaredBaseline, stored: Manifest | None) -> Manifest:
        engine = declared_engine(declared, self.engine)
        return self._build(declared_recipe(declared, stored, self.model_path), engine, stored)

    def _build(self, recipe: Recipe, engine: str, stored: Manifest | None) -> Manifest:
        """A loader is fed the same trainer's names as the stored version's was."""
        traces = stored.traces if stored and stored.provenance.engine == engine else ()
        fed = next((trace.fed for trace in traces if trace.origin == "trainer"), None)
        folder, families = recipe.config_file and model_folder(recipe.config_file), self.settings.families
        return build(recipe, engine, folder=folder, timeout=self.timeout, for_gate=True, trainer=fed, families=families)


def _config_file(manifest: Manifest) -> Path | None:
    return manifest.recipe.config_file if manifest.recipe else None


def _config_is_gone(manifest: Manifest) -> bool:
    file = _config_file(manifest)
    return file is not None and not os.path.isfile(file)


def _recorded_recipe(old: Source, config: Path | None) -> Recipe:
    """Without a `config` file, the model is built from the copy in the recipe."""
    recorded = old.manifest.recipe
    if config is not None and recorded is not None:
        return replace(recorded, config=read_config(config), config_file=config.absolute())
    if config is not None:
        progress.notice(
            f"{old.name} records no settings, so the defaults apply; to give others, use `capture --baseline_path`"
        )
        return make_recipe(config, {})
    if recorded is None:
        raise SnapshotError(
            f"{old.name} cannot be checked alone: {_NO_RECIPE}. "
            "Give NEW too, or run `snapshot capture --model_path DIR --baseline_path` on it"
        )
    return recorded


def compare_with(old: Source, new: Manifest, new_name: str, settings: Settings) -> Comparison:
    comparison = compare(old.manifest, new, old_name=old.name, new_name=new_name)
    comparison = replace(comparison, old_file=old.file, baseline=old.baseline_name)
    return with_advice(comparison, old.manifest, new, settings)


def _same_file(old: Source, new: Source) -> bool:
    first, second = (source.file or os.path.expanduser(source.name) for source in (old, new))  # a folder has no `file`
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)

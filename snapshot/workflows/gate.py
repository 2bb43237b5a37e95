"""`snapshot diff`: capture a baseline's model again, compare, and leave what differs for `accept`."""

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
from snapshot.core.settings import DeclaredBaseline, Settings
from snapshot.engines.registry import AUTO, ENGINES
from snapshot.formats.model_config import find_config, read_config
from snapshot.report.reports import DiffReport
from snapshot.store import pending
from snapshot.store.baseline import Baseline, matching, stray_sources
from snapshot.workflows.baselines import how_to_capture, with_accept_commands
from snapshot.workflows.capture import build, make_recipe
from snapshot.workflows.declared import declarations, declared_engine, declared_recipe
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


def compare_sources(old: Source, new: Source, settings: Settings) -> Comparison:
    """`snapshot diff OLD NEW`."""
    comparison = compare_with(old, new.manifest, new.name, settings)
    if _same_file(old, new):
        comparison = comparison.with_notices("OLD and NEW are the same file, so this compares it with itself")
    if old.baseline is None:
        return comparison
    loses = bool(losses(new.manifest, old.manifest))
    return with_accept_commands(comparison, old.baseline, loses=loses, source=new.name)


def compare_with(old: Source, new: Manifest, new_name: str, settings: Settings) -> Comparison:
    comparison = compare(old.manifest, new, old_name=old.name, new_name=new_name)
    comparison = replace(comparison, old_file=old.file, baseline=old.baseline_name)
    return with_advice(comparison, old.manifest, new, settings)


def _same_file(old: Source, new: Source) -> bool:
    first, second = (source.file or os.path.expanduser(source.name) for source in (old, new))  # a folder has no `file`
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def evaluate(
    comparisons: Sequence[Comparison], settings: Settings, *, engine: str, fail_on: str, allow_partial: bool
) -> DiffReport:
    """The report of `diff`, and of `capture --baseline_path`."""
    root = settings.baselines_dir
    offered = {comparison.baseline for comparison in comparisons if comparison.accept_command}
    if any(baseline.name not in offered for baseline in pending.waiting(root)):
        # `accept --all` would also take what an earlier run left, and which this report does not show.
        comparisons = [replace(comparison, accept_all_command=None) for comparison in comparisons]
    report = DiffReport(
        comparisons,
        fail_on=fail_on,
        allow_partial=allow_partial,
        allow_prediction=engine == "predict",
        known=settings.known,
    )
    report.other_baselines = other_baselines(root, [comparison.baseline for comparison in comparisons])
    return report


def compare_capture(old: Source, capture: Manifest, settings: Settings, *, is_declared: bool = False) -> Comparison:
    """Compare a fresh capture. One that differs from a stored baseline is left where `accept` finds it."""
    comparison = compare_with(old, capture, "capture", settings)
    if old.baseline is None:
        return comparison
    reasons = _config_move(old.baseline, old.manifest, capture)
    if is_declared and any(change.field.startswith("settings.") for change in comparison.context):
        reasons.append("captured with the declared settings, which the stored version does not have yet")
    elif reasons and not comparison.changes and old.manifest.recipe and capture.recipe:
        # Only the path is to be accepted, so a prediction does not cost the baseline its real capture.
        capture = old.manifest.with_config_file(capture.recipe.config_file)
    return _keep_for_accept(comparison, old.baseline, old, capture, reasons)


def _keep_for_accept(
    comparison: Comparison, baseline: Baseline, old: Source | None, capture: Manifest, reasons: list[str]
) -> Comparison:
    """`reasons` say why the capture is worth accepting even if no key changed. A first version has no `old`."""
    stored, base = (old.manifest, old.fingerprint) if old else (None, pending.NO_VERSION)
    if comparison.new_predicted and pending.real_capture_waits(baseline, stored, base):
        return comparison.with_notices(
            f"a real capture is waiting for `snapshot accept {baseline.name}`, and was left as it is"
        )
    try:
        if not (comparison.changes or reasons):
            pending.discard_pending(baseline)
            return comparison
        progress.notice(f"the capture is kept at {pending.leave_pending(baseline, capture, base)}")
    except SnapshotError as error:  # a read-only checkout still gets its verdict
        return comparison.with_notices(f"the capture for `snapshot accept` cannot be updated: {error}")
    comparison = replace(comparison.with_notices(*reasons), worth_accepting=bool(reasons))
    return with_accept_commands(comparison, baseline, loses=bool(stored and losses(capture, stored)))


def _config_move(baseline: Baseline, stored: Manifest, capture: Manifest) -> list[str]:
    """A notice, if accepting the capture changes where the baseline's config is read from."""
    old_path, new_path = map(baseline.config_path, (stored, capture))
    old_file = stored.recipe and stored.recipe.config_file
    if old_path != new_path and (new_path or (old_file and not os.path.isfile(old_file))):
        return [f"once accepted, the baseline's config is read from {new_path or 'its stored copy'}"]
    return []


def _first_version(baseline: Baseline, capture: Manifest, name: str) -> tuple[Comparison, list[str]]:
    """There is nothing to compare the capture with, so a notice says what it is."""
    settings = "".join(f", {key}={value}" for key, value in capture.recipe.settings.items()) if capture.recipe else ""
    content = f"a first version of {len(capture.parameters):,} keys (engine={capture.provenance.engine}{settings})"
    comparison = Comparison(baseline.name, name, baseline=baseline.name, never_accepted=True)
    return replace(comparison, new_predicted=capture.predicted), [f"accepting the capture stores {content}"]


@dataclass
class Gate:
    """One `snapshot diff` without NEW, with its options."""

    settings: Settings
    engine: str
    model_path: Path | None
    timeout: float | None

    def __post_init__(self) -> None:
        self.declared = declarations(self.settings)

    def compare_captures(self, word: str | None) -> list[Comparison]:
        """Capture one source again, or every baseline that is stored or declared, or those that match a pattern."""
        if word is not None and not stands_for_several(word):
            return [self._compare_named(word)]
        root = self.settings.baselines_dir
        baselines = matching(root, word, self.declared)
        if not baselines:
            raise SnapshotError(
                f"nothing to compare: there is no baseline in {root}{store_hint(root)}. Store one with "
                "`snapshot accept NAME SOURCE`, declare one in [[tool.snapshot.baseline]], or give OLD and NEW"
            )
        if self.model_path and len(baselines) > 1:
            raise SnapshotError("--model_path is one model's folder, so name its baseline: snapshot diff NAME")
        comparisons = self._compare_each(baselines, self._compare_or_skip)
        not_stored = "not a stored baseline; `snapshot accept NAME SOURCE` makes one"
        strays = [path for path in stray_sources(root) if fnmatchcase(path.name, word or "*")]
        return comparisons + [Comparison(str(path), skip_reason=not_stored) for path in strays]

    def compare_pending(self, pattern: str | None) -> list[Comparison]:
        """What `accept --all` would take. Nothing is built, written or removed."""
        return self._compare_each(pending.require_waiting(self.settings.baselines_dir, pattern), self._compare_waiting)

    def _compare_each(
        self, baselines: Sequence[Baseline], compare_one: Callable[[Baseline], Comparison]
    ) -> list[Comparison]:
        """One that fails does not hide the others."""
        comparisons = []
        for number, baseline in enumerate(baselines, 1):
            progress.notice(f"[{number}/{len(baselines)}] {baseline.name}")
            try:
                comparison = compare_one(baseline)
            except SnapshotError as error:
                comparison = Comparison(baseline.name, error=str(error))
            except Exception as error:
                comparison = Comparison(baseline.name, error=f"a bug in rollout-snapshot: {error!r}")
            comparisons.append(self._marked_if_undeclared(comparison, baseline))
        return comparisons

    def _marked_if_undeclared(self, comparison: Comparison, baseline: Baseline) -> Comparison:
        return replace(comparison, undeclared=bool(self.declared) and baseline.name not in self.declared)

    def _compare_waiting(self, baseline: Baseline) -> Comparison:
        capture, base = pending.read_pending(baseline)
        name = str(pending.pending_file(baseline))
        old = open_baseline(baseline) if baseline.exists() else None
        pending.require_same_base(baseline, base, old.fingerprint if old else pending.NO_VERSION)
        if old:
            comparison = compare_with(old, capture, name, self.settings)
            notices = _config_move(baseline, old.manifest, capture)
        else:
            comparison, notices = _first_version(baseline, capture, name)
        if lost := losses(capture, old.manifest) if old else []:
            notices.append(
                f"`accept` takes this only with --allow_partial, as the baseline would lose {', '.join(lost)}"
            )
        comparison = replace(comparison.with_notices(*notices), worth_accepting=True)
        return with_accept_commands(comparison, baseline, loses=bool(lost))

    def _compare_named(self, word: str) -> Comparison:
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
        return self._marked_if_undeclared(comparison, old.baseline)

    def _compare_or_skip(self, baseline: Baseline) -> Comparison:
        declared = self.declared.get(baseline.name)
        if declared and not baseline.exists():
            if not (reason := self._why_left_out(declared.engine)):
                return self._capture_first(baseline)
            notice = f"not captured, since it is {reason}. Run {how_to_capture(baseline, declared.engine)}"
            return Comparison(baseline.name, notices=[notice], never_accepted=True)
        old = open_baseline(baseline)
        if not (declared or old.manifest.recipe or self.model_path):
            return Comparison(old.name, skip_reason=_NO_RECIPE)
        # Once its declaration names the other engine, it is not skipped: the job for that engine may not exist.
        reason = self._why_left_out(old.manifest.provenance.engine)
        if reason and (not declared or self._why_left_out(declared.engine)):
            return Comparison(old.name, skip_reason=reason)
        return self._against_capture(old, declared)

    def _why_left_out(self, engine: str) -> str | None:
        """vLLM needs an environment of its own, so --engine chooses between its baselines and the others."""
        if self.engine == "auto" or (self.engine == "vllm") == (engine == "vllm"):
            return None
        return "not a vLLM baseline" if self.engine == "vllm" else "a vLLM baseline, which only --engine vllm captures"

    def _capture_first(self, baseline: Baseline) -> Comparison:
        try:
            capture = self._capture_declared(self.declared[baseline.name], None)
        except SnapshotError as error:
            raise SnapshotError(f"{baseline.name} was never accepted, and cannot be captured: {error}") from error
        comparison, reasons = _first_version(baseline, capture, "capture")
        return _keep_for_accept(comparison, baseline, None, capture, reasons)

    def _against_capture(self, old: Source, declared: DeclaredBaseline | None) -> Comparison:
        if declared:
            return compare_capture(old, self._capture_declared(declared, old.manifest), self.settings, is_declared=True)
        recipe = self._recorded_recipe(old)
        # Another engine's layout is neither FastDeploy's nor predictable, so only that engine builds it.
        built_by = old.manifest.provenance.engine
        engine = built_by if built_by in ENGINES and built_by not in AUTO else self.engine
        if self.engine not in ("auto", engine):
            progress.notice(f"--engine {self.engine} does not apply to {old.name}, which only {engine} can build")
        comparison = compare_capture(old, self._build(recipe, engine, old.manifest), self.settings)
        return comparison if recipe.config_file else comparison.with_notices(_STORED_COPY)

    def _recorded_recipe(self, old: Source) -> Recipe:
        """With its config read again. Where no file is recorded or given, the copy in the recipe serves."""
        recipe = old.manifest.recipe
        if recipe is None:
            if self.model_path is None:
                raise SnapshotError(
                    f"{old.name} cannot be checked alone: {_NO_RECIPE}. "
                    "Give NEW too, or run `snapshot capture --model_path DIR --baseline_path` on it"
                )
            progress.notice(
                f"{old.name} records no settings, so the defaults apply; to give others, use `capture --baseline_path`"
            )
            return make_recipe(self.model_path, {})
        config = find_config(self.model_path) if self.model_path else recipe.config_file
        if config and not os.path.isfile(config):
            raise SnapshotError(
                f"the config of {old.name}, {os.path.relpath(config)}, is gone. Restore it, or point at its new "
                f"folder with {how_to_capture(old.baseline or old.name, self.engine, '--model_path', 'DIR')}"
            )
        return replace(recipe, config=read_config(config), config_file=config.absolute()) if config else recipe

    def _capture_declared(self, declared: DeclaredBaseline, stored: Manifest | None) -> Manifest:
        engine = declared_engine(declared, self.engine)
        return self._build(declared_recipe(declared, stored, self.model_path), engine, stored)

    def _build(self, recipe: Recipe, engine: str, stored: Manifest | None) -> Manifest:
        """A loader is fed the same trainer's names as the stored version's was."""
        traces = stored.traces if stored and stored.provenance.engine == engine else ()
        fed = next((trace.fed for trace in traces if trace.origin == "trainer"), None)
        return build(recipe, engine, timeout=self.timeout, for_gate=True, trainer=fed, families=self.settings.families)

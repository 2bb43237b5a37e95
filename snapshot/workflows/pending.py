"""`snapshot diff --pending`: what `accept --all` would take. Nothing is built, written or removed."""

from __future__ import annotations

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from snapshot.compare.comparison import Comparison
from snapshot.compare.coverage import losses
from snapshot.core.errors import SnapshotError
from snapshot.core.settings import Settings, find_settings
from snapshot.store.baseline import Baseline
from snapshot.store.pending import NO_VERSION, pending_file, pending_folder, read_pending, require_same_base, waiting
from snapshot.workflows.baselines import with_accept_commands
from snapshot.workflows.gate import compare_each, compare_with, config_move, first_version
from snapshot.workflows.sources import open_baseline


def run_pending(pattern: str | None, settings: Settings) -> list[Comparison]:
    """`pattern` may also be one baseline's name."""
    root, default_root = settings.baselines_dir, find_settings().baselines_dir
    baselines = [baseline for baseline in waiting(root) if fnmatchcase(baseline.name, pattern or "*")]
    if not baselines:
        raise SnapshotError(
            f"nothing was compared: no capture {f'of {pattern!r} ' if pattern else ''}is waiting in "
            f"{pending_folder(root)}. Run `snapshot diff`, or put CI's artifact there"
        )
    return compare_each(baselines, lambda baseline: _compare_waiting(baseline, default_root, settings), settings)


def _compare_waiting(baseline: Baseline, default_root: Path, settings: Settings) -> Comparison:
    capture, base = read_pending(baseline)
    name = str(pending_file(baseline))
    old = open_baseline(baseline) if baseline.exists() else None
    require_same_base(baseline, base, old.fingerprint if old else NO_VERSION)
    if old is None:
        return with_accept_commands(first_version(baseline, capture, name), baseline, default_root)
    comparison = compare_with(old, capture, name, settings)
    notices = [*comparison.notices, *config_move(baseline, old.manifest, capture)]
    if lost := losses(capture, old.manifest):
        notices.append(f"`accept` takes this only with --allow_partial, as the baseline would lose {', '.join(lost)}")
    comparison = replace(comparison, notices=notices, worth_accepting=True)
    return with_accept_commands(comparison, baseline, default_root, loses=bool(lost))

"""Adding a version to a baseline. Nothing else writes one."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from snapshot.compare.causes import recipes_differ
from snapshot.compare.comparison import Comparison, compare
from snapshot.compare.coverage import losses
from snapshot.core.changes import summarize
from snapshot.core.errors import SnapshotError
from snapshot.core.files import read_text, write_atomically
from snapshot.core.manifest import Manifest, Provenance
from snapshot.formats.manifest_writer import to_json
from snapshot.store.baseline import Baseline, LogEntry, Version, fingerprint, write_log
from snapshot.store.pending import NO_VERSION, discard_pending, read_pending, require_same_base, require_waiting

LOCK_SECONDS = 600


class Acceptance(NamedTuple):
    entry: LogEntry  # of the version that is current afterwards
    added: bool
    comparison: Comparison | None  # with the version before; None for the first, and when nothing was added


def accept_version(
    baseline: Baseline, manifest: Manifest, reason: str, *, allow_partial: bool = False, base: str | None = None
) -> Acceptance:
    """Make `manifest` the current version. With `base`, only if that is still the current one's fingerprint."""
    _require_reason(reason)
    if baseline.folder.resolve().parent != baseline.root.resolve():
        raise SnapshotError(f"{baseline.folder} is a link to a place outside {baseline.root}, so nothing was written")
    recipe = manifest.recipe
    if base is None and recipe and recipe.config_file and not os.path.isfile(recipe.config_file):
        manifest = manifest.with_config_file(None)  # it was captured in another project
    config_path = baseline.config_path(manifest)
    with _locked(baseline):
        current = baseline.read() if baseline.exists() else None
        if base is not None:
            require_same_base(baseline, base, current.entry.sha256 if current else NO_VERSION)
        comparison = None
        summary = f"first version, {len(manifest.parameters)} keys"
        if current is not None:
            lost = losses(manifest, current.manifest)
            if lost and not allow_partial:
                raise SnapshotError(
                    f"nothing was accepted: baseline {baseline.name} would lose {', '.join(lost)}. "
                    "If that is intended, add --allow_partial (allow_partial=True in Python)"
                )
            gains = losses(current.manifest, manifest)
            # Plans follow the recipe, and the same shapes can stand for other numbers of heads.
            other_recipe = recipes_differ(current.manifest, manifest)
            moved = config_path != baseline.config_path(current.manifest)
            if manifest == current.manifest and not (lost or gains or other_recipe or moved):
                return Acceptance(current.entry, False, None)
            names = [f"{baseline.name}@{current.entry.version + step}" for step in (0, 1)]
            comparison = compare(current.manifest, manifest, old_name=names[0], new_name=names[1])
            parts = [summarize(comparison.changes) if comparison.changes else "no key changed"]
            parts += [f"{verb} {', '.join(what)}" for verb, what in (("gains", gains), ("loses", lost)) if what]
            if other_recipe and not comparison.changes:
                parts.append("the config or settings changed")
            if moved:
                parts.append(f"the config is read from {config_path or 'the stored copy'} from now on")
            summary = "; ".join(parts)
        return Acceptance(_write_version(baseline, current, manifest, reason.strip(), summary), True, comparison)


def accept_waiting(baseline: Baseline, reason: str, *, allow_partial: bool = False) -> Acceptance:
    """Accept the capture that `snapshot diff` left, which then waits no longer."""
    capture, base = read_pending(baseline)
    acceptance = accept_version(baseline, capture, reason, allow_partial=allow_partial, base=base)
    with suppress(SnapshotError):  # it is accepted all the same, and what stays behind can never be accepted again
        discard_pending(baseline)
    return acceptance


def accept_all(root: Path, reason: str, *, allow_partial: bool = False) -> dict[str, Acceptance | SnapshotError]:
    """What became of each waiting capture, by name. One that is refused keeps waiting, and holds up no other."""
    _require_reason(reason)
    outcomes: dict[str, Acceptance | SnapshotError] = {}
    for baseline in require_waiting(root):
        try:
            outcomes[baseline.name] = accept_waiting(baseline, reason, allow_partial=allow_partial)
        except SnapshotError as error:
            outcomes[baseline.name] = error
    return outcomes


def _require_reason(reason: str) -> None:
    if not isinstance(reason, str) or not reason.strip():
        raise SnapshotError("the reason is empty: say why the baseline changes, for those who read its log")


@contextmanager
def _locked(baseline: Baseline) -> Iterator[None]:
    from filelock import FileLock, Timeout  # slow to import, and most commands only read

    try:
        baseline.root.mkdir(parents=True, exist_ok=True)
        with FileLock(baseline.root / ".lock", timeout=LOCK_SECONDS):
            if not (baseline.root / ".gitignore").exists():
                write_atomically(baseline.root / ".gitignore", ".lock\n.*.tmp\n")
            yield
    except Timeout as error:
        raise SnapshotError(f"{baseline.root}: another accept has held the lock for {LOCK_SECONDS} s") from error
    except OSError as error:
        raise SnapshotError(f"{baseline.folder}: cannot be written: {error.strerror}") from error


def _write_version(
    baseline: Baseline, current: Version | None, manifest: Manifest, reason: str, summary: str
) -> LogEntry:
    entries = baseline.log() if current else []
    text = to_json(manifest, baseline.project)
    entry = LogEntry(
        version=len(entries) + 1,
        date=datetime.date.today().isoformat(),
        reason=reason,
        engine=manifest.provenance.engine,
        engine_version=_engine_version(manifest.provenance),
        summary=summary,
        sha256=fingerprint(json.loads(text)),
    )
    if baseline.staged_file.exists():
        write_log(baseline.log_file, entries)  # drop a killed accept's line while its staged file still explains it
    # Until the rename, readers see the old version: they skip a last log line that describes the staged file.
    write_atomically(baseline.staged_file, text)
    if current:
        write_atomically(baseline.earlier_file(current.entry.version), read_text(current.file))
    write_log(baseline.log_file, [*entries, entry])
    os.replace(baseline.staged_file, baseline.current_file)
    return entry


def _engine_version(provenance: Provenance) -> str:
    versions = provenance.versions
    if provenance.engine == "predict":
        return versions.get("fastdeploy_modelled", "")[:8]
    return versions.get(provenance.engine) or versions.get("fastdeploy", "")

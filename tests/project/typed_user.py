"""A user's script, which must pass `mypy --strict` against the installed package. It is never run.

Each `type: ignore` marks a mistake that mypy must see: in strict mode, an ignore that is not needed is an error.
"""

from pathlib import Path
from typing import Any

import snapshot
from snapshot import Change, CheckReport, Copy, DiffReport, Finding, Manifest, SyncPlan


def breaking_changes(model_path: Path) -> list[Change]:
    manifest: Manifest = snapshot.capture_path(model_path, "predict", tensor_parallel_size=2, quantization="wint8")
    manifest.rank(0).save("rank0.json")
    report: DiffReport = snapshot.diff(snapshot.load("glm"), manifest, fail_on="breaking")
    if report.ok:
        print(snapshot.accept("glm", manifest, reason="Nothing breaks") + 1)
    return [change for change in report.changes if change.impact == "breaking" and change.old_keys]


def errors(checkpoint: Path) -> list[Finding]:
    report: CheckReport = snapshot.check("glm", trainer=checkpoint, trainer_format="auto")
    return [finding for finding in report.findings if finding.level == "error"]


def sync(rollout_model: Any, trainer: Any, group: Any) -> list[Copy]:
    snapshot.assert_matches(rollout_model, "glm")
    plan: SyncPlan = snapshot.plan("glm", trainer, group=group)
    plan.load(rollout_model, trainer, 0, group=group)
    print({key.upper(): array.shape for key, array in plan.apply(trainer, 0)})
    checksums: dict[str, Any] = snapshot.checksums(trainer, "glm", side="trainer")
    try:
        snapshot.assert_synced(rollout_model, [checksums], "glm")
    except (snapshot.MismatchError, snapshot.SnapshotError) as error:
        print(error)
    return plan.copies(0)


def mistakes(model: Any) -> None:
    snapshot.checksums(model, "glm", side="engine")  # type: ignore[arg-type]
    print(snapshot.diff("a", "b").findings)  # type: ignore[attr-defined]
    print(snapshot.plan("glm", model).copies(0)[0].key + 1)  # type: ignore[operator]
    print(snapshot.no_such_function)  # type: ignore[attr-defined]

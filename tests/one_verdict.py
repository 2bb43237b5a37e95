"""Runs every test's value check through both `check(values=True)` and `assert_synced`, and requires one verdict."""

from unittest import mock

import pytest

import snapshot
from snapshot.checkpoints.delivery import open_sent
from snapshot.workflows import check, synced
from snapshot.workflows.checksums import is_checksums
from snapshot.workflows.sources import as_source
from snapshot.workflows.verification import History

run_check, synced_report = check.run_check, synced.synced_report
# These are about how a sync is delivered, or about a live layout, which only one of the two is given.
RULES_OF_ONE = {"unreadable-by-receiver", "never-sent", "unknown-to-rollout", "sent-mismatch", "stale"}


def verdict(make_report):
    try:
        report = make_report()
    except snapshot.SnapshotError as error:
        return 2, error
    return report.exit_code, report


def require_same(first, make_second):
    with mock.patch.object(History, "_passed", {}):  # it is no call of the test's own
        code, report = verdict(make_second)
    findings = [*first.findings, *getattr(report, "findings", ())]
    if not first.hidden and not any(finding.rule in RULES_OF_ONE for finding in findings):
        assert code == first.exit_code, f"check and assert_synced disagree:\n{first}\n\n{report}"


def check_and_guard(source, trainer, sent, **options):
    report = run_check(source, trainer, sent, **options)
    manifest = source.manifest
    is_plain = options["values"] and options["fail_on"] == "error" and not options.get("strategy")
    is_whole = "shapes" in manifest.holds and len(manifest.views) == (manifest.recipe.ranks if manifest.recipe else 1)
    if is_plain and is_whole and options.get("adapter") is None:
        delivered, settings = (
            open_sent(sent, len(manifest.views)),
            options["settings"].for_baseline(source.baseline_name),
        )
        if len(delivered) == len(manifest.views):
            ranks = [delivered[rank] for rank in range(len(delivered))]
            same = {name: options.get(name) for name in ("allow_partial", "trainer_format")}
            same |= {"group": None, "sample": None, "trainer_degree": None}
            require_same(report, lambda: synced_report(ranks, trainer, manifest, lambda: settings, **same))
    return report


def guard_and_check(rollout, trainer, baseline, read_settings, **options):
    report = synced_report(rollout, trainer, baseline, read_settings, **options)
    is_plain = options["group"] is None and options["sample"] is None and not any(map(is_checksums, (rollout, trainer)))
    if is_plain and "differs from its baseline" not in str(report):
        settings, models = read_settings(), rollout if isinstance(rollout, list) else [rollout]
        source = as_source(models[0] if baseline is None else baseline, settings.baselines_dir, "baseline")
        same = {name: options[name] for name in ("allow_partial", "trainer_format")}
        same |= {"values": True, "settings": settings, "fail_on": "error"}
        require_same(report, lambda: run_check(source, trainer, rollout, **same))
    return report


@pytest.fixture(autouse=True)
def one_verdict(request, monkeypatch):
    monkeypatch.setattr(History, "_passed", {})  # or one test's tensors would be stale in the next
    if not request.node.get_closest_marker("one_call"):
        monkeypatch.setattr(check, "run_check", check_and_guard)
        monkeypatch.setattr(synced, "synced_report", guard_and_check)
